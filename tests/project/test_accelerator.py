"""The checks of `make accelerator`, with an accelerator's choices and rounding, and its report."""

import json
import pathlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from accelerator import checks, oracle
from accelerator.report import Report
from helpers.rounded_products import rounded

from optax_sam._base import hardware

ROOT = pathlib.Path(__file__).parents[2]
QUICK = ("`m=1`", "Bound on the clipped sum", "minSR")

pytestmark = [
    pytest.mark.usefixtures("on_cpu"),
    pytest.mark.filterwarnings("ignore:params is bfloat16"),
]


@pytest.fixture(scope="module")
def all_checks():
    return checks.make()


def assert_passes(check, kind):
    with hardware.accelerator(60 * hardware.GIB):
        result = rounded(check.at("default"), kind)(*check.args)
    assert check.error(result) <= check.tolerances["default"]
    assert check.error(jax.tree.map(lambda x: 1.2 * x, result)) > check.tolerances["default"]


@pytest.mark.slow
@pytest.mark.parametrize("title", QUICK)
@pytest.mark.parametrize("kind", ["tpu", "tf32"])
def test_the_engine_is_right_with_rounded_products(all_checks, title, kind):
    assert_passes(all_checks[title], kind)


@pytest.mark.slow
def test_every_other_check_passes_with_a_tpus_rounding(all_checks, subtests):
    for title in (title for title in all_checks if title not in QUICK):
        with subtests.test(title):
            assert_passes(all_checks[title], "tpu")


@pytest.mark.slow
def test_a_plain_gradient_fails_the_checks(all_checks):
    plain = jax.jit(jax.grad(oracle.loss_fn))(*oracle.problem())
    for title in ("`sam_grad`", "`m=1`", "`ascent_stride=4`", "bfloat16: SAM"):
        assert all_checks[title].error(plain) > 3 * max(all_checks[title].tolerances.values())


@pytest.mark.parametrize(("kind", "expected"), [("tf32", 1 + 2**-9), ("tpu", 1.0)])
def test_the_emulation_rounds_in_loops_and_spares_the_highest_precision(kind, expected):
    x = np.float32([[1 + 2**-9 + 2**-13]])

    def products(x):
        def of_row(row):
            return [jnp.dot(row, jnp.ones(1), precision=p) for p in ("default", "highest")]

        return jax.lax.map(of_row, x)

    assert rounded(products, kind)(x) == [expected, x.item()]


def test_the_report_is_saved_after_each_row_and_counts_failures(tmp_path):
    report = Report(tmp_path / "card", {"Device": "A card"})
    with report.row("checks", {"Check": "first"}) as row:
        row |= {"Error": float("nan"), "Result": report.FAILED}
    assert "| first | nan | FAILED |" in (tmp_path / "card.md").read_text()
    for optional in (True, False):
        with report.row("peers", {"Program": "vmap"}, optional):
            raise MemoryError("too large\nand more")
    saved = json.loads((tmp_path / "card.json").read_text())
    assert (saved["Device"], saved["Status"], report.failures) == ("A card", "running", 2)
    assert [row["Result"] for row in saved["peers"]] == ["did not run", "FAILED"]
    assert saved["peers"][0]["Reason"] == "MemoryError: too large"


@pytest.mark.slow
def test_checks_that_the_time_limit_cut_off_do_not_pass(tmp_path):
    arguments = f"ARGS=--minutes 0.002 --output {tmp_path}"
    command = ["make", "accelerator", f"PYTHON={sys.executable}", arguments]
    assert subprocess.run(command, cwd=ROOT, capture_output=True).returncode != 0
    (path,) = tmp_path.glob("*.json")
    saved = json.loads(path.read_text())
    assert saved["Device"] == jax.devices()[0].device_kind
    assert "time limit" in saved["Status"] and "checks" in saved["Status"]
