"""The centred Jacobian, written out for those who want it."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from optax_sam._base import devices, leaves, trees
from optax_sam._base.devices import AxisName
from optax_sam._base.trees import PyTree
from optax_sam._batching import explicit
from optax_sam._loss import batch as batches
from optax_sam._minsr import inputs, jacobian, weighting


def centered_jacobian(
    log_psi: Callable[[Any, Any], Any],
    *,
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
) -> Callable[..., tuple[PyTree, PyTree]]:
    r"""Each sample's derivatives of the log amplitude and of the phase, less their means.

    \[
    A_n = \nabla \mathrm{Re} \log\psi(s_n) - \sum_m w_m \nabla \mathrm{Re} \log\psi(s_m), \qquad
    \Phi_n = \nabla \mathrm{Im} \log\psi(s_n) - \sum_m w_m \nabla \mathrm{Im} \log\psi(s_m)
    \]

    Scaled by \(\sqrt{w_n}\) and stacked, they are the \(X\) of `minsr`. For a complex
    parameter \(x + iy\), \(\nabla\) is \(\partial_x + i\,\partial_y\). The phase part is
    zero for a real `log_psi`, and both parts are zero for a sample of weight 0. The arguments are
    those of `minsr`. With `axis_name`, each device gets its own samples' rows, centred over all.

    Returns:
        A function of `(params, samples, weights=None)` that returns `(amplitude, phase)`: trees
        like the parameters, with a leading sample axis.

    Examples:
        >>> import jax, jax.numpy as jnp, optax_sam
        >>> def log_psi(params, x):
        ...     return params["a"] * x + 1j * params["b"] * x**2
        >>> jacobian = jax.jit(optax_sam.centered_jacobian(log_psi))
        >>> amplitude, phase = jacobian({"a": 1.0, "b": 1.0}, jnp.array([1.0, 3.0]))
        >>> print(amplitude["a"], phase["b"])
        [-1.  1.] [-4.  4.]

    References:
        Sorella, [Green Function Monte Carlo with Stochastic
        Reconfiguration](https://arxiv.org/abs/cond-mat/9803107), 1998.
    """
    model = inputs.wave_function(log_psi)
    batching = inputs.Batching(microbatch_size, axis_name, factored=False)

    def compute(params: PyTree, samples: PyTree, weights: Any) -> tuple[PyTree, PyTree]:
        mesh = devices.find(axis_name, (params, samples, weights))
        trainable, count = leaves.trainable(params), len(batches.rows(samples)[0])
        shares = weighting.shares(weights, count, mesh, trees.real_dtype(trainable))
        rows = jacobian.of_model(model, params, samples, weights, mesh, batching)
        stored = rows.map(lambda row, _: trees.widen(row))

        def part(output: int) -> PyTree:
            def column(x: jax.Array) -> jax.Array:
                x = x[:, output] if output < rows.outputs else jnp.zeros_like(x[:, 0])
                return weighting.center(x, weighting.own(shares, mesh), mesh.sum)

            columns = trees.cast_like(jax.tree.map(column, stored), trainable)
            return leaves.fill_zeros(columns, params, (count,))

        return part(0), part(1)

    def amplitude_and_phase(
        params: PyTree, samples: PyTree, weights: Any = None
    ) -> tuple[PyTree, PyTree]:
        inputs.trainable(params)
        inputs.sample_count("samples", samples, weights, is_whole=not axis_name)

        def out_specs() -> PartitionSpec:
            return PartitionSpec(explicit.spec_of(batches.rows(samples)[0])[0])

        return explicit.with_auto_axes(compute, (params, samples, weights), out_specs)

    return amplitude_and_phase
