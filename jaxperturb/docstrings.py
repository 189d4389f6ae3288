"""Reading the help of a function's arguments from its docstring. This needs no JAX."""

import inspect
import re

_SECTION = re.compile(r"^(?:Args|Attributes):\n((?:\n*    .*)+)", re.MULTILINE)
# "name: text" or "name, other: text", and the lines that are indented below it.
_ENTRY = re.compile(r"^    (\*{0,2}\w+(?:, \w+)*): (.*(?:\n {8}.*)*)", re.MULTILINE)


def argument_help(docstring: str | None) -> dict[str, str]:
    """Return each argument's text from a Google-style "Args:" or "Attributes:" section."""
    return {
        name.lstrip("*"): " ".join(text.split())
        for section in _SECTION.findall(inspect.cleandoc(docstring or ""))
        for names, text in _ENTRY.findall(section)
        for name in names.split(", ")
    }
