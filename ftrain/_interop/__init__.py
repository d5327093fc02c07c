"""Stub."""

__all__: list[str] = []
