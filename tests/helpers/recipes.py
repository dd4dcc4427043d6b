"""Runs the manual's recipes for stacks that its other code does not need."""

import pathlib
import re

PAGE = pathlib.Path(__file__).parents[2] / "docs" / "frameworks.md"


def run_recipe(mark, /, **namespace):
    """The names after running the one block that holds `mark`."""
    blocks = re.findall(r"^```py\n(.*?)^```", PAGE.read_text(), re.MULTILINE | re.DOTALL)
    (block,) = (block for block in blocks if mark in block)
    exec(block, namespace)
    return namespace
