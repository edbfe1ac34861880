"""Training GANHopper as its paper does, and evaluating any GANHopper model."""
