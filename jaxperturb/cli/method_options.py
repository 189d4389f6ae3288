"""A command's options for its method's settings, derived from the method's declaration.

To run, the method is imported. To show --help without a method, the built-in methods' source files
are only parsed, since importing them would load JAX, which takes longer than all the rest.
"""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, NamedTuple

import typer
from typer.core import TyperCommand

from jaxperturb import registry
from jaxperturb.cli.options import METHOD_SETTINGS, with_parameters
from jaxperturb.cli.setting_values import option_name, parse_value, split_assignments
from jaxperturb.cli.terminal import errors_reported, options_of
from jaxperturb.docstrings import argument_help

if TYPE_CHECKING:
    from jaxperturb.engine.declaration import Declaration
    from jaxperturb.engine.settings import Setting

# Put before a setting's name, so that it cannot clash with a parameter of the command.
_PREFIX = "setting_"
_ASSIGNMENTS = "assignments"


class Described(NamedTuple):
    """What --help says of one setting. `default` is empty if the help says what None means."""

    help: str
    default: str
    is_flag: bool


def described_in_source(location: str) -> dict[str, Described]:
    """Describe the keywords of the function at "package.module:name", without importing it."""
    module, _, name = location.partition(":")
    spec = find_spec(module)
    assert spec and spec.origin
    tree = ast.parse(Path(spec.origin).read_bytes())
    function = next(n for n in tree.body if isinstance(n, ast.FunctionDef) and n.name == name)
    texts, described = argument_help(ast.get_docstring(function)), {}
    for keyword, node in zip(function.args.kwonlyargs, function.args.kw_defaults, strict=True):
        default = ast.unparse(node).replace(" ", "").strip("'()") if node else "None"
        is_flag = default in ("True", "False")
        shown = "" if default == "None" else default
        described[keyword.arg] = Described(texts.get(keyword.arg, ""), shown, is_flag)
    return described


def _described(setting: Setting) -> Described:
    from jaxperturb.viz.wording import as_typed

    has_default = setting.default is not None and not setting.is_required
    default = as_typed(setting.default) if has_default else ""
    return Described(setting.help, default, setting.types == (bool,))


def _by_method(values: Mapping[str, str], separator: str) -> str:
    """One value if all methods have the same, or else each with its methods' names."""
    methods = defaultdict(list)
    for method, value in values.items():
        methods[value].append(method)
    if len(methods) == 1:
        return next(iter(methods))
    return separator.join(f"{', '.join(names)}: {v}" for v, names in methods.items() if v)


