"""The networks, their cards and the files that they read."""
