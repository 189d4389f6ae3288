"""`plot`: the Matplotlib figure of each kind of result."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from matplotlib.figure import Figure

from jaxperturb.attack.curve import Robustness
from jaxperturb.attack.patch import Patch
from jaxperturb.attack.patch_trial import PatchTrial
from jaxperturb.attack.result import Attack
from jaxperturb.defend.certificate import Certificate
from jaxperturb.defend.removal import Defence
from jaxperturb.engine.fixed_steps import Optimized
from jaxperturb.engine.result import SHOWN_IMAGES, Drawable, Result
from jaxperturb.explain.comparison import Comparison
from jaxperturb.explain.explanation import Explanation
from jaxperturb.explain.scores import Scores
from jaxperturb.sweeps import Sweep
from jaxperturb.viz import panels, plots
from jaxperturb.viz.pictures import Panel, PanelRow
from jaxperturb.viz.wording import as_typed

_PANELS: dict[type, Callable[..., list[Panel]]] = {
    Explanation: panels.explanation_panels,
    Comparison: panels.comparison_panels,
    Attack: panels.attack_panels,
    PatchTrial: panels.trial_panels,
    Defence: panels.defence_panels,
    Certificate: panels.certificate_panels,
    Patch: panels.patch_panels,
}


def figure_of(result: Drawable, images: Sequence[int] | None) -> Figure:
    """Draw a result. `Drawable.plot` documents the arguments."""
    if isinstance(result, Sweep):
        return _sweep_figure(result, images)
    assert isinstance(result, Result)
    if images is not None and result.is_batch:
        result = result[images]
    if result.is_batch and not len(result):
        raise ValueError("There are no images to show.")
    if isinstance(result, Robustness):
        return _curves_figure({"accuracy": result}, with_flip_rate=True)
    if isinstance(result, Scores):
        return _scores_figure(result)
    if isinstance(result, Optimized):
        return plots.history_plot(result.history)
    panels_of = next((draw for kind, draw in _PANELS.items() if isinstance(result, kind)), None)
    if panels_of is None:
        raise ValueError(f"A {type(result).__name__} has no figure.")
    if result.is_batch and images is None:
        result = result[:SHOWN_IMAGES]
    on_host = jax.device_get(result)
    singles = list(on_host) if on_host.is_batch else [on_host]
    rows = [panels_of(single) for single in singles]
    if isinstance(result, Comparison):
        return plots.panel_plot(panels.comparison_rows(rows))
    return plots.panel_plot([PanelRow("", row) for row in rows])


def _sweep_figure(swept: Sweep, images: Sequence[int] | None) -> Figure:
    first = swept.runs[0].result
    if isinstance(first, Robustness) and "eps" not in swept.runs[0].settings:
        curves = {
            panels.run_title(run, swept).replace("\n", ", "): (
                run.result if images is None else run.result[images]
            )
            for run in swept
        }
        return _curves_figure(curves, with_flip_rate=False)
    return plots.panel_plot(
        panels.sweep_rows(swept, range(SHOWN_IMAGES) if images is None else images)
    )


def _curves_figure(curves: dict[str, Robustness], *, with_flip_rate: bool) -> Figure:
    """Named curves over the same radii, each starting from its clean accuracy at 0."""
    first = next(iter(curves.values()))
    radii, order = np.unique(np.append(0, np.asarray(first.eps)), return_index=True)
    lines = {
        name: 100 * np.append(curve.clean_accuracy, curve.accuracy)[order]
        for name, curve in curves.items()
    }
    if with_flip_rate:
        lines["flip rate"] = 100 * np.append(0, first.flip_rate)[order]
    names = [as_typed(radius) for radius in radii.tolist()]
    return plots.curve_plot(radii.tolist(), names, lines, first.norm)


def _scores_figure(scores: Scores) -> Figure:
    curves = {"insertion": scores.insertion_curve, "deletion": scores.deletion_curve}
    means = {name: np.atleast_2d(np.asarray(curve)).mean(0) for name, curve in curves.items()}
    fractions = np.linspace(0, 1, len(means["insertion"]))
    y_label = f"mean {scores.head.quantity} of the target"
    return plots.line_plots(fractions, "fraction of pixels, most salient first", {y_label: means})
