"""A new attack, by a smooth change of the lighting: `python new_method.py PHOTO...`."""

import sys

import jax
import jax.numpy as jnp
import optax

import jaxperturb as jp
import torch_bridge as tb

model = tb.load("resnet18.a1_in1k")
result = jp.optimize(
    model,
    jp.load_images(sys.argv[1:], model),
    init=lambda task, key: jnp.ones((32, 32, 3)),
    perturb=lambda light, task, noise: jnp.clip(
        task.image * jax.image.resize(light, task.image.shape, "linear"), 0, 1
    ),
    loss=lambda logits, task: jp.losses.log_odds(logits, task.target),
    project=lambda light, task: jnp.clip(light, 0.8, 1.2),
    optimizer=optax.adam(0.03),
    steps=20,
)
for odds in result.history["loss"]:
    print(f"p of the class: {jax.nn.sigmoid(odds[0]):.1%} to {jax.nn.sigmoid(odds[-1]):.1%}")
