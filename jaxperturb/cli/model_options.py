"""The options that choose a model, shared by every command that takes one."""

from dataclasses import asdict, dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, cast

import typer

from jaxperturb.cli.options import parse_numbers, parse_shape
from jaxperturb.cli.terminal import as_options, console
from jaxperturb.io.layout import BEST_CHECKPOINT, LAST_CHECKPOINT
from jaxperturb.registry import DEFENDERS

if TYPE_CHECKING:
    from jaxperturb.model.classifier import Classifier
    from jaxperturb.model.precision import Precision

DEFAULT_MODEL = "resnet18.a1_in1k"
# Keyword arguments of `torch_bridge.load`, each of its own type.
LoadKeywords = dict[str, Any]


_option = partial(typer.Option, rich_help_panel="Model")


def _read_class_names(path: Path) -> list[str]:
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text.") from None
    return [line.strip() for line in lines if line.strip()]


@dataclass(frozen=True)
class ModelOptions:
    """A command's model. `with_groups` makes each field an option."""

    model: Annotated[
        str,
        _option(
            help="A timm name, torchvision:NAME, a Hugging Face OWNER/NAME, package.module:name, "
            "file.py:name, a torch.export file, a checkpoint of train, or a saved model."
        ),
    ] = DEFAULT_MODEL
    weights: Annotated[Path | None, _option(help="Your own state dict for that network.")] = None
    weights_key: Annotated[
        str | None,
        _option(help="Which of several sets of weights in that file, such as model_ema."),
    ] = None
    classes: Annotated[int | None, _option(help="The class count of your weights.", min=1)] = None
    class_names: Annotated[Path | None, _option(help="A text file with one name on each line.")] = (
        None
    )
    input_shape: Annotated[str | None, _option(help="Such as 224, 320x224 or 28x28x1 (HxWxC).")] = (
        None
    )
    mean: Annotated[str | None, _option(help="The normalisation, such as 0.485,0.456,0.406.")] = (
        None
    )
    std: Annotated[str | None, _option(help="The normalisation, such as 0.229,0.224,0.225.")] = None
    output: Annotated[
        str | None,
        _option(help="The index or key of the scores, if the network returns several things."),
    ] = None
    task: Annotated[
        str | None, _option(help="What the outputs are: softmax, binary, multilabel or regression.")
    ] = None
    tolerance: Annotated[
        float | None, _option(help="How far from its label a regression's output is still right.")
    ] = None
    defence: Annotated[
        list[str] | None,
        _option(
            help=f"Put the model behind {', '.join(DEFENDERS)}, or your function of images as "
            "file.py:name. Add settings as in jpeg,quality=50. If repeated, the first sees the "
            "image first."
        ),
    ] = None
    precision: Annotated[
        str | None,
        _option(
            help="Search in float32, tf32 (a GPU's default) or bfloat16. Verdicts and scores are "
            "always float32."
        ),
    ] = None
    bfloat16: Annotated[bool, _option("--bfloat16", help="Short for --precision bfloat16.")] = False
    trust_code: Annotated[
        bool, _option("--trust-code", help="Open files in formats that can run code.")
    ] = False

    def describe(self) -> dict[str, object]:
        """Return the options as JSON values, for a run's settings.json."""
        return {
            name: str(value) if isinstance(value, Path) else value
            for name, value in asdict(self).items()
        }

    def keywords(self) -> LoadKeywords:
        """Return the arguments for `torch_bridge.load` that the user gave."""
        keywords: LoadKeywords = {
            "weights": self.weights,
            "weights_key": self.weights_key,
            "classes": self.classes,
            "task": self.task,
            "tolerance": self.tolerance,
            "output": self.output,
        }
        if self.output and self.output.isdecimal():
            keywords["output"] = int(self.output)
        if self.class_names:
            keywords["class_names"] = _read_class_names(self.class_names)
        if self.input_shape:
            keywords["input_shape"] = parse_shape(self.input_shape)
        for name, text in (("mean", self.mean), ("std", self.std)):
            if text:
                keywords[name] = parse_numbers(name, text, float, "0.5,0.5,0.5")
        return {name: value for name, value in keywords.items() if value is not None}

    def load(self) -> "Classifier":
        """Return the model. It is loaded and converted only at the first call."""
        return self.with_precision(self._defended)

    @cached_property
    def _defended(self) -> "Classifier":
        model = self._converted
        if self.defence:
            from jaxperturb.cli.defences import behind

            for text in reversed(self.defence):
                model = behind(model, text)
        return model

    def with_precision(self, model: "Classifier") -> "Classifier":
        """Apply --precision or --bfloat16 to a model."""
        if self.bfloat16 and self.precision not in (None, "bfloat16"):
            raise ValueError(f"Give --bfloat16 or --precision {self.precision}, not both.")
        if self.bfloat16:
            return model.with_bfloat16()
        return model.with_precision(cast("Precision", self.precision)) if self.precision else model

    @cached_property
    def _converted(self) -> "Classifier":
        from jaxperturb.cli.model_cache import load_converted
        from jaxperturb.io.models import is_saved_model, load_model, with_options

        keywords = self.keywords()
        if Path(self.model).is_file() and is_saved_model(self.model):
            return with_options(load_model(self.model), self.model, keywords)
        model, notes = load_converted(self.model, keywords, self.trust_code)
        for note in notes:
            console.print(as_options(note))
        is_unnormalised = model.mean == (0,) and model.std == (1,)
        is_trained_here = Path(self.model).name in (BEST_CHECKPOINT, LAST_CHECKPOINT)
        if is_unnormalised and not is_trained_here and self.mean is None and self.std is None:
            console.print(
                "The model gets pixels in [0, 1]. To normalise them, add --mean and --std."
            )
        return model
