"""Heads: what a model's outputs mean. Methods ask the head, and never assume a softmax.

Two words recur. A *target* is the index of the output that is explained. A *label* is a whole
answer, which attacks leave or aim at: a class index, a row of labels that are on or off, or a row
of values.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, TypeAlias, TypedDict, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb import losses
from jaxperturb.checks import NotFiniteError, check_choice, check_number, to_numpy, without_tensors
from jaxperturb.model.classes import check_classes, class_name, short_name
from jaxperturb.ops.indexing import pick
from jaxperturb.types import AnyArray, Labels

TaskName = Literal["softmax", "binary", "multilabel", "regression"]
Names: TypeAlias = Sequence[str] | None
# A NumPy array gives a NumPy result, and a JAX array a JAX one.
Arr = TypeVar("Arr", np.ndarray, Array, AnyArray)
# One label in a table: a class index, a value, or several of either with spaces between.
Cell: TypeAlias = int | float | np.floating | str
# In a row of labels: this one may be on or off.
EITHER = -1
# A regression's exact value counts as a lead of this many logits, and its tolerance as none.
_LEAD_WHEN_EXACT = 4.0


class HeadKeywords(TypedDict, total=False):
    """The arguments of `Classifier` that choose its head."""

    task: TaskName
    tolerance: float | None


@dataclass(frozen=True)
class Head:
    """Softmax classes, and the base of the other heads.

    The first group of methods takes NumPy or JAX arrays with any leading axes. The second is pure
    JAX for one image, and the third runs on the host.
    """

    task: ClassVar[TaskName] = "softmax"
    # What `values` returns, as a table's heading.
    quantity: ClassVar[str] = "probability"
    # Whether `log_odds` has no scale of its own, so that masks must measure one.
    needs_scale: ClassVar[bool] = False

    @property
    def can_judge(self) -> bool:
        """Whether a prediction is either right or wrong, so that `agrees` has an answer."""
        return True

    def keywords(self) -> HeadKeywords:
        """The arguments that give a Classifier this head."""
        return {"task": self.task}

    def logits(self, outputs: Array) -> Array:
        """What a Classifier returns for its function's (N, outputs) array."""
        return outputs

    def outputs(self, logits: Array) -> Array:
        """The inverse of `logits`."""
        return logits

    def values(self, logits: Arr) -> Arr:
        """What a user reads off each output: its probability, or a regression's value."""
        xp = logits.__array_namespace__()
        odds = xp.exp(logits - logits.max(-1, keepdims=True))
        return odds / odds.sum(-1, keepdims=True)

    def value(self, logits: Arr, targets: AnyArray | int) -> Arr:
        """The `values` of the targets alone."""
        xp = logits.__array_namespace__()
        return xp.take_along_axis(self.values(logits), xp.asarray(targets)[..., None], -1)[..., 0]

    def top(self, logits: Arr) -> Arr:
        """The target that is explained by default."""
        return logits.argmax(-1).astype(np.int32)

    def predict(self, logits: Arr) -> Arr:
        """The label that the model gives."""
        return self.top(logits)

    def agrees(self, logits: Arr, labels: AnyArray) -> Arr:
        """Whether the model gives this label."""
        return self.matches(self.predict(logits), labels)

    def matches(self, predictions: Arr, labels: AnyArray) -> Arr:
        """Whether predicted labels equal the true ones."""
        return predictions == labels

    def includes(self, label: AnyArray, target: AnyArray | int) -> bool:
        """Whether one image's label is, or has among its entries, this target."""
        return bool(label == target)

    def target_of(self, labels: Arr) -> Arr:
        """The output that stands for a label in an explanation."""
        return labels

    def curve(self, values: Array, whole: Array, removed: Array) -> Array:
        """Scale values to [0, 1], from those of the whole image and of the fully removed one."""
        return values

    def evidence(self, logits: Array, target: Array) -> Array:
        """The number that speaks for the target, as Grad-CAM and extremal masks follow it."""
        return pick(logits, target)

    def log_odds(self, logits: Array, target: Array) -> Array:
        """log(p / (1 − p)) of the target."""
        return losses.log_odds(logits, target)

    def as_label(self, label: Array, outputs: int) -> Array:
        """`check_labels` for one value that may be traced."""
        return label

    def leads(self, logits: Array, label: Array) -> Array:
        """How far the label is ahead in each way that it can be lost. All are positive if it holds.

        An entry that cannot lose it is infinite.
        """
        return pick(logits, label) - losses.without(logits, label)

    def label_margin(self, logits: Array, label: Array) -> Array:
        """The least of the `leads`."""
        leads = self.leads(logits, label)
        return pick(leads, leads.argmin())

    def label_log_odds(self, logits: Array, label: Array) -> Array:
        """A smooth `label_margin`. For a class, or one label that is on, it is the log-odds."""
        return -jax.nn.logsumexp(-self.leads(logits, label))

    def targeted_gain(self, logits: Array, label: Array, way: Array) -> Array:
        """What the DLR attack maximises to lose the label in one way, an index into `leads`."""
        return losses.targeted_dlr(logits, label, way)

    def spread(self, logits: Array) -> Array | float:
        """What the untargeted DLR loss divides the margin by: the first logit minus the third."""
        if self.task != "softmax" or len(logits) < 3:
            return 1.0
        _, (first, _, third) = jax.lax.top_k(jax.lax.stop_gradient(logits), 3)
        spread = pick(logits, first) - pick(logits, third)
        return jnp.where(spread > 0, spread, 1)

    def ways_to_lose(self, outputs: int) -> int:
        """In how many ways a label can be lost: the number of its finite `leads`, at most."""
        return outputs - 1

    def check_logits(self, logits: AnyArray) -> np.ndarray:
        """Return a batch's logits in NumPy, or say why no method can use them."""
        logits = np.asarray(logits)
        is_finite = np.isfinite(logits.max(1))
        if not is_finite.all():
            raise NotFiniteError("The model's logits are NaN or infinite", is_finite.argmin())
        self._refuse_probabilities(logits)
        return logits

    def _refuse_probabilities(self, logits: np.ndarray) -> None:
        if logits.min() >= 0 and np.allclose(logits.sum(1), 1, rtol=0, atol=1e-5):
            raise ValueError(
                "The model returns probabilities, which a second softmax would flatten. Have it "
                "return logits, or the logarithm of the probabilities."
            )

    def check_labels(
        self, name: str, labels: Labels, count: int, outputs: int, names: Names
    ) -> np.ndarray:
        """A label for each of `count` images, from one for all or one for each."""
        return check_classes(name, without_tensors(labels), count, outputs, names)

    def confidence(self, logits: AnyArray, label: AnyArray) -> AnyArray | None:
        """The probability of one image's label, or None if the head has none."""
        return self.value(logits, label)

    def cell(self, label: AnyArray) -> Cell:
        """One label as a cell of a table."""
        return int(label)

    def label_name(self, label: AnyArray, names: Names) -> str:
        """One label in the model's class names. It is empty if the model has none."""
        return class_name(int(label), names)

    def describe(self, logits: AnyArray, names: Names) -> str:
        """What the model says of one image, short enough for a caption."""
        return self.caption(self.top(logits), self.value(logits, self.top(logits)), names)

    def caption(self, target: AnyArray | int, value: AnyArray | float, names: Names) -> str:
        """One output and its `value`, such as "tabby 61.0%"."""
        return f"{short_name(int(target), names)} {value:.1%}"

    def cell_text(self, cell: Cell, names: Names) -> str:
        """A `cell` in a few words."""
        return short_name(int(cell), names)


