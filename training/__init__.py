"""What makes models and measures them."""
