"""What the mask methods share: a mask in [0, 1], moved by Adam, in one of two games."""

from math import prod
from typing import Any, ClassVar, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from jaxperturb import losses
from jaxperturb.checks import check_choice, check_count, check_numbers
from jaxperturb.classifier import Classifier
from jaxperturb.engine.loop import MAX_SAMPLES, run
from jaxperturb.engine.method import Method, State, Task, cosine_decay
from jaxperturb.explain.explanation import Explanation, make_explanation
from jaxperturb.ops.devices import check_memory
from jaxperturb.ops.filters import shift
from jaxperturb.pytrees import pytree, static

Game = Literal["preservation", "deletion"]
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

    Over `steps` steps the rate falls by the share `decay`, along half a cosine.
    """

    lr: float
    l1: float
    tv: float
    beta2: float = 0.999
    decay: float = 0.0
    steps: float = 1
    game: Game = static(default="preservation")
    objective: Objective = static(default="probability")
    jitter: int = static(default=0)

    per_image: ClassVar[tuple[str, ...]] = ("lr", "l1", "tv", "beta2", "decay")

    def check(self) -> None:
        """Refuse settings out of range. They must be concrete, so this is for the host."""
        for name in ("lr", "l1", "tv"):
            check_numbers(name, getattr(self, name))
        check_numbers("beta2", self.beta2, 0, 0.99999)
        check_numbers("decay", self.decay, 0, 1)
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

    def start(self, task: Task, key: Array) -> Array:
        return jnp.full(self.mask_shape(task.image.shape), task.data["start"], task.image.dtype)

    def sample_offset(self, key: Array) -> Array | None:
        """How far the image moves under the mask, in whole pixels (down, right)."""
        return jax.random.randint(key, (2,), -self.jitter, self.jitter + 1) if self.jitter else None

    def jittered(self, image: Array, offset: Array | None) -> Array:
        return image if offset is None else shift(image, offset)

    def log_distortion(self, logits: Array, target: Array) -> Array:
        """−log p to preserve, −log(1 − p) to delete. Unlike p, it is not flat far from the goal."""
        if self.game == "preservation":
            return losses.cross_entropy(logits, target)
        return jax.nn.softplus(losses.log_odds(logits, target))

    def marked(self, mask: Array) -> Array:
        """The part of the mask that the game wants small, and that the saliency shows."""
        return mask if self.game == "preservation" else 1 - mask

    def project(self, params: Array, task: Task) -> Array:
        return jnp.clip(params, 0, 1)

    def optimizer(self) -> optax.GradientTransformation:
        return optax.adam(cosine_decay(self.lr, self.steps, self.decay), b2=self.beta2)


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
    return make_explanation(result.params, result.targets, result.logits, result.history)
