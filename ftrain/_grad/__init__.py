"""From a loss to its gradients."""
