"""The base of attacks with noise: the losses, the best point so far, and when to stop."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.attack.best import Record
from jaxperturb.attack.gains import AIMED_LOSSES, LOSSES, LossName, gain
from jaxperturb.attack.norms import LEVELS, NORMS, AnyNormName, Norm
from jaxperturb.attack.result import Attack
from jaxperturb.attack.run import run_attack
from jaxperturb.checks import check_choice, check_count, check_number, levels_to_pixels
from jaxperturb.engine.method import State, Terms, strongly_typed
from jaxperturb.engine.search import SearchMethod
from jaxperturb.engine.settings import MAX_STEPS, EachImage
from jaxperturb.engine.task import Task
from jaxperturb.model.classifier import Classifier
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.pytrees import pytree, static
from jaxperturb.types import AnyArray, Ids, Images, Key, Labels, Progress, PyTree

# A radius in pixels of [0, 1], or one for each image. `check_eps` checks it against the norm.
Radius: TypeAlias = Annotated[float | Sequence[float] | AnyArray, EachImage()]
MAX_RESTARTS = 10_000
# A point that has left the ball by this fraction of the radius is still taken to be in it.
_ROUNDING = 1e-6
# The start's key is folded with this for the steps, so that they share no noise with the start.
_STEP_NOISE = 2**31


class Step(NamedTuple):
    """What the model has said of the current point, for `AttackMethod.move`.

    Attributes:
        number: How many updates came before this one.
        gain: Minus the loss. The attack wants it high.
        ascent: (H, W, C) the gradient of the gain. It is zeros if the method needs no gradient.
        margin: The attack's lead in logits. It is positive exactly where the point succeeds.
        key: A JAX key for this image and this step alone.

    Example:
        >>> import jax, jax.numpy as jnp, jaxperturb as jp
        >>> x, ascent = jnp.full((1, 1, 2), 0.5), jnp.array([[[3.0, -1.0]]])
        >>> step = jp.Step(number=0, gain=-2.0, ascent=ascent, margin=-2.0, key=jax.random.key(0))
        >>> jp.PGD(step_size=0.25).move(x, (), None, step)[0].tolist()
        [[[0.75, 0.25]]]
    """

    number: Array
    gain: Array
    ascent: Array
    margin: Array
    key: Array


@pytree
class AttackMethod(SearchMethod):
    """The base of attacks within a radius. A subclass defines `move`, and perhaps `start_memory`.

    The parameters are the adversarial image, and `task.data["eps"]` is the radius. The base keeps
    the best point, stops each image on success, and does restarts, 8-bit rounding and EOT. An
    attack without gradients sets `needs_gradient = False`, and draws its moves from `step.key`.

    Attributes:
        steps: The most updates in one attempt.
        loss: As in `pgd`. It is stored as an index, so that all losses share one compiled program.
        target_classes: How many of the next likeliest classes "dlr" and "target-margin" aim at.
        target_rank: Which of those this attempt aims at: 0 is the likeliest after the label.
        early_exit: Whether to keep the point of highest margin, and stop once it passes `margin`.
            Otherwise every step runs, and the point of highest gain is kept.
        margin: The lead in logits at which an image stops. The default is enough that another
            batch size, kernel or framework does not undo a success.
        targeted: Whether `task.target` is the class to reach, or the one to leave.
        norm: "linf", "l2", "l1" or "l0".
        quantize: Whether the model sees the image rounded to 8 bits.

    Example:
        >>> import numpy as np, jaxperturb as jp
        >>> model = jp.Classifier(lambda x: 8 * x.mean((1, 2)), input_shape=(8, 8, 3))
        >>> images = np.full((2, 8, 8, 3), [0.6, 0.5, 0.4], np.float32)  # of class 0, red
        >>> @jp.pytree
        ... class FastGradient(jp.AttackMethod):
        ...     def move(self, x, memory, task, step):
        ...         return x + 2 * task.data["eps"] * self.ball.direction(step.ascent), memory
        >>> FastGradient(steps=1).attack(model, images, eps=[0.01, 0.1]).success.tolist()
        [False, True]
    """

    steps: int = 40
    loss: LossName | int = "cross-entropy"
    target_classes: int = 9
    target_rank: int = 0
    early_exit: bool = True
    margin: float = 0.02
    targeted: bool = static(default=False)
    norm: AnyNormName = static(default="linf")
    quantize: bool = static(default=False)

    takes_labels = True

    def __post_init__(self) -> None:
        if isinstance(self.loss, str):
            check_choice("loss", self.loss, LOSSES)
            object.__setattr__(self, "loss", LOSSES.index(self.loss))

    # What a subclass defines.

    def move(self, x: Array, memory: PyTree, task: Task, step: Step) -> tuple[Array, PyTree]:
        """Return the next point after `x`, and the memory for the next step.

        The base projects the point onto the ball and onto [0, 1].
        """
        raise NotImplementedError

    def start_memory(self, x: Array, task: Task) -> PyTree:
        """Return what `move` carries from step to step, for the first point `x`."""
        return ()

    def start(self, task: Task, key: Array) -> Array:
        """Return the first point. By default it is uniform in the ball."""
        return task.image + task.data["eps"] * self.ball.draw(key, task.image.shape)

    def has_won(self, terms: Terms) -> Array:
        """Whether a point succeeds by enough to stop."""
        return terms["margin"] > self.margin

    def score(self, x: Array, task: Task, terms: Terms) -> Array:
        """Rank a point. The attack returns the one with the highest score."""
        return jnp.where(self.early_exit, terms["margin"], -terms["loss"])

    def default_eps(self, image_shape: Sequence[int]) -> float:
        """The radius for a caller who gives none."""
        return 8 / 255

    @property
    def leaves_ball(self) -> bool:
        """Whether the search may pass through points beyond the radius. Those are never kept."""
        return False

    @property
    def keeps_last(self) -> ArrayLike:
        """Whether the result is the last point, and not that of the highest `score`."""
        return False

    @property
    def most_passes(self) -> int:
        """How often one attempt may run the model. The start is measured too."""
        return int(self.steps) + 1

    # What a subclass uses.

    @property
    def ball(self) -> Norm:
        """The norm's own `direction`, `project`, `draw` and `sizes`."""
        return NORMS[self.norm]

    def project(self, params: Array, task: Task) -> Array:
        """Return the nearest point that is in [0, 1], and unless `leaves_ball`, in the ball."""
        if self.leaves_ball:
            return jnp.clip(params, 0, 1)
        return self.ball.project(params, task.image, task.data["eps"])

    def attack(
        self,
        model: Classifier,
        images: Images,
        labels: Labels | None = None,
        *,
        eps: Radius | None = None,
        restarts: int = 1,
        noise_samples: int | None = None,
        key: Key = 0,
        ids: Ids | None = None,
        progress: Progress | None = None,
        chunk_size: int | None = None,
        **changes: object,
    ) -> Attack:
        """Attack every image, on the host or under your own `jit`.

        Args:
            model: The classifier.
            images: (N, H, W, C) floats in [0, 1] or uint8.
            labels: Class indices or names, one or one for each image. By default the predictions.
            eps: The radius in pixels of [0, 1], one or one for each image. By default 8/255.
            restarts: The number of attempts, each from a new start.
            noise_samples: The draws that a stochastic model's gradient is averaged over (EOT). By
                default 16.
            key: A seed or a JAX key. An image's noise depends only on it and on the image's id.
            ids: (N,) whole numbers below 2**32. By default the images' positions.
            progress: Called with the attempts that are done and those in all, over all images.
            chunk_size: The images that run together. By default chosen for the model and device.
            **changes: Other values for the method's fields, such as `targeted` or `norm`.

        Returns:
            Each image's best point, with a verdict from a fresh forward pass.
        """
        method, unknown = self.from_arguments(vars(self) | changes)
        if unknown:
            raise ValueError(f"`{min(unknown)}` is not a setting of {type(self).__name__}.")
        options = restarts, noise_samples, key, ids, progress, chunk_size
        return run_attack(method, model, images, labels, eps, *options)

    def init(
        self,
        model: Classifier,
        image: ArrayLike,
        target: ArrayLike | None = None,
        key: Array | None = None,
        data: PyTree = None,
        *,
        eps: ArrayLike | None = None,
    ) -> State:
        """Make the state before the first step.

        Args:
            model: The classifier.
            image: One (H, W, C) image of floats in [0, 1].
            target: The label to leave, or with `targeted` to reach. By default the prediction.
            key: A JAX key, for the random start. By default that of seed 0.
            data: Not used.
            eps: The radius in pixels of [0, 1]. By default 8/255.

        Returns:
            The state to give to `step`. Its `params` are the current adversarial image.
        """
        radius = self.default_eps(np.shape(image)) if eps is None else eps
        return super().init(model, image, target, key, {"eps": jnp.float32(radius)})

    # What the search calls.

    def attempts(self, restarts: int, model: Classifier, shape: Sequence[int]) -> list[Self]:
        """Return a checked method for each restart, and for each class that its loss aims at."""
        check_count("steps", self.steps, 0, MAX_STEPS)
        check_count("restarts", restarts, 1, MAX_RESTARTS)
        check_number("margin", self.margin)
        check_choice("norm", self.norm, NORMS)
        ranks = 1
        if self.loss in AIMED_LOSSES:
            if self.targeted:
                raise ValueError(
                    "That loss chooses its own targets. Aim with cross-entropy or margin."
                )
            most = check_count("target_classes", self.target_classes, 1, MAX_RESTARTS)
            ranks = min(most, model.head(shape).ways_to_lose(model.class_count(shape)))
        # One lucky draw of a stochastic model's noise is no reason to stop.
        margin = np.inf if model.stochastic and self.early_exit else self.margin
        common = replace(self, margin=margin, early_exit=bool(self.early_exit))
        return [strongly_typed(replace(common, target_rank=r)) for r in range(ranks)] * restarts

    def prepare(self, model: Classifier, task: Task) -> Task:
        leads = task.head.leads(task.logits, task.target)
        rank = jnp.int32(self.target_rank) % jnp.maximum(jnp.isfinite(leads).sum(), 1)
        return replace(task, data=task.data | {"aim": jnp.argsort(leads)[rank]})

    def begin(self, model: Classifier, task: Task, key: Array) -> State:
        task = self.prepare(model, task)
        step_key = jax.random.key_data(jax.random.fold_in(key, _STEP_NOISE))
        task = replace(task, data=task.data | {"step_key": step_key})
        method = self.for_image(task)
        x = method.project(method.start(task, key), task)
        record = Record.at_start(task.image if self.leaves_ball else x)
        return State(task, x, (record, method.start_memory(x, task)))

    def perturb(self, params: Array, task: Task, noise: PyTree) -> Array:
        return self.ball.quantize(params, task.image, task.data["eps"]) if self.quantize else params

    def terms(self, logits: Array, task: Task) -> Terms:
        """The margin and the log-odds, both positive where the attack is ahead."""
        sign = 1 if self.targeted else -1
        return {
            "margin": sign * task.head.label_margin(logits, task.target),
            "log_odds": sign * task.head.label_log_odds(logits, task.target),
        }

    def sample_loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        terms = self.terms(logits, task)
        return -gain(self.loss, logits, task, terms), terms  # type: ignore[arg-type]

    def update(self, state: State, gradient: Array, terms: Terms) -> tuple[State, Terms]:
        record, memory = state.optimizer_state
        task, x, loss = state.task, state.params, terms["loss"]
        # Flattened, since XLA is slow to reduce over an axis of 3.
        flattened = materialize(gradient.ravel())
        gradient_size = jnp.abs(flattened).sum()
        ascent = jnp.where(jnp.isfinite(flattened), -flattened, 0).reshape(x.shape)
        key = jax.random.fold_in(jax.random.wrap_key_data(task.data["step_key"]), record.points)
        step = Step(record.points, -loss, ascent, terms["margin"], key)
        moved, memory = self.move(x, memory, task, step)

        score = self.score(x, task, terms)
        counts = jnp.bool(True)
        if self.leaves_ball:
            counts = self.ball.size(x - task.image) <= task.data["eps"] * (1 + _ROUNDING)
        won = counts & self.early_exit & self.has_won(terms)
        is_better = won | (counts & (self.keeps_last | (score > record.score)))
        record = Record(
            best=jnp.where(is_better, x, record.best),
            score=jnp.where(is_better, score, record.score),
            claims_success=jnp.where(is_better, self.has_won(terms), record.claims_success),
            points=record.points + 1,
            won=won,
            nonfinite=record.nonfinite | ~jnp.isfinite(gradient_size + loss),
            zero_gradient=(gradient_size == 0) & self.needs_gradient,
        )
        return State(task, self.project(moved, task), (record, memory)), terms

    def is_done(self, state: State) -> Array:
        record, _ = state.optimizer_state
        return record.won | (record.points > self.steps)

    def finish(self, params: Array, task: Task) -> Array:
        return jnp.where(task.data["eps"] > 0, self.perturb(params, task, None), task.image)

    def outcome(self, state: State) -> Record:
        """The record, with the adversarial image as `best`."""
        record, _ = state.optimizer_state
        best = self.finish(record.best, state.task)
        if self.quantize:  # exactly the floats that its PNG is read as
            best = levels_to_pixels(jnp.round(best * LEVELS).astype(jnp.uint8))
        return record._replace(best=best, distance=self.ball.size(best - state.task.image))
