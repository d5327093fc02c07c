"""The update's two passes as Triton kernels, for CUDA."""
