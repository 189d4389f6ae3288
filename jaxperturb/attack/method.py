"""What the attacks share: the losses, the best point so far, and when to stop."""

from dataclasses import replace
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxperturb.attack.norms import NORMS, Norm, NormName
from jaxperturb.checks import check_choice, check_count, check_number
from jaxperturb.engine.loop import MAX_STEPS
from jaxperturb.engine.method import State, Task, Terms
from jaxperturb.engine.slots import StoppingMethod
from jaxperturb.model.classifier import Classifier
from jaxperturb.pytrees import pytree, static

LossName = Literal["cross-entropy", "margin", "dlr"]
LOSSES: tuple[str, ...] = get_args(LossName)
# Enough that another batch size, kernel or framework does not undo a success.
STOP_MARGIN = 0.02


class Record(NamedTuple):
    """What one image's attack has seen.

    Attributes:
        best: The parameters with the highest `score`: the margin with early exit, else the loss.
        seen: The points measured, the start included.
        won: Whether it has succeeded by enough to stop.
        nonfinite: Whether a loss or gradient was NaN or infinite.
        flat: Whether the latest gradient was zero everywhere.
    """

    best: Array
    score: Array
    seen: Array
    won: Array
    nonfinite: Array
    flat: Array


@pytree
class AttackMethod(StoppingMethod):
    """The parameters are the adversarial image, and `task.data["eps"]` is the radius.

    Attributes:
        steps: The number of updates.
        targeted: Whether `task.target` is the class to reach, or the one to leave.
        objective: An index into `LOSSES`. It is a number so that all share one compiled program.
        rival: For DLR, the rank of the class to aim at: 0 is the likeliest after the label.
        early_exit: Whether to keep the point of highest margin, and stop at `stop_margin`.
        quantize: Whether the model sees the image rounded to 8 bits.
    """

    steps: int = 40
    objective: int = 0
    rival: int = 0
    early_exit: bool = True
    stop_margin: float = STOP_MARGIN
    targeted: bool = static(default=False)
    norm: NormName = static(default="linf")
    quantize: bool = static(default=False)

    takes_labels = True

    @property
    def ball(self) -> Norm:
        return NORMS[self.norm]

    def check(self) -> None:
        """Refuse settings out of range. They must be concrete, so this is for the host."""
        check_count("steps", self.steps, 0, MAX_STEPS)
        check_number("margin", self.stop_margin)
        check_choice("norm", self.norm, NORMS)

    def memory(self, x: Array, task: Task) -> Any:
        """What `move` carries from step to step, at the start."""
        return ()

    def move(
        self, x: Array, memory: Any, task: Task, ascent: Array, gain: Array, step: Array
    ) -> tuple[Array, Any]:
        """The next point, from this one's `gain` (minus the loss) and its gradient `ascent`."""
        raise NotImplementedError

    def init(
        self,
        model: Classifier,
        image: Array,
        target: Array | int | None = None,
        key: Array | None = None,
        data: Any = None,
        *,
        eps: ArrayLike = 8 / 255,
    ) -> State:
        return super().init(model, image, target, key, {"eps": jnp.float32(eps)})

    def prepare(self, model: Classifier, task: Task) -> Task:
        leads = task.head.leads(task.logits, task.target)
        rank = jnp.int32(self.rival) % jnp.maximum(jnp.isfinite(leads).sum(), 1)
        return replace(task, data=task.data | {"rival": jnp.argsort(leads)[rank]})

    def begin(self, model: Classifier, task: Task, key: Array) -> State:
        task = self.prepare(model, task)
        x, no = self.start(task, key), jnp.bool(False)
        record = Record(x, jnp.float32(-np.inf), jnp.int32(0), no, no, no)
        return State(task, x, (record, self.memory(x, task)))

    def start(self, task: Task, key: Array) -> Array:
        return self.project(
            task.image + task.data["eps"] * self.ball.draw(key, task.image.shape), task
        )

    def project(self, params: Array, task: Task) -> Array:
        return self.ball.project(params, task.image, task.data["eps"])

    def perturb(self, params: Array, task: Task, noise: Any) -> Array:
        return self.ball.quantize(params, task.image, task.data["eps"]) if self.quantize else params

    def terms(self, logits: Array, task: Task) -> Terms:
        """Both are positive where the attack is ahead, and "margin" exactly where it succeeds."""
        sign = 1 if self.targeted else -1
        return {
            "margin": sign * task.head.label_margin(logits, task.target),
            "log_odds": sign * task.head.label_log_odds(logits, task.target),
        }

    def loss(self, logits: Array, task: Task) -> tuple[Array, Terms]:
        """Minus the gain.

        Cross-entropy is measured as the log-odds. Its gradient has the same direction, and does
        not underflow where the model is sure.
        """
        terms = self.terms(logits, task)
        dlr = task.head.targeted_gain(logits, task.target, task.data["rival"])
        other = jnp.where(self.objective == 1, terms["margin"], dlr)
        return -jnp.where(self.objective == 0, terms["log_odds"], other), terms

    def has_won(self, terms: Terms) -> Array:
        return terms["margin"] > self.stop_margin

    def update(self, state: State, gradient: Array, terms: Terms) -> tuple[State, Terms]:
        record, memory = state.optimizer_state
        x, gain = state.params, -terms["loss"]
        # Flat, since XLA is slow to reduce over an axis of 3.
        flat = jax.lax.optimization_barrier(gradient.ravel())
        total = jnp.abs(flat).sum()
        ascent = jnp.where(jnp.isfinite(flat), -flat, 0).reshape(x.shape)

        score = jnp.where(self.early_exit, terms["margin"], gain)
        won = self.early_exit & self.has_won(terms)
        better = won | (score > record.score)
        moved, memory = self.move(x, memory, state.task, ascent, gain, record.seen)
        record = Record(
            best=jnp.where(better, x, record.best),
            score=jnp.where(better, score, record.score),
            seen=record.seen + 1,
            won=won,
            nonfinite=record.nonfinite | ~jnp.isfinite(total + gain),
            flat=total == 0,
        )
        return State(state.task, moved, (record, memory)), terms

    def is_done(self, state: State) -> Array:
        record, _ = state.optimizer_state
        return record.won | (record.seen > self.steps)

    def finish(self, params: Array, task: Task) -> Array:
        return jnp.where(task.data["eps"] > 0, self.perturb(params, task, None), task.image)

    def outcome(self, state: State) -> Record:
        """The record, with the adversarial image as `best`."""
        record, _ = state.optimizer_state
        return record._replace(best=self.finish(record.best, state.task))
