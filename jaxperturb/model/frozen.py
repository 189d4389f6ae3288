"""The frozen forms of one converted model, which are derived on first use and then kept."""

from collections.abc import Sequence
from typing import NamedTuple

import jax

from jaxperturb.model.graph import Graph
from jaxperturb.model.graph.freeze import freeze
from jaxperturb.ops.backend import is_gpu
from jaxperturb.runtime.devices import device_of
from jaxperturb.types import PyTree

# Fewer passes through a network than this are a quick look, which should not wait for the longer
# compilation of the fastest kernels.
LONG_JOB = 8
# A form can be several times the model's size, so only the latest few are kept.
_FORMS_KEPT = 3


class Workload(NamedTuple):
    """What a frozen form is tuned for. `Classifier.frozen` documents the fields."""

    long_job: bool
    single_image: bool
    bfloat16: bool


class _Form(NamedTuple):
    graph: Graph
    weights: PyTree
    source: list[object]
    device: jax.Device
    workload: Workload

    def serves(
        self, source: list[object], device: jax.Device, workload: Workload, layers: Sequence[str]
    ) -> bool:
        has_same_weights = list(map(id, self.source)) == list(map(id, source))
        has_layers = {layer.name for layer in self.graph.layers}.issuperset(layers)
        return (
            has_same_weights and has_layers and (self.device, self.workload) == (device, workload)
        )


class FrozenForms:
    """A small cache. A form is derived again if the model's weights have been replaced."""

    def __init__(self) -> None:
        self._forms: list[_Form] = []

    def of(
        self, graph: Graph, weights: PyTree, workload: Workload, layers: Sequence[str]
    ) -> tuple[Graph, PyTree]:
        """Return the frozen graph and its weights. The named `layers` remain in it."""
        source = jax.tree.leaves(weights)
        device = device_of(source)
        if is_gpu(device):  # a card has the same kernels for every job
            workload = workload._replace(long_job=True, single_image=False)
        for form in self._forms:
            if form.serves(source, device, workload, layers):
                return form.graph, form.weights
        with jax.ensure_compile_time_eval():
            frozen = freeze(graph, weights, device, layers=layers, **workload._asdict())
        self._forms = [*self._forms, _Form(*frozen, source, device, workload)][-_FORMS_KEPT:]
        return frozen