def _parameter(name: str, by_method: Mapping[str, Described]) -> inspect.Parameter:
    """The parameter from which Typer makes the option for one setting."""
    from rich.markup import escape

    is_flag, option = next(iter(by_method.values())).is_flag, option_name(name)
    info = typer.Option(
        f"--{option}/--no-{option}" if is_flag else f"--{option}",
        help=escape(_by_method({method: d.help for method, d in by_method.items()}, " ")),
        show_default=_by_method({m: d.default for m, d in by_method.items()}, "; ") or False,
        metavar=None if is_flag else "VALUE",
        rich_help_panel=f"Settings of {', '.join(by_method)}",
    )
    annotation = Annotated[bool | None, info] if is_flag else Annotated[str | None, info]
    return inspect.Parameter(
        _PREFIX + name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _assignments_parameter() -> inspect.Parameter:
    text = "Any other setting of your own method, as NAME=VALUE. Repeat it."
    annotation = Annotated[list[str] | None, typer.Option("--set", help=text)]
    return inspect.Parameter(
        _ASSIGNMENTS, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def typed_value(args: Sequence[str], option: str) -> str | None:
    """The last value that was given to an option, read before the options are parsed."""
    value = None
    for place, argument in enumerate(args):
        name, equals, attached = argument.partition("=")
        if name == option and (equals or place + 1 < len(args)):
            value = attached if equals else args[place + 1]
    return value


def method_names(text: str) -> list[str]:
    """Split a value of --method at its commas. A single file's path may hold commas itself."""
    if Path(text.rpartition(":")[0]).is_file():
        return [text]
    return [name.strip() for name in text.split(",") if name.strip()] or [text]


def method_option(methods: Mapping[str, str], more: str = "") -> Any:
    """The --method option of a command that runs one of these methods, or a user's own."""
    names = ", ".join(methods)
    return typer.Option(help=f"{names}; or your own, as package.module:name or file.py:name.{more}")


class MethodCommand(TyperCommand):
    """A command that has an option for each setting of its method.

    Its function gets the settings that were given as its parameter `method_settings`.

    Attributes:
        methods: The built-in methods that it runs. The first is the default.
        set_by_command: Settings that the command decides itself, and that get no option.
        takes_several: Whether --method may be a list with commas.
    """

    methods: ClassVar[dict[str, str]]
    set_by_command: ClassVar[tuple[str, ...]] = ()
    takes_several: ClassVar[bool] = False

    def chosen_methods(self, args: Sequence[str]) -> list[Declaration]:
        """Import the methods whose settings this command line may give."""
        from jaxperturb.engine.declaration import declaration_of

        text = typed_value(args, "--method") or next(iter(self.methods))
        names = method_names(text) if self.takes_several else [text]
        return [declaration_of(registry.load_method(name, self.methods)) for name in names]

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        self.settings: dict[str, Setting] = {}
        with errors_reported():
            if "--help" in args and not typed_value(args, "--method"):
                described = {m: described_in_source(place) for m, place in self.methods.items()}
                self._add_options(ctx, described)
            else:
                chosen = self.chosen_methods(args)
                for method in reversed(chosen):
                    self.settings |= method.settings
                self._add_options(
                    ctx, {m.name: {n: _described(s) for n, s in m.settings.items()} for m in chosen}
                )
                self._refuse_foreign_settings(ctx, args, chosen[0].name)
        return super().parse_args(ctx, args)

    def _add_options(self, ctx: Any, described: Mapping[str, Mapping[str, Described]]) -> None:
        taken = {*options_of(ctx), "--help", "--set"}
        left_out = "key", "ids", "progress", *self.set_by_command
        by_setting: dict[str, dict[str, Described]] = defaultdict(dict)
        for method, settings in described.items():
            for name, description in settings.items():
                if name not in left_out and f"--{option_name(name)}" not in taken:
                    by_setting[name][method] = description
        parameters = [_parameter(name, by_method) for name, by_method in by_setting.items()]
        holder = typer.Typer(add_completion=False)
        holder.command()(with_parameters(lambda: None, [*parameters, _assignments_parameter()]))
        self.params = [*self.params, *typer.main.get_command(holder).params]

    def _refuse_foreign_settings(self, ctx: Any, args: Iterable[str], method: str) -> None:
        """Say that an option is another method's. Typer would only say that it is unknown."""
        options = {argument.partition("=")[0] for argument in args if argument.startswith("--")}
        unknown = options.difference(options_of(ctx), ["--help", "--"])
        if not unknown:
            return
        for location in self.methods.values():
            for name in described_in_source(location):
                option = option_name(name)
                if unknown & {f"--{option}", f"--no-{option}"}:
                    raise ValueError(f"--{option} is not a setting of --method {method}.")

    def invoke(self, ctx: Any) -> object:
        typed = {
            name.removeprefix(_PREFIX): ctx.params.pop(name)
            for name in list(ctx.params)
            if name.startswith(_PREFIX)
        }
        with errors_reported():
            typed |= split_assignments(ctx.params.pop(_ASSIGNMENTS) or ())
            ctx.params[METHOD_SETTINGS] = {
                name: parse_value(self.settings.get(name), text) if isinstance(text, str) else text
                for name, text in typed.items()
                if text is not None
            }
        return super().invoke(ctx)
