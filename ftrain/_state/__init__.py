"""What a `TrainState` holds, how that is packed, and how modules are made to hold it."""
