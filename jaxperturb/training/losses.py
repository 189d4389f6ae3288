"""The losses of training, for one image each. They follow the model's head."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jaxperturb.model.heads import Head


def cross_entropy(head: Head, logits: Array, labels: Array) -> Array:
    """Return the loss of (..., classes) logits. A multi-label head averages over its labels."""
    if head.task == "multilabel":
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean(-1)
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels)


def divergence(head: Head, clean_logits: Array, logits: Array) -> Array:
    """Return KL(clean ‖ perturbed), the term of TRADES (Zhang et al., ICML 2019)."""
    if head.task == "multilabel":  # each label is a choice of two classes
        pairs = (jnp.stack([jnp.zeros_like(z), z], -1) for z in (clean_logits, logits))
        return divergence(Head(), *pairs).mean(-1)
    clean, perturbed = jax.nn.log_softmax(clean_logits), jax.nn.log_softmax(logits)
    return (jnp.exp(clean) * (clean - perturbed)).sum(-1)
