"""Printing: short reprs, outlines of paths, and tables as text and HTML."""
