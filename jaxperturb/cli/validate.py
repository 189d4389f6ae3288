"""`jaxperturb validate`."""

from dataclasses import replace
from typing import Annotated, Any

import typer

from jaxperturb.cli.data_options import DataOptions, parse_pixel_range
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import with_groups
from jaxperturb.cli.terminal import SOME_FAILED, console

# All are in memory at once, in both frameworks, with their gradients.
USUAL_IMAGES = 8


@with_groups(data=DataOptions, source=ModelOptions)
def validate(
    data: DataOptions,
    source: ModelOptions,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Check the architecture, downloading nothing.")
    ] = False,
    methods: Annotated[
        bool, typer.Option(help="Also run each method beside its reference.")
    ] = True,
    layers: Annotated[bool, typer.Option("--layers", help="List every layer's error.")] = False,
) -> None:
    """Check that the JAX model and methods agree with PyTorch. Exits with 1 on a mismatch.

    It takes a sample of 8 of the images, or without any, crops of a photograph.
    """
    from jaxperturb.cli.folder_run import wordnet_ids
    from jaxperturb.cli.introduction import class_list, introduce
    from jaxperturb.io.images import sample_images
    from jaxperturb.model.classes import short_name
    from jaxperturb.runs.batches import read_batch

    given = data.source() if data.inputs or data.dataset else None
    if source.bfloat16:
        raise ValueError("validate compares float32, so it takes no --bfloat16.")
    if random_weights and source.weights:
        raise ValueError("Give --weights or --random-weights, not both.")

    import torch_bridge  # takes seconds, so not before it is needed
    from torch_bridge.loading.random_weights import randomize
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
        images = sample_images(model.input_shape, 3)
        if given:
            reader = model.with_fit(None, parse_pixel_range(data.pixel_range))
            chosen = replace(
                data, limit=data.limit or USUAL_IMAGES, label_offset=data.label_offset or 0
            )
            batch = read_batch(given.inputs(reader, chosen.selection(0), wordnet_ids), reader)
            for place, failure in batch.unreadable.items():
                raise ValueError(f"Cannot read {batch.inputs[place].path}: {failure.error}")
            images = batch.images
        names = [short_name(index, model.class_names) for index in range(model.class_count())]
        introduce(f"{len(images)}", None, class_list(names, len(names)))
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
