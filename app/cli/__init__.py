"""The `hopmix` command."""
