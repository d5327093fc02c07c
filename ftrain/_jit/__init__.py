"""`jit=True`: a function of tensors traced into one graph, compiled, and kept for as long as it is still true."""
