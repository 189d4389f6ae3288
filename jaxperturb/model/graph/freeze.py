"""Derive the fast forms of a graph: the same logits and gradients, sooner."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxperturb.model.graph.operators import OPERATORS, PRODUCTS
from jaxperturb.model.graph.planar import use_planar_kernels
from jaxperturb.model.graph.rewrite import Rewrite
from jaxperturb.model.graph.structure import INPUT, Graph, Node
from jaxperturb.ops.cpu.frozen_conv import plan_conv
from jaxperturb.ops.pool import MAX_UNROLLED_TAPS
from jaxperturb.ops.windows import Window


def _fold_batch_norms(rewrite: Rewrite) -> None:
    for node, source in rewrite.with_private_source("batch_norm"):
        mean, variance, gain, offset = rewrite.read(node.inputs[1:])
        scale = gain / np.sqrt(variance + dict(node.settings)["eps"])
        if source and source.op in ("conv", "linear"):
            weight, *bias = rewrite.read(source.inputs[1:])
            shift = offset + (sum(bias) - mean) * scale
            stored = rewrite.store(node, weight=weight * scale, bias=shift)
            folded = source._replace(name=node.name, inputs=(source.inputs[0], *stored))
        else:
            stored = rewrite.store(node, scale=scale, shift=offset - mean * scale)
            folded = Node(node.name, "scale_shift", (node.inputs[0], *stored), node.shape)
        rewrite.nodes[node.name] = folded


def _pool_before_relu(rewrite: Rewrite) -> None:
    """The two commute, and the pool leaves the ReLU fewer values."""
    for pool, relu in rewrite.with_private_source("max_pool"):
        if relu and relu.op == "relu":
            early = pool._replace(name=f"{pool.name}:before relu", inputs=relu.inputs)
            rewrite.nodes[relu.name] = early
            rewrite.nodes[pool.name] = Node(pool.name, "relu", (early.name,), pool.shape)


def _freeze_products(rewrite: Rewrite, **job: Any) -> None:
    for node in rewrite.matching("conv", "conv_transpose", "linear"):
        x, weight_name, *bias = node.inputs
        is_transpose, op = node.op == "conv_transpose", node.op.removesuffix("_transpose")
        (weight,), shape = (
            rewrite.read([weight_name]),
            node.shape if is_transpose else rewrite.shapes[x],
        )
        if op == "conv":
            settings = dict(node.settings)
            geometry = settings["window"], settings["groups"], (shape[0], shape[1])
        else:
            weight, geometry = weight[None, None], (Window((1, 1)), 1, (1, prod(shape[:-1])))
        plan, forward, backward = plan_conv(weight, *geometry, **job)
        if is_transpose:
            plan, forward, backward = plan.transposed(), backward, forward
        inputs = (x, *rewrite.store(node, forward=forward, backward=backward), *bias)
        rewrite.nodes[node.name] = node._replace(
            op=f"frozen_{op}", inputs=inputs, settings=(("plan", plan),)
        )


def _use_lean_forms(rewrite: Rewrite) -> None:
    for node in list(rewrite.nodes.values()):
        if f"lean_{node.op}" in OPERATORS:
            rewrite.nodes[node.name] = node._replace(op=f"lean_{node.op}")
    for node in rewrite.matching("max_pool", "sum_pool"):
        if prod(dict(node.settings)["window"].size) <= MAX_UNROLLED_TAPS:
            rewrite.nodes[node.name] = node._replace(op=f"unrolled_{node.op}")


def _use_bfloat16(rewrite: Rewrite) -> None:
    for node in rewrite.matching(*PRODUCTS):
        weights = [name for name in node.inputs if name in rewrite.weights]
        halves = {
            str(n): w.astype(jnp.bfloat16)
            for n, w in zip(weights, rewrite.read(weights), strict=True)
        }
        renamed: dict[Any, str] = dict(zip(weights, rewrite.store(node, **halves), strict=True))
        inputs = tuple(renamed.get(name, name) for name in node.inputs)
        rewrite.nodes[node.name] = node._replace(op=f"bfloat16_{node.op}", inputs=inputs)


def freeze(
    graph: Graph,
    weights: Mapping[str, Array],
    device: jax.Device,
    *,
    long_job: bool,
    alone: bool = False,
    bfloat16: bool = False,
    layers: Collection[str] = (),
) -> tuple[Graph, dict[str, Array]]:
    """Fold BatchNorm and, on a CPU, choose tuned kernels. No layer in `layers` is lost."""
    wanted = [layer.node for layer in graph.layers if layer.name in layers]
    rewrite = Rewrite(graph, weights, [graph.output, *wanted])
    _fold_batch_norms(rewrite)
    rewrite.prune()
    _pool_before_relu(rewrite)
    rewrite.prune()
    if bfloat16:
        _use_bfloat16(rewrite)
    elif device.platform == "cpu":
        use_planar_kernels(rewrite)
        _freeze_products(rewrite, long_job=long_job, images=1 if alone else 4)
        _use_lean_forms(rewrite)
    rewrite.prune()
    kept = tuple(
        layer for layer in graph.layers if layer.node in rewrite.nodes or layer.node == INPUT
    )
    frozen = replace(graph, nodes=tuple(rewrite.nodes.values()), layers=kept)
    return frozen, jax.device_put(rewrite.weights, device)


def for_training(graph: Graph, device: jax.Device, keep: Collection[str]) -> Graph:
    """The form that reads the same weights and has their gradients. Nodes in `keep` remain."""
    rewrite = Rewrite(graph, {}, [graph.output, *keep])
    _pool_before_relu(rewrite)
    rewrite.prune()
    if device.platform == "cpu":
        use_planar_kernels(rewrite)
        _use_lean_forms(rewrite)
    rewrite.prune()
    return replace(graph, nodes=tuple(rewrite.nodes.values()), layers=())
