"""Triton kernels for the two passes of an update on CUDA: the gradient norm, and the optimizer step."""
