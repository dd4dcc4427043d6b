"""Imports run one way, and the core needs no extra."""

import ast
import pathlib
import subprocess
import sys

import optax_sam

PACKAGE = pathlib.Path(optax_sam.__file__).parent
# A part may import those in the layers before its own, but not its siblings.
LAYERS = [
    ["_base"],
    ["_loss", "_factored"],
    ["_batching"],
    ["_step", "_per_example"],
    ["_methods", "_minsr", "sharpness", "attribution", "_diagnostics"],
    ["parts"],
    ["linen", "nnx", "keras", "privacy", "plot"],
]
LEVEL = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def imported_names(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_imports_run_downwards_and_use_no_private_api():
    for path in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        for name in imported_names(path):
            package, *rest = name.split(".")
            if package == "optax_sam":
                assert rest[0] == own or LEVEL[rest[0]] < LEVEL[own], f"{path} imports {name}"
            else:
                assert "_src" not in rest, f"{path} imports {name}"


def test_the_core_imports_no_extra():
    code = "import sys, optax_sam; print(*{'flax', 'matplotlib', 'tqdm', 'chex'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
