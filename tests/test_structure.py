"""The shape of the source: imports point one way, types are real, and a name means one thing."""

import ast
import collections
import graphlib
import re
from pathlib import Path

import pytest

import jaxfold

pytestmark = pytest.mark.cpu_only
ROOT = Path(jaxfold.__file__).parent
# Each may import only those before it.
LAYERS = """_types _errors _compat _validation _reducer reducers _config _jaxpr _loop _terms _derivatives _frontend _ir
_schedule _lower _plan _xla _runtime _cpu _cuda _pipeline _primitives _fuse _explain _tuner nn
__init__ __main__""".split()  # noqa: SIM905
PATHS = {".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.rglob("*.py")}
TREES = {module: ast.parse(path.read_text()) for module, path in PATHS.items()}


def imported(module):
    """What a module imports from the package, at any depth. A public name counts as the module that defines it."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from ("__init__" for alias in node.names if alias.name.startswith("jaxfold"))
        elif isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "jaxfold":
            yield from (defining(node.module.removeprefix("jaxfold"), alias.name) for alias in node.names)


def defining(parent, name):
    options = (f"{parent}.{name}", f"{parent}.{name}.__init__", parent, f"{parent}.__init__")
    found = next(option[1:] for option in options if option[1:] in PATHS)
    if found != "__init__":
        return found
    origins = (node for node in TREES[found].body if isinstance(node, ast.ImportFrom))
    return next(defining(n.module.removeprefix("jaxfold"), name) for n in origins if name in [a.name for a in n.names])


def layer(module):
    return module.partition(".")[0]


def test_imports_point_one_way():
    graph = {module: set(imported(module)) for module in PATHS}
    upward = [(m, other) for m in graph for other in graph[m] if LAYERS.index(layer(other)) > LAYERS.index(layer(m))]
    assert not upward
    graphlib.TopologicalSorter(graph).prepare()  # It raises on a circle.


@pytest.mark.parametrize("target", ["_cpu", "_cuda"])
def test_a_target_never_calls_the_planner_or_the_lowering(target):
    used = {layer(other) for module in PATHS if layer(module) == target for other in imported(module)}
    assert used.isdisjoint({"_plan", "_lower", "_cpu", "_cuda"} - {target})


@pytest.mark.parametrize("package", ["reducers", "nn"])
def test_built_ins_use_the_public_api_alone(package):
    trees = (tree for module, tree in TREES.items() if layer(module) == package)
    sources = {node.module for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert {source for source in sources if source.startswith("jaxfold._")} <= {"jaxfold._types"}


def test_only_pytrees_and_parameters_can_be_anything():
    def uses_any(tree):
        return any(getattr(node, "id", getattr(node, "attr", None)) == "Any" for node in ast.walk(tree))

    assert [module for module, tree in TREES.items() if uses_any(tree)] == ["_types"]


def test_no_two_classes_have_one_name():
    classes = (node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef))
    assert not [name for name, count in collections.Counter(classes).items() if count > 1 and name[0] != "_"]


def test_no_test_file_imports_another():
    for path in Path(__file__).parent.rglob("*.py"):
        assert not re.search(r"(?m)^\s*(from|import) test_", path.read_text()), path
