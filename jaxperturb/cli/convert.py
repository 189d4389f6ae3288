"""`jaxperturb convert`."""

from pathlib import Path
from typing import Annotated

import typer

from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import with_groups


@with_groups(source=ModelOptions)
def convert(
    source: ModelOptions,
    out: Annotated[Path, typer.Option(help="The file to write, such as net.safetensors.")],
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace a saved model.")] = False,
) -> None:
    """Convert a model and save it with its options, for --model to take without them."""
    from jaxperturb.io.models import is_saved_model, save_model

    if out.exists() and not (out.is_file() and is_saved_model(out)):
        raise ValueError(
            f"{out} exists, and is no model that jaxperturb saved. Choose another --out."
        )
    if out.exists() and not overwrite:
        raise ValueError(f"{out} exists. Choose another --out, or add --overwrite.")
    if source.bfloat16 or source.precision or source.defence:
        raise ValueError(
            "A saved model is the bare network in float32. Give --bfloat16, --precision and "
            "--defence to the commands that use it."
        )
    model = source.load()
    out.parent.mkdir(parents=True, exist_ok=True)
    save_model(model, out)
    shape = " × ".join(map(str, model.input_shape or ()))
    typer.echo(f"Saved a {model.head().task} model of {shape} images. Use it with --model {out}")
