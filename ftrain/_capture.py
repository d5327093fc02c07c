"""A step can't be recorded into the caller's own CUDA graph."""

import torch


def check_not_capturing() -> None:
    """Refuse before any kernel is recorded: a cached constant made during a capture would never be filled."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "A step can't run inside torch.cuda.graph. It gives its counts, loss scale and buffers in new tensors, and "
            "seeds the generators on the host, so each replay would start from the same counts. For CUDA graphs, give "
            "make_train_step jit=True."
        )
