"""The optimizers of torch.optim, beyond SGD and Adam."""
