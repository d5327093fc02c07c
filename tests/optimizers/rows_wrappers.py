"""Rows of the conformance table."""

CASES = []
