"""Specs that add something to another: an average, slow weights, a sharper gradient, rates by layer."""
