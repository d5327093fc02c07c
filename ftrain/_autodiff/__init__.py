"""From a loss function to gradients: by torch.func, or by autograd on private leaves where torch.func won't do."""
