"""What the mask methods share: a mask in [0, 1], moved by Adam, in one of two games or in both."""

from dataclasses import replace
from math import prod
from typing import Any, ClassVar, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxperturb.checks import check_choice, check_count, check_numbers, is_traced
from jaxperturb.engine.loop import MAX_SAMPLES, run
from jaxperturb.engine.method import Method, State, Task, Terms, cosine_decay
from jaxperturb.explain.explanation import Empty, Explanation, make_explanation
from jaxperturb.explain.odds_scale import OddsScale, against_fill
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.heads import Head
from jaxperturb.ops.filters import shift
from jaxperturb.pytrees import pytree, static
from jaxperturb.runtime.devices import check_memory

Game = Literal["preservation", "deletion", "both"]
Objective = Literal["probability", "log"]
MaskInit = Literal["ones", "zeros"] | float | np.ndarray | Array

_NAMED_STARTS = {"ones": 1.0, "zeros": 0.0}


def _start_values(mask_init: MaskInit) -> Any:
    if isinstance(mask_init, str):
        check_choice("mask_init", mask_init, _NAMED_STARTS)
        return _NAMED_STARTS[mask_init]
    return mask_init


@pytree
class MaskMethod(Method):
    """A mask of 1 keeps a pixel, and 0 replaces it.

    Over `steps` steps the learning rate falls by the fraction `decay`, along half a cosine. With
    `relative`, the target's log-odds are read against the fill's: see `odds_scale.against_fill`.
    """

    lr: float
    l1: float
    tv: float
    beta2: float = 0.999
    decay: float | None = None
    steps: float | None = None
    game: Game = static(default="preservation")
    objective: Objective = static(default="probability")
    jitter: int = static(default=0)
    relative: bool = static(default=False, kw_only=True)

    per_image: ClassVar[tuple[str, ...]] = ("lr", "l1", "tv", "beta2", "decay")

    def __post_init__(self) -> None:
        if self.steps is not None or self.decay is None:
            return
        if is_traced(self.decay) or np.any(self.decay):
            raise ValueError("decay needs steps, the number of updates that it is spread over.")
        object.__setattr__(self, "decay", None)

    def check(self) -> None:
        """Refuse settings out of range. They must be concrete, so this is for the host."""
        for name in ("lr", "l1", "tv"):
            check_numbers(name, getattr(self, name))
        check_numbers("beta2", self.beta2, 0, 0.99999)
        check_numbers("decay", 0 if self.decay is None else self.decay, 0, 1)
        check_choice("game", self.game, get_args(Game))
        check_choice("objective", self.objective, get_args(Objective))
        check_count("jitter", self.jitter, 0, 1024)

    def mask_shape(self, image_shape: tuple[int, ...]) -> tuple[int, ...]:
        raise NotImplementedError

    def has_noise(self) -> bool:
        """Whether samples differ, apart from jitter. For the host, like `check`."""
        raise NotImplementedError

    def init(
        self,
        model: Classifier,
        image: Array,
        target: Array | int | None = None,
        key: Array | None = None,
        data: Any = None,
        *,
        mask_init: MaskInit = "ones",
    ) -> State:
        return super().init(model, image, target, key, {"start": _start_values(mask_init)})

    def has_probes(self, head: Head) -> bool:
        return self.relative or head.needs_scale

    def with_scale(self, task: Task, filled_logits: Array | None, **data: Any) -> Task:
        """The task with `data`, and the scale for these logits of an image that is all fill."""
        scale = OddsScale()
        if filled_logits is not None and (self.relative or task.head.needs_scale):
            scale = against_fill(task, filled_logits)
        return replace(task, data=task.data | data | {"scale": scale})

    def log_odds(self, logits: Array, task: Task) -> Array:
        return task.data["scale"].log_odds(logits, task)

    def start(self, task: Task, key: Array) -> Array:
        return jnp.full(self.mask_shape(task.image.shape), task.data["start"], task.image.dtype)

    def sample_offset(self, key: Array) -> Array | None:
        """How far the image moves under the mask, in whole pixels (down, right)."""
        return jax.random.randint(key, (2,), -self.jitter, self.jitter + 1) if self.jitter else None

    def jittered(self, image: Array, offset: Array | None) -> Array:
        return image if offset is None else shift(image, offset)

    def mix(self, mask: Array, task: Task, noise: Any) -> Array:
        """The image under a mask."""
        raise NotImplementedError

    def distortion(self, log_odds: Array, task: Task, preserves: bool) -> Array:
        """How far the target's log-odds are from the goal of the preservation or deletion game."""
        raise NotImplementedError

    def perturb(self, params: Array, task: Task, noise: Any) -> Array:
        """For both games, the image with the marked region kept, and with it replaced."""
        if self.game != "both":
            return self.mix(params, task, noise)
        return jnp.stack([self.mix(mask, task, noise) for mask in (params, 1 - params)])

    def loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        views = jnp.atleast_2d(logits)
        log_odds = self.log_odds(views[0], task)
        distortion = self.distortion(log_odds, task, preserves=self.game != "deletion")
        if self.game == "both":
            distortion += self.distortion(self.log_odds(views[-1], task), task, preserves=False)
        return distortion, {"distortion": distortion, "probability": jax.nn.sigmoid(log_odds)}

    def log_distortion(self, log_odds: Array, preserves: bool) -> Array:
        """−log p to preserve, −log(1 − p) to delete. Unlike p, it is not flat far from the goal."""
        return jax.nn.softplus(-log_odds if preserves else log_odds)

    def marked(self, mask: Array) -> Array:
        """The part of the mask that the game wants small, and that the saliency shows."""
        return 1 - mask if self.game == "deletion" else mask

    def maps(self, mask: Array, saliency: Array, perturbed: Array, task: Task) -> dict[str, Array]:
        """What `finish` returns. A map with nothing to show is zeros, with the cause."""
        empty = task.data["scale"].why_empty(mask)
        saliency = jnp.where(empty == Empty.NO, saliency, 0)
        return {"mask": mask, "saliency": saliency, "perturbed": perturbed, "empty": empty}

    def project(self, params: Array, task: Task) -> Array:
        return jnp.clip(params, 0, 1)

    def optimizer(self) -> optax.GradientTransformation:
        steps, decay = (1, 0) if self.decay is None else (self.steps, self.decay)
        return optax.adam(cosine_decay(self.lr, steps, decay), b2=self.beta2)


