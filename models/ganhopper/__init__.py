"""GANHopper's networks, and the way from a photo to their input and back."""
