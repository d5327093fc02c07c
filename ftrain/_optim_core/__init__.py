"""What a step needs of an optimizer: its stages, partitions and hyperparameters, without `optim.Spec`."""
