"""Walks an exported program, folding constants in PyTorch and lowering the rest."""

import operator
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from jaxperturb.model.graph import Layer
from torch_bridge.conversion.lowering.builder import Builder, Complex, NotLowerable, Value
from torch_bridge.conversion.lowering.registry import COMPLEX, find_lowering
from torch_bridge.errors import UnsupportedOperatorError

# These read nothing but the shape and type of the argument at this position.
_TEMPLATE_ARGUMENT = {
    **dict.fromkeys(["new_zeros", "new_ones", "new_full", "new_empty"], 0),
    **dict.fromkeys(["zeros_like", "ones_like", "full_like", "empty_like", "fill"], 0),
    **dict.fromkeys(["type_as", "expand_as", "view_as", "reshape_as"], 1),
}
# Regions under `no_grad` or `autocast`. Where `no_grad` matters, the trace has a `detach` for it.
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def _short_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def data_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs whose contents the node reads."""
    template = _TEMPLATE_ARGUMENT.get(_short_name(node))
    inputs: list[fx.Node] = []
    fx.map_arg([[a for i, a in enumerate(node.args) if i != template], node.kwargs], inputs.append)
    return inputs


def is_structural(node: fx.Node) -> bool:
    return node.target is operator.getitem or _short_name(node) in _REGIONS


def _is_complex(x: Any) -> bool:
    return isinstance(x, Complex) or (isinstance(x, torch.Tensor) and x.is_complex())


class ModuleCall(NamedTuple):
    key: str
    name: str
    kind: str


def module_calls(node: fx.Node) -> list[ModuleCall]:
    """The calls of the user's modules that the node is part of, from the outermost in."""
    return [
        ModuleCall(key, path.partition(".")[2], str(kind).rpartition(".")[2])
        for key, (path, kind) in node.meta.get("nn_module_stack", {}).items()
    ]


def _unsupported(node: fx.Node, reason: str) -> UnsupportedOperatorError:
    _, name, kind = (module_calls(node) or [ModuleCall("", "", "")])[-1]
    place = f"module {name!r} ({kind})" if name else f"the model's own forward ({kind})"
    source = node.meta.get("original_aten", node.target)
    origin = "" if source == node.target else f" (part of {source})"
    return UnsupportedOperatorError(f"The operator {node.target}{origin} in {place} {reason}.")


class Lowerer:
    """Lowers one program. `results` holds each node's `Value`, or its tensor if it is constant."""

    def __init__(self, program: ExportedProgram, input_shape: tuple[int, ...]) -> None:
        self.builder = Builder(input_shape)
        self.results: dict[fx.Node, Any] = {}
        # The constants that follow from parameters. All others get no gradient.
        self._trained = {
            node
            for node in program.graph.nodes
            if node.name in program.graph_signature.inputs_to_parameters
        }
        self.builder.parameters = {
            name.partition(".")[2] for name in program.graph_signature.parameters
        }
        tensors = {**program.state_dict, **program.constants}
        inputs: list[Any] = []
        for spec in program.graph_signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                inputs.append(self.builder.input)
            else:
                constant = tensors[str(spec.target)]
                inputs.append(constant.detach() if torch.is_tensor(constant) else constant)
                self.builder.name_tensor(inputs[-1], str(spec.target).partition(".")[2])
        outputs = self._run(program.graph_module, inputs)
        kinds = [spec.kind for spec in program.graph_signature.output_specs]
        self.output = outputs[kinds.index(OutputKind.USER_OUTPUT)]

    def layers(self, root: nn.Module) -> list[Layer]:
        """Each module call whose one result depends on the image, in the order that they end."""
        inside: dict[ModuleCall, list[fx.Node]] = defaultdict(list)
        for node in self.results:
            for call in module_calls(node) if node.op == "call_function" else ():
                inside[call].append(node)
        # A module that is reachable under several names goes by its first.
        first_names = {module: name for name, module in root.named_modules()}
        names = {name: first_names[m] for name, m in root.named_modules(remove_duplicate=False)}
        position = {node: index for index, node in enumerate(self.results)}
        depth = {call: -index for index, call in enumerate(inside)}
        layers, calls = [], Counter[str]()
        for call in sorted(inside, key=lambda call: (position[inside[call][-1]], depth[call])):
            name, own = names.get(call.name, call.name), set(inside[call])
            label = f"{name}@{calls[name]}" if calls[name] else name
            calls[name] += 1
            results = [self.results[node] for node in own if not own.issuperset(node.users)]
            values = [result for result in results if isinstance(result, Value)]
            if name and len(values) == 1:
                value = values[0]
                layers.append(Layer(label, call.kind, value.node, value.shape, value.order))
        return layers

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        remaining = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self.results[node] = next(remaining)
            elif node.op == "get_attr":
                self.results[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                try:
                    self.results[node] = self._call(node)
                except NotLowerable as refusal:
                    raise _unsupported(node, str(refusal)) from None
        return fx.map_arg(module.graph.output_node().args[0], self.results.__getitem__)

    def _depends_on_image(self, node: fx.Node) -> bool:
        return isinstance(self.results[node], Value | Complex)

    def _call(self, node: fx.Node) -> Any:
        args: Any
        kwargs: Any
        args, kwargs = fx.map_arg((node.args, node.kwargs), self.results.__getitem__)
        name, function = _short_name(node), node.target
        assert callable(function)
        reads_parameters = not self._trained.isdisjoint(node.all_input_nodes)
        if reads_parameters and not any(map(self._depends_on_image, data_inputs(node))):
            self._trained.add(node)
        if function is operator.getitem:
            if args[0][args[1]] is None and node.users:
                raise _unsupported(node.all_input_nodes[0], "has a second result that is used")
            return function(*args)
        if name in _REGIONS:
            at = next(i for i, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
            for inner, outer in zip(args[at].graph.nodes, node.args[at + 1 :], strict=False):
                if outer in self._trained:
                    self._trained.add(inner)
            return self._run(args[at], args[at + 1 :])
        if name in _TEMPLATE_ARGUMENT:
            at = _TEMPLATE_ARGUMENT[name]
            like = node.args[at].meta["val"]  # type: ignore[union-attr]
            template = torch.empty(like.shape, dtype=like.dtype, device=like.device)
            args = (*args[:at], template, *args[at + 1 :])

        random = torch.Tag.nondeterministic_seeded in getattr(function, "tags", ())
        inputs = [self.results[i] for i in data_inputs(node)]
        if not random and not any(map(self._depends_on_image, data_inputs(node))):
            return function(*args, **kwargs)
        if lowering := find_lowering(function):
            if lowering not in COMPLEX and any(map(_is_complex, inputs)):
                raise NotLowerable("takes complex numbers; work on `view_as_real` of them")
            self.builder.expected = node.meta.get("val")
            self.builder.reads_parameters = reads_parameters
            return lowering(self.builder, *args, **kwargs)
        if random:
            raise NotLowerable("is random even in eval mode")
        raise NotLowerable("has no lowering to JAX; `torch_bridge.register_lowering` adds one")
