"""The manual's code runs, and so does every example."""

import pathlib
import re
import subprocess
import sys

import pytest

import optax_sam

ROOT = pathlib.Path(__file__).parents[2]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    p for p in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if BLOCK.search(p.read_text())
]
MODULES = [
    "",
    ".parts",
    ".sharpness",
    ".attribution",
    ".plot",
    ".linen",
    ".nnx",
    ".keras",
    ".privacy",
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        padding = "\n" * text.count("\n", 0, block.start(1))  # Tracebacks show the page's lines.
        exec(compile(padding + block[1], page, "exec"), namespace)


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/[!_]*.py")), ids=lambda p: p.name)
def test_example(script, tmp_path):
    command = [sys.executable, script, "--quick"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout


@pytest.mark.parametrize("suffix", MODULES)
def test_every_public_function_has_an_example_and_a_place_in_the_reference(suffix):
    module = getattr(optax_sam, suffix[1:]) if suffix else optax_sam
    reference = "".join(page.read_text() for page in ROOT.glob("docs/api/*.md"))
    for name in module.__all__:
        member = getattr(module, name)
        if f".{name}" in MODULES:
            continue
        assert isinstance(member, type) or ">>>" in member.__doc__, name
        assert f"::: optax_sam{suffix}{'' if suffix else '.' + name}\n" in reference, name
