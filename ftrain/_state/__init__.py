"""What a `TrainState` holds, how that is packed, and how the user reads and edits it."""
