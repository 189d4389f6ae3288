"""Finding an adversarial patch, and painting it out."""
