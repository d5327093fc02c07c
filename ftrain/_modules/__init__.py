"""Reading `nn.Module`s at `init`, checking them at each step, and binding a state's tensors to them."""
