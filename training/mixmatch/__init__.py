"""Training and evaluating mix and match networks."""
