"""The Markdown pages of the documentation, and the code in them."""

import re
from pathlib import Path
from textwrap import dedent
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_FENCED = re.compile(
    r"^ *(?P<fence>```+|~~~+)(?P<language>.*)\n(?P<code>(?:.*\n)*?) *(?P=fence) *$", re.MULTILINE
)


class Block(NamedTuple):
    """A fenced block. `language` is all that follows the fence, and `line` is the fence's line."""

    language: str
    code: str
    line: int


def blocks(page: Path) -> list[Block]:
    """Return the page's fenced blocks, in order."""
    text = page.read_text("utf-8")
    return [
        Block(match["language"], dedent(match["code"]), text.count("\n", 0, match.start()) + 1)
        for match in _FENCED.finditer(text)
    ]


def prose(page: Path) -> str:
    """Return the page's text without its fenced blocks."""
    return _FENCED.sub("", page.read_text("utf-8"))
