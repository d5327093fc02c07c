"""The optimizers: the stages that turn a gradient into new weights."""
