"""Copies of the loop with edits."""

import re
import runpy
import textwrap

from launching import FIXTURES, ROOT

SOURCE = (ROOT / "accel_train" / "loop.py").read_text()
RELEASED_SOURCE = (FIXTURES / "released" / "loop.py").read_text()


def edits_on(page):
    """The diffs of a page, by their titles."""
    return dict(re.findall(r"### ([^\n]*)\n(?:(?!###).)*?```diff\n(.*?)```", page.read_text(), re.S))


EDITS = edits_on(ROOT / "docs" / "loop.md")
RELEASED_EDITS = edits_on(FIXTURES / "released" / "edits.md")


def patched(source, diff):
    """Apply a diff of the docs, whose places are known by their text alone."""
    for hunk in diff.split("@@\n"):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] in kept) for kept in (" -", " +"))
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    return source


def edited(folder, *edits, **names):
    """`train` with, for each (start of a line, code), the code in place of that line; `...` stands for the line."""
    source = SOURCE
    for start, code in edits:
        [line] = [line for line in source.splitlines() if line.strip().startswith(start)][:1]
        indent = line[: len(line) - len(line.lstrip())]
        source = source.replace(line, textwrap.indent(code.replace("...", line.strip()), indent), 1)
    path = folder / f"loop_{len(list(folder.glob('loop_*')))}.py"
    path.write_text(f"{source}\n\nimport torch\n")
    return runpy.run_path(path, names)["train"]
