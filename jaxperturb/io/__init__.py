"""Files in and out: images, saved models, run folders and pictures."""
