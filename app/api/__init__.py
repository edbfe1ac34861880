"""The HTTP API: it takes uploads, makes jobs of them and streams their results."""
