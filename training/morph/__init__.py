"""Training GANHopper with generators that redraw an aligned subject."""
