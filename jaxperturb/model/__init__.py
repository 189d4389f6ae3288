"""The Classifier, what its outputs mean, and its named layers."""
