"""What every other folder needs: tensors, modes, errors, generators, paths, and torch's private APIs."""
