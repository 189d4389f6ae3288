"""The passes that derive a graph's fast forms, which have the same logits and gradients."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod

import jax
import jax.numpy as jnp
from jax import Array

from jaxperturb.checks import is_traced
from jaxperturb.model.graph.bfloat16 import BFLOAT16, PRODUCTS
from jaxperturb.model.graph.node import INPUT, Node
from jaxperturb.model.graph.operators import OPERATORS
from jaxperturb.model.graph.planar import use_planar_kernels
from jaxperturb.model.graph.rewrite import Rewrite
from jaxperturb.model.graph.stages import plan_stages
from jaxperturb.model.graph.structure import Graph
from jaxperturb.ops.backend import is_gpu
from jaxperturb.ops.blocked_conv import MAX_CHANNELS
from jaxperturb.ops.cpu.frozen_conv import plan_conv
from jaxperturb.ops.cpu.fusion import materialize
from jaxperturb.ops.cpu.kernel_choice import Workload
from jaxperturb.ops.unrolled_pool import MAX_UNROLLED_TAPS
from jaxperturb.ops.windows import Window


def freeze(
    graph: Graph,
    weights: Mapping[str, Array],
    device: jax.Device,
    *,
    long_job: bool,
    single_image: bool = False,
    bfloat16: bool = False,
    layers: Collection[str] = (),
    images: int = Workload._field_defaults["images"],
) -> tuple[Graph, dict[str, Array]]:
    """Derive the frozen form, which has the same logits and input gradients but fixed weights.

    It folds BatchNorm, moves ReLU behind max-pooling, and chooses kernels for the device.

    Args:
        graph: A graph of plain operators.
        weights: Its weights. If they are traced, the new ones are computed in that trace.
        device: The device that the form will run on.
        long_job: Whether to use kernels that run faster but compile more slowly.
        single_image: Whether to choose the kernels for one image at a time.
        bfloat16: Whether activations are kept in bfloat16. That is on XLA's own convolutions.
        layers: The names of layers that must remain, even if that prevents an optimisation.
        images: About how many images the form gets at a time, unless that is a `single_image`.

    Returns:
        The new graph, and its weights on `device`.
    """
    layer_nodes = [layer.node for layer in graph.layers if layer.name in layers]
    rewrite = Rewrite(graph, weights, [graph.output, *layer_nodes])
    _fold_batch_norms(rewrite)
    _pool_before_relu(rewrite)
    if is_gpu(device):
        _use_blocks(rewrite)
        _use_custom_vjps(rewrite, "gpu", "max_pool")
    elif not bfloat16:
        use_planar_kernels(rewrite)
        workload = Workload(long_job, 1 if single_image else images)
        _use_frozen_kernels(rewrite, workload)
        _use_custom_vjps(rewrite, "lean", "max_pool", "sum_pool")
    if bfloat16:
        _use_bfloat16(rewrite)
    rewrite.prune()
    remaining_layers = tuple(
        layer for layer in graph.layers if layer.node in rewrite.nodes or layer.node == INPUT
    )
    frozen = replace(graph, nodes=tuple(rewrite.nodes.values()), layers=remaining_layers)
    if long_job and not (is_gpu(device) or bfloat16):
        frozen = replace(frozen, stages=plan_stages(frozen.nodes, rewrite.weights))
    if is_traced(weights):
        return frozen, materialize(jax.tree.map(jnp.asarray, rewrite.weights))
    return frozen, jax.device_put(rewrite.weights, device)


def for_training(graph: Graph, device: jax.Device, keep: Collection[str]) -> Graph:
    """Derive a fast form that reads the graph's own weights, and has their gradients too.

    The nodes that `keep` names remain, but the form has no named layers.
    """
    rewrite = Rewrite(graph, {}, [graph.output, *keep])
    _pool_before_relu(rewrite)
    if is_gpu(device):
        _use_custom_vjps(rewrite, "gpu", "max_pool")
    else:
        use_planar_kernels(rewrite)
        _use_custom_vjps(rewrite, "lean", "max_pool", "sum_pool")
    rewrite.prune()
    return replace(graph, nodes=tuple(rewrite.nodes.values()), layers=())


def _fold_batch_norms(rewrite: Rewrite) -> None:
    """Fold each BatchNorm into the layer before it, or else reduce it to a scale and a shift."""
    for norm, source in rewrite.with_private_source("batch_norm"):
        mean, variance, gain, offset = map(rewrite.read, norm.inputs[1:])
        scale = gain / (variance + norm.setting("eps")) ** 0.5
        if source is not None and source.op in ("conv", "linear"):
            x, weight_name, *bias_names = source.inputs
            bias = rewrite.read(bias_names[0]) if bias_names else 0
            new_weight = rewrite.store(norm, "weight", rewrite.read(weight_name) * scale)
            new_bias = rewrite.store(norm, "bias", offset + (bias - mean) * scale)
            folded = source._replace(name=norm.name, inputs=(x, new_weight, new_bias))
        else:
            inputs = (
                norm.inputs[0],
                rewrite.store(norm, "scale", scale),
                rewrite.store(norm, "shift", offset - mean * scale),
            )
            folded = Node(norm.name, "scale_shift", inputs, norm.shape)
        rewrite.nodes[norm.name] = folded
    rewrite.prune()


def _pool_before_relu(rewrite: Rewrite) -> None:
    """Swap ReLU with a max-pool after it. The result is the same, and ReLU gets fewer values."""
    for pool, relu in rewrite.with_private_source("max_pool"):
        if relu is not None and relu.op == "relu":
            early_pool = pool._replace(name=f"{pool.name}:before relu", inputs=relu.inputs)
            # This takes the ReLU's place in the running order. `prune` then files it by its name.
            rewrite.nodes[relu.name] = early_pool
            rewrite.nodes[pool.name] = Node(pool.name, "relu", (early_pool.name,), pool.shape)
    rewrite.prune()


def _use_frozen_kernels(rewrite: Rewrite, workload: Workload) -> None:
    """Choose CPU kernels for the convolutions and linear layers, and prepare their weights."""
    for node in rewrite.matching("conv", "conv_transpose", "linear"):
        x, weight_name, *bias_names = node.inputs
        weight = rewrite.read(weight_name)
        input_shape = rewrite.shapes[str(x)]
        if node.op == "linear":
            # A linear layer is a 1×1 convolution over one row of positions.
            op = "frozen_linear"
            size = 1, prod(input_shape[:-1])
            plan, forward, backward = plan_conv(
                weight[None, None], Window((1, 1)), 1, size, workload
            )
        else:
            op = "frozen_conv"
            # A transposed convolution is the backward pass of one that runs the other way.
            rows, columns, _ = node.shape if node.op == "conv_transpose" else input_shape
            plan, forward, backward = plan_conv(
                weight, node.setting("window"), node.setting("groups"), (rows, columns), workload
            )
        if node.op == "conv_transpose":
            plan = plan.transposed()
            forward, backward = backward, forward

        forward_name = rewrite.store(node, "forward", forward)
        backward_name = rewrite.store(node, "backward", backward)
        inputs = (x, forward_name, backward_name, *bias_names)
        rewrite.nodes[node.name] = node._replace(op=op, inputs=inputs, settings=(("plan", plan),))


def _use_blocks(rewrite: Rewrite) -> None:
    """Run strided convolutions of an image's few channels on blocks of pixels."""
    for node in rewrite.matching("conv"):
        window = node.setting("window")
        has_few_channels = rewrite.shapes[str(node.inputs[0])][2] <= MAX_CHANNELS
        is_ordinary = node.setting("groups") == 1 and window.dilation == (1, 1)
        if has_few_channels and is_ordinary and window.stride != (1, 1):
            rewrite.nodes[node.name] = node._replace(op="blocked_conv")


