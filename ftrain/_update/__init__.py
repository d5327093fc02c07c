"""From gradients to the next state: what is decided once, and the engines that carry it out."""
