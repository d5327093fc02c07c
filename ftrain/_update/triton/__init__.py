"""The update on CUDA: Triton kernels for the norm, and generated ones for the scalar work and for each rule."""
