"""Decides whether an error under torch.func calls for falling back to autograd, and explains it to the user."""

import dis

from .._base.errors import first_line, is_library
from .._base.modes import is_transformed
from .errors import NEVER_RETRIED, NeedsAutograd

_NO_AUTOGRAD = "A loss that needs the autograd engine can't run inside a torch.func transform."


def explain(error: Exception) -> None:
    """Raise a clearer error than `error`, or add a note to it, when falling back to autograd isn't possible."""
    if is_transformed() and (explanation := _explain_transform_error(error)):
        raise RuntimeError(explanation) from error
    remedy = (
        _NO_AUTOGRAD if is_transformed() else 'A loss that torch.func can\'t run needs autodiff="auto" or "autograd".'
    )
    if isinstance(error, NeedsAutograd):
        raise RuntimeError(f"{fallback_reason(error)}, so torch.func could give a wrong gradient. {remedy}") from error
    error.add_note(remedy)


def fallback_reason(error: Exception) -> str:
    if isinstance(error, NeedsAutograd):
        return f"loss_fn {error}"
    return f"torch.func raised {first_line(error)}"


def _explain_transform_error(error: Exception) -> str | None:
    """Explain an error that torch attributes to a transform. Return None for others, which may be bugs in the loss."""
    text = str(error)
    if text.startswith("vmap") and "randomness" in text:
        return (
            "The loss draws random numbers, as dropout does, and vmap must be told how. Give it "
            'randomness="different": each member of a stack then draws what it would by itself.'
        )
    if text.startswith(("vmap", "Batching rule")):
        return (
            "The loss can't run under vmap, for the reason above. It can't read a value (as .item(), `if tensor:` and "
            "BatchNorm's momentum=None do), make a shape that depends on one, or call an operation that vmap has no "
            "rule for. Use torch.where for a choice, or step each member by itself."
        )
    if any(sign in text for sign in ("functorch", "torch.func", "vmap", "doesn't have storage")):
        return f"{_NO_AUTOGRAD} This one does: {fallback_reason(error)}. Rewrite that part, or call the step outside."
    return None


def may_be_funcs_fault(error: BaseException) -> bool:
    """Whether torch.func may have caused `error`, so that retrying with autograd could help.

    False for the errors in `NEVER_RETRIED`, and for those that user code raised explicitly.
    """
    if isinstance(error, NeedsAutograd):
        return True
    if isinstance(error, NEVER_RETRIED) or not error.__traceback__:
        return False
    origin = error.__traceback__
    while origin.tb_next:
        origin = origin.tb_next
    code = origin.tb_frame.f_code
    is_raise = dis.opname[code.co_code[origin.tb_lasti]] == "RAISE_VARARGS"
    is_torch = is_library(code.co_filename) and not origin.tb_frame.f_globals["__name__"].startswith("ftrain")
    if is_raise and not is_torch:
        cause = error.__cause__ or error.__context__
        return cause is not None and may_be_funcs_fault(cause)
    return True
