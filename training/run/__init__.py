"""What every kind of training shares: the loop, checkpoints, logs and optimisers."""
