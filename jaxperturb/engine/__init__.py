"""The one optimisation loop: a perturbation of each image, through a frozen classifier."""
