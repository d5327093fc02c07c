"""The step: the one place where the order of things is decided."""
