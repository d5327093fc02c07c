"""Stages of a chain that change the gradient on its way to the optimizer."""
