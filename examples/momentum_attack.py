"""A new attack, MI-FGSM (Dong et al., CVPR 2018). It runs wherever the built-in ones do:

jaxperturb attack photos/ --method examples/momentum_attack.py:momentum --decay 0.5
"""

import jax.numpy as jnp

import jaxperturb as jp


@jp.pytree
class Momentum(jp.AttackMethod):
    decay: float = 1.0

    def start_memory(self, x, task):
        return jnp.zeros_like(x)

    def move(self, x, velocity, task, step):
        velocity = self.decay * velocity + step.ascent / (jnp.abs(step.ascent).mean() + 1e-12)
        step_size = 2.5 * task.data["eps"] / self.steps
        return x + step_size * self.ball.direction(velocity), velocity


def momentum(model, images, labels=None, *, eps=8 / 255, steps=10, decay=1.0, **more) -> jp.Attack:
    return Momentum(steps=steps, decay=decay).attack(model, images, labels, eps=eps, **more)
