"""The stages of a chain that change the gradient before the optimizer, or the weights after it."""
