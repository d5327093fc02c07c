"""Speed and memory, as ratios to peers in the same run. Run one with `python -m benchmarks.update`."""
