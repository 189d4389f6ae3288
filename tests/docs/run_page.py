"""Run a page's code in the current folder: `python -m tests.docs.run_page PAGE`.

The `python` and `sh` blocks run in order and unchanged. The Python blocks share one namespace, and
each shell block has a shell of its own. The first error ends the process with a nonzero status.
"""

import subprocess
import sys
from pathlib import Path
from types import ModuleType

from tests.docs.pages import blocks


def run_page(page: Path) -> None:
    # As at Python's prompt, what the page defines belongs to `__main__`.
    session = sys.modules["__main__"] = ModuleType("__main__")
    for block in blocks(page):
        sys.stderr.write(f"--- {page.name}, line {block.line}: {block.language}\n")
        if block.language == "python":
            # The blank lines make a traceback give the page's own line numbers.
            exec(compile("\n" * block.line + block.code, page, "exec"), vars(session))
        elif block.language == "sh":
            subprocess.run(["bash", "-euxo", "pipefail", "-c", block.code], check=True)


if __name__ == "__main__":
    run_page(Path(sys.argv[1]))
