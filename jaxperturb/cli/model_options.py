"""The options that choose a model, shared by every command that takes one."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from jaxperturb.cli.options import parse_numbers, parse_shape
from jaxperturb.cli.terminal import console

if TYPE_CHECKING:
    from jaxperturb.model.classifier import Classifier

DEFAULT_MODEL = "resnet18.a1_in1k"


def _option(text: str, *names: str, **settings: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Model", **settings)


@dataclass(frozen=True)
class ModelOptions:
    model: Annotated[
        str,
        _option(
            "A timm name, torchvision:NAME, a Hugging Face OWNER/NAME, package.module:name, "
            "file.py:name, a torch.export file, a checkpoint of train, or a saved model."
        ),
    ] = DEFAULT_MODEL
    weights: Annotated[Path | None, _option("Your own state dict for that network.")] = None
    weights_key: Annotated[
        str | None, _option("Which of several sets of weights in that file, such as model_ema.")
    ] = None
    classes: Annotated[int | None, _option("The class count of your weights.", min=1)] = None
    class_names: Annotated[Path | None, _option("A text file with one name on each line.")] = None
    input_shape: Annotated[str | None, _option("Such as 224, 320x224 or 28x28x1 (HxWxC).")] = None
    mean: Annotated[str | None, _option("The normalisation, such as 0.485,0.456,0.406.")] = None
    std: Annotated[str | None, _option("The normalisation, such as 0.229,0.224,0.225.")] = None
    output: Annotated[
        str | None,
        _option("The index or key of the scores, if the network returns several things."),
    ] = None
    task: Annotated[
        str | None, _option("What the outputs are: softmax, binary, multilabel or regression.")
    ] = None
    tolerance: Annotated[
        float | None, _option("How far from its label a regression's output is still right.")
    ] = None
    bfloat16: Annotated[
        bool, _option("Search in bfloat16, and confirm in float32. For GPUs.", "--bfloat16")
    ] = False
    trust_code: Annotated[
        bool, _option("Open files in formats that can run code.", "--trust-code")
    ] = False

    def describe(self) -> dict[str, Any]:
        return {k: str(v) if isinstance(v, Path) else v for k, v in asdict(self).items()}

    def keywords(self) -> dict[str, Any]:
        """The arguments for `torch_bridge.load` that the user gave."""
        given: dict[str, Any] = {
            name: getattr(self, name)
            for name in ("weights", "weights_key", "classes", "task", "tolerance")
        }
        given["output"] = (
            int(self.output) if self.output and self.output.isdecimal() else self.output
        )
        if self.class_names:
            try:
                lines = self.class_names.read_text(encoding="utf-8-sig").splitlines()
            except UnicodeDecodeError:
                raise ValueError(f"{self.class_names} is not UTF-8 text.") from None
            given["class_names"] = [line.strip() for line in lines if line.strip()]
        if self.input_shape:
            given["input_shape"] = parse_shape(self.input_shape)
        for name, text in (("mean", self.mean), ("std", self.std)):
            given[name] = parse_numbers(name, text, float, "0.5,0.5,0.5") if text else None
        return {name: value for name, value in given.items() if value is not None}

    def load(self) -> "Classifier":
        return self._converted.with_bfloat16() if self.bfloat16 else self._converted

    @cached_property
    def _converted(self) -> "Classifier":
        from jaxperturb.cli.model_cache import load_converted
        from jaxperturb.io.models import is_saved_model, load_with_options

        keywords = self.keywords()
        if Path(self.model).is_file() and is_saved_model(self.model):
            return load_with_options(self.model, keywords)
        model, notes = load_converted(self.model, keywords, self.trust_code)
        for note in notes:
            console.print(note)
        if (model.mean, model.std, self.mean, self.std) == ((0,), (1,), None, None):
            console.print(
                "The model gets pixels in [0, 1]. To normalise them, add --mean and --std."
            )
        return model
