"""Walking a traced program: constants are computed in PyTorch, and the rest is lowered."""

import operator
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from jaxperturb.model.entries import Entry
from jaxperturb.model.graph import Layer
from torch_bridge.conversion.lowering.builder import Builder, Complex, NotLowerable, Value
from torch_bridge.conversion.lowering.registry import COMPLEX_LOWERINGS, find_lowering
from torch_bridge.errors import UnsupportedOperatorError

# By each path of a tensor in the module: its name among the weights, and its entry.
Variables = Mapping[str, tuple[str, Entry]]
# These operators use the argument at this position only as a template, for its shape and type.
_TEMPLATE_ARGUMENT = {
    **dict.fromkeys(["new_zeros", "new_ones", "new_full", "new_empty"], 0),
    **dict.fromkeys(["zeros_like", "ones_like", "full_like", "empty_like", "fill"], 0),
    **dict.fromkeys(["type_as", "expand_as", "view_as", "reshape_as"], 1),
}
# These wrap a subgraph that runs under `no_grad` or `autocast`. Both can be ignored, since the
# trace has a `detach` wherever `no_grad` matters.
_REGIONS = ("wrap_with_set_grad_enabled", "wrap_with_autocast")


def _operator_name(node: fx.Node) -> str:
    """The node's operator without its namespace and overload, such as "add"."""
    return getattr(node.target, "__name__", "").partition(".")[0]


def unwrapped_name(path: str) -> str:
    """Strip the "module." that the tracing wrapper puts before each weight's and module's name."""
    return path.partition(".")[2]


def data_inputs(node: fx.Node) -> list[fx.Node]:
    """The inputs whose values the node reads, which leaves out a template."""
    template_index = _TEMPLATE_ARGUMENT.get(_operator_name(node))
    args = [arg for index, arg in enumerate(node.args) if index != template_index]
    inputs: list[fx.Node] = []
    fx.map_arg([args, node.kwargs], inputs.append)
    return inputs


def is_structural(node: fx.Node) -> bool:
    """Whether the node only picks from a tuple or wraps a subgraph, and so needs no lowering."""
    return node.target is operator.getitem or _operator_name(node) in _REGIONS


def is_random(node: fx.Node) -> bool:
    """Whether the node's operator may draw from PyTorch's generator."""
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_complex(x: object) -> bool:
    return isinstance(x, Complex) or (isinstance(x, torch.Tensor) and x.is_complex())


class ModuleCall(NamedTuple):
    """One call of a submodule in a trace.

    Attributes:
        key: Tells the calls of one submodule apart.
        name: As in `named_modules`. The model itself has "".
        class_name: Such as "Conv2d".
    """

    key: str
    name: str
    class_name: str


def module_calls(node: fx.Node) -> list[ModuleCall]:
    """The calls of the user's modules that the node is part of, from the outermost in."""
    return [
        ModuleCall(key, unwrapped_name(path), str(module_class).rpartition(".")[2])
        for key, (path, module_class) in node.meta.get("nn_module_stack", {}).items()
    ]


def describe_module(name: str, class_name: str) -> str:
    """How an error message refers to a submodule."""
    if name:
        return f"module {name!r} ({class_name})"
    return f"the model's own forward ({class_name})"


def _unsupported(node: fx.Node, reason: str) -> UnsupportedOperatorError:
    calls = module_calls(node)
    innermost = calls[-1] if calls else ModuleCall("", "", "")
    place = describe_module(innermost.name, innermost.class_name)
    before_decomposing = str(node.meta.get("original_aten", node.target))
    origin = "" if before_decomposing == str(node.target) else f" (part of {before_decomposing})"
    return UnsupportedOperatorError(f"The operator {node.target}{origin} in {place} {reason}.")


def _with_template(node: fx.Node, args: tuple) -> tuple:
    """Replace the node's template argument, if it has one, by an empty tensor of the same kind."""
    index = _TEMPLATE_ARGUMENT.get(_operator_name(node))
    if index is None:
        return args
    argument = node.args[index]
    assert isinstance(argument, fx.Node)
    traced = argument.meta["val"]
    template = torch.empty(traced.shape, dtype=traced.dtype, device=traced.device)
    return (*args[:index], template, *args[index + 1 :])


