"""Tells the skipped steps of a history from those that applied or sat out."""

from typing import Any


def skipped(columns: Any, prefix: str) -> Any:
    """For one row or for whole columns. A loss that sits out has a gradient norm of 0, and a spike has not."""
    applied, found_inf, grad_norm = (columns[prefix + name] for name in ("applied", "found_inf", "grad_norm"))
    return (found_inf == 1) | ((applied == 0) & (grad_norm > 0) & (columns[f"{prefix}skipped_in_a_row"] > 0))
