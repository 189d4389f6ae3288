"""What each command computes and saves for an image."""
