"""Optimizers that torch.optim lacks."""

__all__: list[str] = []