def _use_custom_vjps(rewrite: Rewrite, prefix: str, *pools: str) -> None:
    """Replace each operator by its form with this prefix, if it has one, and unroll these pools."""
    for node in list(rewrite.nodes.values()):
        if f"{prefix}_{node.op}" in OPERATORS:
            rewrite.nodes[node.name] = node._replace(op=f"{prefix}_{node.op}")
    for node in rewrite.matching(*pools):
        if node.setting("window").tap_count <= MAX_UNROLLED_TAPS:
            rewrite.nodes[node.name] = node._replace(op=f"unrolled_{node.op}")


def _use_bfloat16(rewrite: Rewrite) -> None:
    """Keep all activations but the outputs in bfloat16, and round the products' weights now."""
    for node in list(rewrite.nodes.values()):
        inputs: list[str | float] = []
        for name in node.inputs:
            if node.op in PRODUCTS and name in rewrite.weights:
                rounded = rewrite.read(name).astype(jnp.bfloat16)
                inputs.append(rewrite.store(node, str(name), rounded))
            else:
                inputs.append(name)
        settings = (*node.settings, ("is_output", node.name in rewrite.outputs))
        rewrite.nodes[node.name] = Node(
            node.name, BFLOAT16 + node.op, tuple(inputs), node.shape, settings
        )