def explain_with(
    kind: type[MaskMethod],
    settings: dict[str, Any],
    model: Classifier,
    pixels: np.ndarray,
    targets: Any,
    **run_options: Any,
) -> Explanation:
    """Check a mask method's resolved settings, and run it."""
    fields = dict(settings)
    steps, mask_init = fields["steps"], fields.pop("mask_init")
    samples = check_count("noise_samples", fields.pop("noise_samples"), 1, MAX_SAMPLES)
    method = kind(**fields)
    method.check()
    if not (method.has_noise() or method.jitter or model.stochastic):
        samples = 1  # they would all be the same

    shape = (len(pixels), *method.mask_shape(pixels.shape[1:]))
    check_memory(f"An array of {shape} masks", 8 * prod(shape))
    start = np.asarray(_start_values(mask_init), np.float32)
    if start.shape not in ((), shape[1:], shape):
        raise ValueError(f"mask_init has shape {start.shape}, not {shape[1:]} or {shape}.")
    if not ((start >= 0) & (start <= 1)).all():
        raise ValueError("mask_init must lie in [0, 1].")

    data = {"start": np.broadcast_to(start, shape)}
    options = {"steps": steps, "samples": samples, "data": data, **run_options}
    result = run(model, method, pixels, targets, **options)
    head = model.head(pixels.shape[1:])
    return make_explanation(result.params, result.targets, result.logits, result.history, head)
