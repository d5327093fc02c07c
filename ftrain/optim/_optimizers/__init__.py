"""The stages that move the weights."""
