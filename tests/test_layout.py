"""The shape of the package. `lint-imports` holds its layers."""

import ast
from graphlib import TopologicalSorter

from tests.support import ROOT

PACKAGE = ROOT / "streamprof"
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            whole = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in whole)


def test_there_is_no_import_cycle_even_through_a_late_import():
    graph = {name: set(imported_by(path)) & set(MODULES) for name, path in MODULES.items()}
    assert set(TopologicalSorter(graph).static_order()) == set(MODULES)


def test_at_most_two_modules_lie_at_the_root():
    assert len([path for path in PACKAGE.glob("*.py") if not path.name.startswith("__")]) <= 2