@dataclass(frozen=True)
class Binary(Head):
    """One logit z, which the Classifier returns as the two classes (0, z)."""

    task = "binary"

    def logits(self, outputs: Array) -> Array:
        return jnp.pad(outputs, ((0, 0), (1, 0)))  # softmax([0, z])[1] is sigmoid(z)

    def outputs(self, logits: Array) -> Array:
        return logits[:, 1:]

    def evidence(self, logits: Array, target: Array) -> Array:
        return pick(logits, target) - pick(logits, 1 - target)


@dataclass(frozen=True)
class _SeparateOutputs(Head):
    """Outputs that do not compete. A label has an entry for each."""

    def includes(self, label: AnyArray, target: AnyArray | int) -> bool:
        return True

    def log_odds(self, logits: Array, target: Array) -> Array:
        return pick(logits, target)

    def targeted_gain(self, logits: Array, label: Array, way: Array) -> Array:
        return -self.leads(logits, label)[way]

    def _refuse_probabilities(self, logits: np.ndarray) -> None:
        """Separate outputs may sum to 1 by chance, as one output of a regression does at 1."""


@dataclass(frozen=True)
class Multilabel(_SeparateOutputs):
    """A logit for each label. A row of labels has 1 for on, 0 for off, and -1 for either."""

    task = "multilabel"

    def values(self, logits: Arr) -> Arr:
        xp = logits.__array_namespace__()
        return xp.exp(-xp.logaddexp(0, -logits))

    def predict(self, logits: Arr) -> Arr:
        return (logits > 0).astype(np.int32)

    def matches(self, predictions: Arr, labels: AnyArray) -> Arr:
        return ((predictions == labels) | (labels == EITHER)).all(-1)

    def includes(self, label: AnyArray, target: AnyArray | int) -> bool:
        return bool(label[target] == 1)

    def target_of(self, labels: Arr) -> Arr:
        return labels.argmax(-1).astype(np.int32)

    def as_label(self, label: Array, outputs: int) -> Array:
        return label if label.ndim else jnp.where(jnp.arange(outputs) == label, 1, EITHER)

    def leads(self, logits: Array, label: Array) -> Array:
        return jnp.where(label == EITHER, np.inf, jnp.where(label == 1, logits, -logits))

    def ways_to_lose(self, outputs: int) -> int:
        return outputs

    def check_labels(
        self, name: str, labels: Labels, count: int, outputs: int, names: Names
    ) -> np.ndarray:
        """An index or a name means that this label is on, whatever the others are."""
        given = without_tensors(labels)
        if np.ndim(given) < 2:
            indices = check_classes(name, given, count, outputs, names)
            return np.where(np.arange(outputs) == indices[:, None], 1, EITHER).astype(np.int32)
        rows = np.asarray(given).astype(float)
        if rows.shape not in ((1, outputs), (count, outputs)):
            raise ValueError(f"{name} has shape {rows.shape}, not ({count}, {outputs}).")
        if not np.isin(rows, (1, 0, EITHER)).all() or (rows == EITHER).all(1).any():
            raise ValueError(f"A row of {name} has 1 for on, 0 for off, and -1 for some, not all.")
        return np.broadcast_to(rows, (count, outputs)).astype(np.int32)

    def confidence(self, logits: AnyArray, label: AnyArray) -> AnyArray | None:
        """The probability of the label's least certain entry."""
        return self.values(np.where(label == 1, logits, -logits))[label != EITHER].min()

    def cell(self, label: AnyArray) -> Cell:
        return " ".join(map(str, np.flatnonzero(label == 1))) or "none"

    def label_name(self, label: AnyArray, names: Names) -> str:
        if not names:
            return ""
        return "; ".join(names[index] for index in np.flatnonzero(label == 1).tolist())

    def cell_text(self, cell: Cell, names: Names) -> str:
        if cell == "none":
            return "no label"
        return " + ".join(short_name(int(index), names) for index in str(cell).split())

    def describe(self, logits: AnyArray, names: Names) -> str:
        on = [index for index in np.argsort(-logits) if logits[index] > 0]
        shown = [self.caption(index, self.value(logits, index), names) for index in on[:3]]
        if len(on) > len(shown):
            shown.append(f"{len(on) - len(shown)} more")
        return ", ".join(shown) or "no label"


