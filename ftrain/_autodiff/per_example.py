"""Stub."""


class ClipPerExample:
    pass
