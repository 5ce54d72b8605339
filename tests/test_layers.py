"""Imports point down the layers of docs/architecture.md, and never from leftmod to funit."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = re.findall(r"^\| (\d+) \|.*\| (.*) \|$", (ROOT / "docs/architecture.md").read_text(), re.M)
DEPTH = {name: int(depth) for depth, names in LAYERS for name in re.findall(r"`(\w+)", names)}
MODULES = [
    p
    for p in sorted(ROOT.glob("leftmod/**/*.py"))
    if p.parent != ROOT / "leftmod" or p.stem[0] != "_"
]


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    upward = []
    for path in MODULES:
        own = DEPTH[path.relative_to(ROOT / "leftmod").parts[0].removesuffix(".py")]
        for name in imported(path):
            package, _, rest = name.partition(".")
            inside = package == "leftmod" and rest
            if package == "funit" or (inside and DEPTH[rest.partition(".")[0]] < own):
                upward.append(f"{path.relative_to(ROOT)} imports {name}")
    assert len(MODULES) > 100 and upward == []
