"""Mix and match networks, and the way from a map to their input and back."""
