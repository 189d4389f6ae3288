"""A new explainer, which hides one cell of a grid at a time. It runs wherever the others do:

jaxperturb explain photos/ --method examples/grid_explainer.py:hide_cells --cells 5
"""

import jax.numpy as jnp

import jaxperturb as jp


@jp.pytree
class HideCells(jp.VariantMethod):
    cells: int = jp.static(default=7)

    def variant(self, task, number, key):
        rows, columns = (jnp.arange(side) * self.cells // side for side in task.image.shape[:2])
        is_hidden = rows[:, None] * self.cells + columns[None] == number
        return jnp.where(is_hidden[..., None], 0.5, task.image)

    def contribution(self, task, variant):
        before, after = (task.head.log_odds(z, task.target) for z in (task.logits, variant.logits))
        no_cells = jnp.zeros((self.cells, self.cells))
        return no_cells.at[divmod(variant.number, self.cells)].set(before - after)


def hide_cells(model, images, targets=None, *, cells: int = 7, **options) -> jp.Explanation:
    drops = HideCells(cells).sum(model, images, targets, variants=cells**2, **options)
    return jp.Explanation.from_maps(model, images, drops, targets)
