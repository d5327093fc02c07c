"""From gradients to the next state: the scalar work, and the backends that apply its result."""
