"""Running networks fast on a CPU or a GPU."""
