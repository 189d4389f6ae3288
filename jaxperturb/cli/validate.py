"""`jaxperturb validate`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Annotated

import typer

from jaxperturb.cli.data_options import DataOptions, parse_pixel_range
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import with_groups
from jaxperturb.cli.terminal import SOME_FAILED, as_options, console

if TYPE_CHECKING:
    import numpy as np

    from jaxperturb.model.classifier import Classifier
    from jaxperturb.runs.sources import Source

# The sample is small, as all of it is in memory at once, in both frameworks and with gradients.
_DEFAULT_LIMIT = 8
_PHOTOGRAPH_CROPS = 3


def _read_sample(images: "Source", data: DataOptions, model: "Classifier") -> "np.ndarray":
    """Read a sample of the user's images. Unlike in a run, an unreadable file is an error."""
    from jaxperturb.checks import as_floats
    from jaxperturb.cli.command_setup import wordnet_ids
    from jaxperturb.runs.batches import read_batch

    model = model.with_fit(None, parse_pixel_range(data.pixel_range))
    # An offset of 0 skips the check for shifted labels, which do not matter here.
    data = replace(data, limit=data.limit or _DEFAULT_LIMIT, label_offset=data.label_offset or 0)
    batch = read_batch(images.inputs(model, data.selection(seed=0), wordnet_ids), model)
    if batch.unreadable:
        first = min(batch.unreadable)
        raise ValueError(f"Cannot read {batch.inputs[first].path}: {batch.unreadable[first].error}")
    return as_floats(batch.images)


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
    from jaxperturb.cli.introduction import class_list, introduce
    from jaxperturb.io.images import sample_images
    from jaxperturb.model.classes import short_name

    user_images = data.source() if data.inputs or data.dataset else None
    if source.defence:
        raise ValueError("validate compares the model with its module, so it takes no --defence.")
    if random_weights and source.weights:
        raise ValueError("Give --weights or --random-weights, not both.")

    import torch_bridge  # takes seconds, so not before it is needed
    from torch_bridge.loading.random_weights import randomize
    from torch_bridge.report import table
    from torch_bridge.validation import check_methods

    keywords = source.keywords()
    keywords.update(pretrained=not random_weights, trust_code=source.trust_code)
    with console.status("Converting and comparing"):
        network = torch_bridge.load_source(source.model, **keywords)
        if random_weights:
            randomize(network)
        model = source.with_precision(network.classifier())
        if user_images:
            images = _read_sample(user_images, data, model)
        else:
            images = sample_images(model.input_shape, _PHOTOGRAPH_CROPS)
        names = [short_name(index, model.class_names) for index in range(model.class_count())]
        introduce(f"{len(images)}", None, class_list(names, len(names)))
        parity = torch_bridge.compare(network.module, model, images, output=network.output)
        checks = [*parity.layers, *parity.checks] if layers else list(parity.checks)
        if methods and not model.stochastic:  # the references cannot draw the same noise
            tolerance = parity["input gradient"].tolerance
            checks += check_methods(network.module, model, images, tolerance, network.output)
    typer.echo(table(checks))
    for line in (*network.notes, *parity.remarks):
        typer.echo(as_options(line))
    if not all(check.ok for check in checks):
        raise typer.Exit(SOME_FAILED)
    typer.echo(f"All {len(checks)} checks passed.")
