"""What every loader takes, a Request, and what it returns, a Source."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from jaxperturb import Classifier, Preprocessing
from jaxperturb.model.heads import TaskName
from torch_bridge.conversion.convert import convert


class NoModuleError(ValueError):
    """The file holds a model that is already converted, which is the error's `model`."""

    def __init__(self, name: str, model: Classifier) -> None:
        super().__init__(
            f"{name} holds a converted network, and no PyTorch module. Name your module as the "
            "model, and pass this file with weights= (--weights)."
        )
        self.model = model


@dataclass(frozen=True)
class Request:
    """The network that the user asks for.

    Attributes:
        name: Its name or path.
        pretrained: Whether to load its published weights.
        classes: The number of classes, or None for the network's own.
        shape: The input's (H, W) or (H, W, C), or () for the network's own.
        trust_code: Whether formats that can run code may be opened.
    """

    name: str
    pretrained: bool
    classes: int | None
    shape: tuple[int, ...]
    trust_code: bool

    def input_shape(self, default: Sequence[int]) -> tuple[int, ...]:
        """Return (H, W, C), with whatever the user left out taken from `default`."""
        return (*self.shape, *default[len(self.shape) :])


@dataclass(frozen=True)
class Source:
    """A PyTorch module, with the other arguments that `convert` needs for it.

    Attributes:
        module: The network. It takes normalised (N, C, H, W) images.
        input_shape, mean, std, class_names, preprocessing: As in `convert`.
        repository: The Hugging Face repository that it came from, if any.
        output, task, tolerance: As in `convert`.
        notes: Sentences on choices that the user should know of, such as which of a file's sets
            of weights was taken.
    """

    module: nn.Module
    input_shape: tuple[int, ...]
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    class_names: Sequence[str] | None = None
    preprocessing: Preprocessing | None = None
    repository: str | None = None
    output: int | str | None = None
    task: TaskName | None = None
    tolerance: float | None = None
    notes: Sequence[str] = ()

    def classifier(self) -> Classifier:
        """Convert the module, with the weights that it has now."""
        return convert(
            module=self.module,
            input_shape=self.input_shape,
            mean=self.mean,
            std=self.std,
            class_names=self.class_names,
            preprocessing=self.preprocessing,
            output=self.output,
            task=self.task,
            tolerance=self.tolerance,
        )
