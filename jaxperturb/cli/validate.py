"""`jaxperturb validate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import with_groups
from jaxperturb.cli.terminal import SOME_FAILED, console

# All are in memory at once, in both frameworks, with their gradients.
MOST_IMAGES = 8


@with_groups(source=ModelOptions)
def validate(
    source: ModelOptions,
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            help=f"Images or folders; the first {MOST_IMAGES} are used. By default a sample."
        ),
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Check the architecture, downloading nothing.")
    ] = False,
    methods: Annotated[
        bool, typer.Option(help="Also run each method beside its reference.")
    ] = True,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer's error.")] = False,
) -> None:
    """Check that the JAX model and methods agree with PyTorch. Exits with 1 on a mismatch."""
    from jaxperturb.io.images import load_images, sample_images
    from jaxperturb.io.inputs import find_inputs

    paths = [item.path for item in find_inputs(inputs)[0]][:MOST_IMAGES] if inputs else []
    if source.bfloat16:
        raise ValueError("validate compares float32, so it takes no --bfloat16.")
    if random_weights and source.weights:
        raise ValueError("Give --weights or --random-weights, not both.")

    import torch_bridge  # takes seconds, so not before it is needed
    from torch_bridge.random_weights import randomize
    from torch_bridge.report import table
    from torch_bridge.validation import check_methods

    options: dict[str, Any] = source.keywords() | {
        "pretrained": not random_weights,
        "trust_code": source.trust_code,
    }
    with console.status("Converting and comparing"):
        found = torch_bridge.load_source(source.model, **options)
        if random_weights:
            randomize(found)
        model = found.classifier()
        images = load_images(paths, model) if paths else sample_images(model.input_shape, 3)
        parity = torch_bridge.compare(found.module, model, images, output=found.output)
        checks = [*(parity.layers if layers else ()), *parity.checks]
        if methods:
            tolerance = parity["input gradient"].tolerance
            checks += check_methods(found.module, model, images, tolerance, found.output)
    typer.echo(table(checks))
    for line in (*found.notes, *parity.remarks):
        typer.echo(line)
    if not all(check.ok for check in checks):
        raise typer.Exit(SOME_FAILED)
    typer.echo(f"All {len(checks)} checks passed.")