class Lowerer:
    """Lowers one traced program, as soon as it is constructed.

    Args:
        program: The trace.
        input_shape: The (H, W, C) of an image.
        variables: For a graph to train: each tensor that may change, with its name and its entry.
            The graph reads them, and they are not among the builder's weights.
        prefix: As in `Builder`.

    Attributes:
        builder: Holds the graph's nodes and weights.
        output: The program's result, which is a `Value` if it depends on the image.
    """

    def __init__(
        self,
        program: ExportedProgram,
        input_shape: tuple[int, ...],
        variables: Variables | None = None,
        prefix: str = "",
    ) -> None:
        signature = program.graph_signature
        self.builder = Builder(input_shape, prefix)
        self._variables = variables or {}
        self.builder.parameter_names = set(map(unwrapped_name, signature.parameters))
        # Each node's `Value`, or its tensor if it is constant, in running order.
        self._results: dict[fx.Node, Any] = {}
        # The constants that derive from parameters. All other constants get no gradient.
        self._from_parameters = {
            node for node in program.graph.nodes if node.name in signature.inputs_to_parameters
        }
        outputs = self._run(program.graph_module, self._program_inputs(program))
        output_kinds = [spec.kind for spec in signature.output_specs]
        self.output = outputs[output_kinds.index(OutputKind.USER_OUTPUT)]

    def layers(self, root: nn.Module) -> list[Layer]:
        """A layer for each submodule call with one result that depends on the image.

        They are in the order in which the calls end, so a module follows its last child.
        """
        nodes_by_call: dict[ModuleCall, list[fx.Node]] = defaultdict(list)
        for node in self._results:
            if node.op == "call_function":
                for call in module_calls(node):
                    nodes_by_call[call].append(node)
        position = {node: index for index, node in enumerate(self._results)}
        # Of two calls that end at the same node, the one that began later is the inner one.
        latest_first = list(nodes_by_call)[::-1]
        calls = sorted(latest_first, key=lambda call: position[nodes_by_call[call][-1]])

        # A module that is reachable under several names goes by its first.
        first_names = {module: name for name, module in root.named_modules()}
        names = {name: first_names[m] for name, m in root.named_modules(remove_duplicate=False)}
        call_counts = Counter[str]()
        layers = []
        for call in calls:
            name = names.get(call.name, call.name)
            layer_name = f"{name}@{call_counts[name]}" if call_counts[name] else name
            call_counts[name] += 1
            outputs = self._values_used_outside(set(nodes_by_call[call]))
            if name and len(outputs) == 1:
                (y,) = outputs
                layers.append(Layer(layer_name, call.class_name, y.node, y.shape, y.order))
        return layers

    def _values_used_outside(self, nodes: set[fx.Node]) -> list[Value]:
        results = [self._results[node] for node in nodes if not nodes.issuperset(node.users)]
        return [result for result in results if isinstance(result, Value)]

    def _program_inputs(self, program: ExportedProgram) -> list[object]:
        """The image and the weights, in the order in which the program takes them."""
        tensors = {**program.state_dict, **program.constants}
        inputs: list[object] = []
        for spec in program.graph_signature.input_specs:
            if spec.kind == InputKind.USER_INPUT:
                inputs.append(self.builder.input)
                continue
            constant = tensors[str(spec.target)]
            key = unwrapped_name(str(spec.target))
            if key in self._variables:
                constant = self.builder.variable(*self._variables[key])
            elif isinstance(constant, torch.Tensor):
                constant = constant.detach()
                self.builder.name_tensor(constant, key)
            inputs.append(constant)
        return inputs

    def _run(self, module: fx.GraphModule, inputs: Sequence[object]) -> Any:
        """Lower every node of the program, or of a subgraph, and return its outputs."""
        remaining_inputs = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                self._results[node] = next(remaining_inputs)
            elif node.op == "get_attr":
                self._results[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                try:
                    self._results[node] = self._call(node)
                except NotLowerable as refusal:
                    raise _unsupported(node, str(refusal)) from None
        return fx.map_arg(module.graph.output_node().args[0], self._results.__getitem__)

    def _run_region(self, node: fx.Node, args: tuple) -> object:
        """Lower a region, whose arguments are settings, a subgraph and the subgraph's inputs."""
        index = next(i for i, arg in enumerate(args) if isinstance(arg, fx.GraphModule))
        subgraph = args[index]
        for placeholder, argument in zip(
            subgraph.graph.nodes, node.args[index + 1 :], strict=False
        ):
            if argument in self._from_parameters:
                self._from_parameters.add(placeholder)
        return self._run(subgraph, args[index + 1 :])

    def _call(self, node: fx.Node) -> object:
        """Compute one node's result if it is constant, and otherwise lower the node."""
        function = node.target
        assert callable(function)
        args: tuple = fx.map_arg(node.args, self._results.__getitem__)
        kwargs: dict = fx.map_arg(node.kwargs, self._results.__getitem__)
        inputs = [self._results[source] for source in data_inputs(node)]
        depends_on_image = any(isinstance(x, Value | Complex) for x in inputs)
        reads_parameters = not self._from_parameters.isdisjoint(node.all_input_nodes)
        if reads_parameters and not depends_on_image:
            self._from_parameters.add(node)

        if function is operator.getitem:
            results, index = args
            # A lowering returns None for a result that it does not compute.
            if results[index] is None and node.users:
                raise _unsupported(node.all_input_nodes[0], "has a second result that is used")
            return results[index]
        if _operator_name(node) in _REGIONS:
            return self._run_region(node, args)

        args = _with_template(node, args)
        if not is_random(node) and not depends_on_image:
            return function(*args, **kwargs)
        lowering = find_lowering(function)
        if lowering is None:
            if is_random(node):
                raise NotLowerable("is random, in a way that has no lowering")
            raise NotLowerable("has no lowering to JAX; `torch_bridge.register_lowering` adds one")
        if lowering not in COMPLEX_LOWERINGS and any(map(_is_complex, inputs)):
            raise NotLowerable("takes complex numbers; work on `view_as_real` of them")
        self.builder.traced_result = node.meta.get("val")
        self.builder.reads_parameters = reads_parameters
        return lowering(self.builder, *args, **kwargs)
