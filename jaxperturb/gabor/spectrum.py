"""The singular values of a model's convolutions (Sedghi, Gupta and Long, ICLR 2019)."""

from collections.abc import Sequence

import numpy as np

from jaxperturb.checks import check_count
from jaxperturb.model.classifier import Classifier
from jaxperturb.model.graph import Graph, Node
from jaxperturb.model.inputs import check_model
from jaxperturb.ops.gabor import gabor_filters
from jaxperturb.ops.windows import Window, ceil_div


def _phase_waves(window: Window, axis: int, length: int) -> np.ndarray:
    """Return the (frequencies, stride, taps) Fourier transform of the taps along one axis.

    A convolution with a stride is one without, on each phase of the input as a further channel.
    """
    stride = window.stride[axis]
    shifts, phases = np.divmod(np.arange(window.size[axis]) * window.dilation[axis], stride)
    frequencies = np.fft.fftfreq(ceil_div(length, stride))
    waves = np.exp(-2j * np.pi * frequencies[:, None, None] * shifts)
    return (waves * (np.arange(stride)[:, None] == phases)).astype(np.complex64)


def _spectrum(kernel: np.ndarray, window: Window, groups: int, size: Sequence[int]) -> np.ndarray:
    """Return all singular values for a (kh, kw, C / groups, K) kernel, the largest first."""
    rows, columns = (_phase_waves(window, axis, size[axis]) for axis in (0, 1))
    by_group = kernel.reshape(*kernel.shape[:3], groups, -1)
    # Windows that do not overlap, as in a patch embedding, have one matrix for all frequencies.
    repeats = 1
    if all(window.reach(axis) < window.stride[axis] for axis in (0, 1)):
        repeats = len(rows) * len(columns)
        rows, columns = rows[:1], columns[:1]
    values = []
    # Opposite frequencies have conjugate matrices, so half of the rows give all the values.
    for index, row in enumerate(rows[: len(rows) // 2 + 1]):
        matrices = np.einsum("pi,vqj,ijcgk->vgpqck", row, columns, by_group, optimize=True)
        matrices = matrices.reshape(len(columns), groups, -1, by_group.shape[-1])
        is_own_opposite = 2 * index % len(rows) == 0
        values += [np.linalg.svd(matrices, compute_uv=False).ravel()] * (
            1 if is_own_opposite else 2
        )
    return np.sort(np.concatenate(values))[::-1].repeat(repeats)


def _kernel(model: Classifier, node: Node, channels: int) -> tuple[np.ndarray, int]:
    """Return a node's kernel and its groups. A Gabor layer's is its bank, on each channel."""
    weights = [model.weights[name] for name in node.inputs[1:]]
    if node.op == "conv":
        return np.asarray(weights[0]), node.setting("groups")
    settings = dict(node.settings)
    size = settings.pop("window").size
    bank = np.asarray(gabor_filters(*weights[1:6], size=size, **settings))
    return np.tile(bank.transpose(1, 2, 0)[:, :, None], channels), channels


def singular_values(model: Classifier, layers: int = 3) -> dict[str, np.ndarray]:
    """Compute all singular values of a model's first convolutions, as linear maps of their inputs.

    The largest is the layer's L2 Lipschitz constant. The values are exact for circular padding, on
    an input whose sides are rounded up to a multiple of the stride. For a Gabor layer they are
    those of its filter bank, before the ReLU.

    Args:
        model: A converted or trained Classifier.
        layers: How many of the first convolutions to take. The default is 3.

    Returns:
        For each layer's name, its singular values in falling order.

    Example:
        >>> import jaxperturb as jp
        >>> model = jp.Training.start(jp.GaborNetwork("lenet", (28, 28, 1), 10, [2])).model
        >>> {name: values.shape for name, values in jp.singular_values(model).items()}
        {'conv1': (784,), 'conv2': (1014,)}
    """
    check_model(model)
    check_count("layers", layers, 1, 10**6)
    graph = model.function
    if not isinstance(graph, Graph):
        raise TypeError("Singular values need a converted model, whose convolutions are known.")
    # A module ends after its last child, so going backward leaves the innermost name.
    names = {layer.node: layer.name for layer in reversed(graph.layers)}
    spectra = {}
    for node in [node for node in graph.nodes if node.op in ("conv", "gabor")][:layers]:
        *size, channels = graph.shapes[str(node.inputs[0])]
        kernel, groups = _kernel(model, node, channels)
        name = names.get(node.name, node.name)
        spectra[name] = _spectrum(kernel, node.setting("window"), groups, size)
    return spectra
