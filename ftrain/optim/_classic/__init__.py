"""The optimizers of torch.optim."""

__all__: list[str] = []
