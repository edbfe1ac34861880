"""Training the network that finds a model's subjects."""
