"""The manual's recipe for a NetKet variational state takes the steps of NetKet's own driver.

It runs in a process of its own, since importing NetKet switches on float64 and sets a mesh.
"""

import importlib.util
import os
import pathlib
import re
import subprocess
import sys

import numpy as np
import pytest

ROOT = pathlib.Path(__file__).parents[2]


def compare():
    import netket as nk
    from jax.flatten_util import ravel_pytree

    recipe = {}
    exec(re.search(r"```py\n(.*?)```", (ROOT / "docs/minsr.md").read_text(), re.S)[1], recipe)
    graph = nk.graph.Chain(8)
    spins = nk.hilbert.Spin(0.5, graph.n_nodes)
    hamiltonian = nk.operator.IsingJax(spins, graph, h=1.0)
    for model, momentum in [
        (nk.models.RBMSymm(graph.translation_group(), alpha=2), None),  # In parameter space.
        (nk.models.RBM(alpha=2, param_dtype=complex), 0.5),
    ]:
        sampler = nk.sampler.MetropolisLocal(spins)
        ours, theirs = (
            nk.vqs.MCState(sampler, model, n_samples=64, seed=0, sampler_seed=1) for _ in "ab"
        )
        start = ravel_pytree(ours.parameters)[0]
        options = {"learning_rate": 0.02, "diag_shift": 1e-3, "momentum": momentum or 0.0}
        assert len(list(recipe["optimize"](ours, hamiltonian, 3, **options))) == 3
        driver = nk.driver.VMC_SR(
            hamiltonian,
            nk.optimizer.Sgd(0.02),
            variational_state=theirs,
            diag_shift=1e-3,
            momentum=momentum,
        )
        driver.run(3, show_progress=False)
        found, expected = (ravel_pytree(x.parameters)[0] - start for x in (ours, theirs))
        assert np.abs(expected).max() > 0.01
        np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("netket"), reason="NetKet is not installed.")
def test_the_recipe_takes_the_steps_of_vmc_sr():
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    compare()
