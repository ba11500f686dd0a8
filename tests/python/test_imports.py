"""The direction of the package's imports, including those inside functions."""

import ast
import graphlib
from pathlib import Path

import tailfuse

PACKAGE = Path(tailfuse.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for name in (f"{node.module}.{each.name}" for each in node.names):
                yield name if name in MODULES or name == "tailfuse._core" else node.module


def test_no_modules_import_each_other():
    """The package's own module is left out, as everything lies within it."""
    graph = {module: set(imports_of(module)) for module in MODULES if module != "tailfuse"}
    graphlib.TopologicalSorter(graph).prepare()


def test_what_the_front_ends_share_imports_neither():
    shared = [module for module in MODULES if module.startswith("tailfuse.frontend")]
    for module in ("tailfuse._cuda", *shared):
        for name in imports_of(module):
            assert {"torch", "onnx"}.isdisjoint(name.split(".")), f"{module} imports {name}"


def test_the_classes_that_load_on_demand_are_public_like_the_rest(python):
    code = """
        import sys
        print({"tailfuse._profile", "tailfuse._report"} & set(sys.modules))
        print(set(tailfuse.__all__) <= set(dir(tailfuse)), hasattr(tailfuse, "Nothing"))
        from tailfuse import *
        print(Profile.__name__, Report.__name__)
    """
    assert python(code).splitlines() == ["set()", "True False", "Profile Report"]
