"""Training a network: steps, epochs, sharding and the training folder."""
