"""`step.apply`: runs a function on a state's weights, with no copy and no graph.

A call is bound and guarded as a loss is. That costs several times a small network's forward pass, so a function that
has changed nothing in its first calls takes a quick path from then on.
"""
