"""Every setting of a training, with its default and its help text.

The options of `jaxperturb train`, `params.txt` and the settings in a checkpoint are all derived
from these classes. `--help` reads them, so importing this module must not import JAX.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import signature
from math import nan
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, TypeVar, get_args

if TYPE_CHECKING:
    from optax import GradientTransformation

Value = TypeVar("Value")
Augmentation = Literal["none", "crop", "crop-flip"]
Optimizer: TypeAlias = "str | GradientTransformation | Callable[..., GradientTransformation]"
MAX_BATCH = 65_536
# The limit on epochs and on an attack's steps, which only catches mistakes.
_MAX_COUNT = 1_000_000


def _setting(default: Value, help_text: str) -> Value:
    return field(default=default, metadata={"help": help_text})


@dataclass(frozen=True)
class DataSettings:
    """Which images to train on, and how to read them."""

    dataset: str = _setting(
        "cifar100", "mnist, cifar10, cifar100, SVHN, imagenet, an .npz, a table or class folders."
    )
    data: str | None = _setting(None, "The folder that the named data set is in, or is to go to.")
    labels: str | None = _setting(None, "For a folder of images: a table of files and classes.")
    label_column: str | None = _setting(None, "The heading of the table's label column.")
    limit: int | None = _setting(None, "Train on a seeded sample of this many, over all classes.")
    pixel_range: tuple[float, float] | None = _setting(
        None, "Black and white in files of more than 8 bits, such as 0,4095."
    )
    input_shape: Sequence[int] = _setting(
        (), "The size that image files are resized to, such as 64 or 28x28x1 (HxWxC)."
    )


@dataclass(frozen=True)
class NetworkSettings:
    """Which network to train."""

    model: str | None = _setting(
        None, "Your own network, in place of `arch`: file.py:name, a timm name, and so on."
    )
    weights: str | None = _setting(None, "A state dict from which that network starts.")
    pretrained: bool = _setting(True, "Start a published network from its published weights.")
    mean: Sequence[float] = _setting((), "That network's normalisation, such as 0.5,0.5,0.5.")
    std: Sequence[float] = _setting((), "That network's normalisation, such as 0.2,0.2,0.2.")
    arch: str = _setting("vgg16", "lenet, madry, alexnet, vgg16, resnet18 or wide-resnet.")
    kernels1: int = _setting(0, "Gabor families in place of the first convolution. 0 keeps it.")
    kernels2: int = _setting(0, "The same for the second convolution.")
    kernels3: int = _setting(0, "The same for the third convolution.")
    orientations: int = _setting(8, "The number of angles in a family.")
    gabor_start: Literal["narrow", "published"] = _setting(
        "narrow", "How the Gabor filters start. The authors draw them from N(0, 1)."
    )

    @property
    def families(self) -> tuple[int, int, int]:
        return self.kernels1, self.kernels2, self.kernels3


@dataclass(frozen=True)
class Recipe:
    """The hyperparameters of `train`: the optimiser, a stepped learning rate and the adversary.

    The defaults are those of the Gabor paper's script.

    Attributes:
        epochs: The epoch to stop after. A resumed training counts its earlier ones. The default
            is 300.
        batch_size: The number of images in a step. The default is 128.
        lr: The initial learning rate. The default is 0.01.
        schedule: The zero-based epochs at whose start the learning rate is multiplied by `gamma`.
            The default is (100, 200).
        gamma: That factor. The default is 0.1.
        momentum: SGD's momentum, as in PyTorch. The default is 0.9.
        weight_decay: The L2 penalty on every parameter, as in PyTorch. The default is 5e-4.
        beta: The weight in the loss of `sigma_regularizer`, −mean(σ²). The default is 0.
        augment: "none" (the default); "crop", which shifts each image by up to an eighth of its
            side over zeros; or "crop-flip", which also mirrors half of them.
        adversarial: Whether to train on PGD's adversarial examples, which are made with the
            network in eval mode. The default is False.
        adversarial_eps: Their L∞ radius. The default is 8/255.
        adversarial_steps: PGD's number of steps. The default is 20.
        seed: Seeds the initial weights, the shuffling and all noise. The default is 111.
        adversarial_warmup: The radius rises from 0, step by step, over this many first epochs.
            A large radius can otherwise keep a network from learning at all. The default is 0.
        trades: Above 0, train with TRADES (Zhang et al., 2019): the cross-entropy of the clean
            images, plus this times the KL divergence that PGD can cause. The paper has 6. It turns
            `adversarial` on. The default is 0.
        optimizer: The name of an optax optimiser, such as "adamw"; by default "sgd". It gets the
            learning rate and `weight_decay`. Or a function from the learning rate to an optimiser,
            which gets nothing else. Or an optimiser such as `optax.lion(1e-4)`, used as it is.

    Example:
        >>> import jaxperturb as jp
        >>> recipe = jp.Recipe(epochs=4, lr=0.5, schedule=[2, 3], gamma=0.5)
        >>> [recipe.learning_rate(epoch) for epoch in range(4)]
        [0.5, 0.5, 0.25, 0.125]
    """

    epochs: int = _setting(300, "The epoch to stop after.")
    batch_size: int = _setting(128, "The number of images in a step.")
    lr: float = _setting(0.01, "The initial learning rate.")
    schedule: Sequence[int] = _setting(
        (100, 200), "The zero-based epochs at whose start the learning rate falls."
    )
    gamma: float = _setting(0.1, "The factor by which the learning rate falls.")
    momentum: float = _setting(0.9, "SGD's momentum.")
    weight_decay: float = _setting(5e-4, "The L2 penalty on every parameter.")
    beta: float = _setting(0.0, "β, the weight of the regulariser −mean(σ²).")
    augment: Augmentation = _setting("none", "Random shifts, and random mirroring.")
    adversarial: bool = _setting(False, "Train on PGD's adversarial examples.")
    adversarial_eps: float = _setting(8 / 255, "The L∞ radius of those examples.")
    adversarial_steps: int = _setting(20, "PGD's steps for those examples.")
    seed: int = _setting(111, "Seeds the weights, the shuffling and all noise.")
    adversarial_warmup: float = _setting(0.0, "The first epochs, in which that radius rises.")
    trades: float = _setting(0.0, "Train with TRADES, with this weight on its KL term, such as 6.")
    optimizer: Optimizer = _setting("sgd", "An optimiser of optax, such as adam or adamw.")

    def __post_init__(self) -> None:
        from jaxperturb.checks import check_choice, check_count, check_number  # imports JAX

        for epoch in (self.epochs, *self.schedule):
            check_count("An epoch count", epoch, 0, _MAX_COUNT)
        check_count("The batch size", self.batch_size, 1, MAX_BATCH)
        check_count("adversarial_steps", self.adversarial_steps, 1, _MAX_COUNT)
        check_count("seed", self.seed, 0, 2**32 - 1)
        for name in ("lr", "gamma", "weight_decay", "beta", "adversarial_warmup", "trades"):
            check_number(name, getattr(self, name))
        for name in ("momentum", "adversarial_eps"):
            check_number(name, getattr(self, name), 0, 1)
        check_choice("augment", self.augment, get_args(Augmentation))
        if self.trades:
            object.__setattr__(self, "adversarial", True)

    def as_dict(self) -> dict[str, object]:
        """Return the fields as JSON values. An optimiser that is not a name is called "custom"."""
        name = self.optimizer if isinstance(self.optimizer, str) else "custom"
        return vars(self) | {"optimizer": name}

    def learning_rate(self, epoch: int) -> float:
        """Return the learning rate during a zero-based epoch, or NaN if `optimizer` sets it."""
        if not (isinstance(self.optimizer, str) or callable(self.optimizer)):
            return nan
        drops = sum(start <= epoch for start in set(self.schedule))
        return self.lr * self.gamma**drops


@dataclass(frozen=True)
class EvaluationSettings:
    """How the best epoch is chosen, and how its model is attacked."""

    select_on: Literal["holdout", "test"] = _setting(
        "holdout", "The images that choose the best epoch. The paper used the test set."
    )
    holdout: int | None = _setting(
        None, "How many training images to hold out. By default a tenth, and at most 5000."
    )
    attack: Literal["auto", "pgd", "paper", "none"] = _setting(
        "auto", "The attack on the best model. paper is PGD with 200 steps and 10 restarts."
    )
    attack_images: int | None = _setting(1000, "Attack a seeded sample of this many test images.")
    eps: Sequence[float] = _setting((), "The attack's L∞ radii. By default the paper's.")


def _pick(group: type[Value], values: Mapping[str, object]) -> Value:
    """Make one of the classes above from the values that belong to it."""
    names = signature(group).parameters
    return group(**{name: values[name] for name in names if name in values})


class Settings(NamedTuple):
    """All the settings of `jaxperturb train`."""

    data: DataSettings
    network: NetworkSettings
    recipe: Recipe
    evaluation: EvaluationSettings

    @classmethod
    def from_dict(cls, values: Mapping[str, object]) -> "Settings":
        """Sort values into their groups by name. Settings that are missing get their defaults."""
        return cls(
            _pick(DataSettings, values),
            _pick(NetworkSettings, values),
            _pick(Recipe, values),
            _pick(EvaluationSettings, values),
        )

    def as_dict(self) -> dict[str, object]:
        """Return the settings of all groups by name, as they are saved."""
        recipe = self.recipe.as_dict()
        return vars(self.data) | vars(self.network) | recipe | vars(self.evaluation)
