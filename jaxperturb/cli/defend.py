"""`jaxperturb defend`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from jaxperturb import registry
from jaxperturb.cli.data_options import DataOptions
from jaxperturb.cli.method_options import MethodCommand, method_option
from jaxperturb.cli.model_options import ModelOptions
from jaxperturb.cli.options import Seed, with_groups
from jaxperturb.cli.run_options import RunOptions


class DefendCommand(MethodCommand):
    methods = registry.DEFENCES
    set_by_command = ("stages",)


@with_groups(data=DataOptions, run=RunOptions, source=ModelOptions)
def defend(
    data: DataOptions,
    run: RunOptions,
    source: ModelOptions,
    method_settings: dict[str, object],
    method: Annotated[str, method_option(registry.DEFENCES)] = next(iter(registry.DEFENCES)),
    inpainter: Annotated[
        Path | None,
        typer.Option(help="DeepFill's or LaMa's files. By default a fill without weights."),
    ] = None,
    seed: Seed = 0,
) -> None:
    """Paint adversarial patches out of each image, or certify that none can change its class."""
    from jaxperturb.cli.command_setup import CommandSetup
    from jaxperturb.defend.certificate import Certificate
    from jaxperturb.engine.declaration import DEFAULT_PRESET, declaration_of
    from jaxperturb.runs.jobs.certify import CertifyJob
    from jaxperturb.runs.jobs.defend import DefendJob
    from jaxperturb.runs.sources import OWN_LABELS

    defence, settings = registry.load_method(method), dict(method_settings)
    declared = declaration_of(defence)
    if inpainter and not declared.has_setting("inpainter"):
        raise ValueError(f"--inpainter is not a setting of --method {method}.")
    if declared.presets:
        settings.setdefault("preset", DEFAULT_PRESET)  # run folders record it by name
    setup = CommandSetup(replace(data, labels=data.labels or OWN_LABELS), run, source, seed)
    if inpainter:
        from torch_bridge import load_inpainter

        settings["inpainter"] = load_inpainter(inpainter, trust_code=source.trust_code)
    job = CertifyJob if declared.result_type is Certificate else DefendJob
    setup.execute(job(setup.model, defence, seed, settings))