@dataclass(frozen=True)
class Regression(_SeparateOutputs):
    """Values. One counts as right within `tolerance` of its label."""

    tolerance: float | None = None

    task = "regression"
    quantity = "value"
    needs_scale = True

    def keywords(self) -> HeadKeywords:
        return {"task": self.task, "tolerance": self.tolerance}

    def _errors(self, logits: Arr, labels: AnyArray) -> Arr:
        """How far each output lies from its label, in units of the tolerance."""
        if self.tolerance is None:
            raise ValueError(
                "A regression is never simply right or wrong. Say how far from its label an "
                "output may lie, with `tolerance` beside `task`."
            )
        return (logits - labels) / self.tolerance

    def values(self, logits: Arr) -> Arr:
        return logits

    def top(self, logits: Arr) -> Arr:
        return logits.__array_namespace__().zeros(logits.shape[:-1], np.int32)

    def predict(self, logits: Arr) -> Arr:
        return logits

    @property
    def can_judge(self) -> bool:
        return self.tolerance is not None

    def matches(self, predictions: Arr, labels: AnyArray) -> Arr:
        xp = predictions.__array_namespace__()
        return xp.all(xp.abs(self._errors(predictions, labels)) < 1, -1)

    def target_of(self, labels: Arr) -> Arr:
        return self.top(labels)

    def curve(self, values: Array, whole: Array, removed: Array) -> Array:
        """1 at the whole image's value, and 0 as far from it as removing everything leads."""
        return (1 - abs(values - whole) / abs(removed - whole)).clip(0, 1)

    def as_label(self, label: Array, outputs: int) -> Array:
        return label.reshape(outputs).astype(jnp.float32)

    def leads(self, logits: Array, label: Array) -> Array:
        errors = self._errors(logits, label)
        return _LEAD_WHEN_EXACT * jnp.concatenate([1 - errors, 1 + errors])

    def ways_to_lose(self, outputs: int) -> int:
        return 2 * outputs

    def check_labels(
        self, name: str, labels: Labels, count: int, outputs: int, names: Names
    ) -> np.ndarray:
        values = to_numpy(labels)
        if values.dtype.kind == "O":
            values = np.array(values.tolist())
        if outputs == 1 and values.ndim < 2:
            values = values.reshape(-1, 1)
        fits = values.shape in ((1, outputs), (count, outputs))
        if not fits or values.dtype.kind not in "iuf" or not np.isfinite(values).all():
            raise ValueError(f"{name} of this regression are ({count}, {outputs}) finite numbers.")
        return np.broadcast_to(values, (count, outputs)).astype(np.float32)

    def confidence(self, logits: AnyArray, label: AnyArray) -> AnyArray | None:
        return None

    def cell(self, label: AnyArray) -> Cell:
        values = np.asarray(label, np.float32)
        return values[0] if len(values) == 1 else " ".join(map(str, values))

    def label_name(self, label: AnyArray, names: Names) -> str:
        return ""

    def cell_text(self, cell: Cell, names: Names) -> str:
        return self.describe(np.array(str(cell).split(), float), names)

    def describe(self, logits: AnyArray, names: Names) -> str:
        shown = [f"{value:.4g}" for value in logits[:4]]
        return ", ".join(shown if len(logits) <= 4 else [*shown, "..."])

    def caption(self, target: AnyArray | int, value: AnyArray | float, names: Names) -> str:
        return f"{class_name(int(target), names) or f'output {target}'} {value:.4g}"


_HEADS: dict[str, type[Head]] = {head.task: head for head in (Head, Binary, Multilabel, Regression)}


def make_head(task: str | None, tolerance: float | None = None) -> Head | None:
    """The head of this name. None leaves the choice to the number of outputs."""
    if tolerance is not None:
        if task != "regression":
            raise ValueError('tolerance is for task="regression".')
        return Regression(check_number("tolerance", tolerance, 1e-30))
    if task is None:
        return None
    check_choice("task", task, _HEADS)
    return _HEADS[task]()
