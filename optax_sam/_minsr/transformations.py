"""`minsr` and `gauss_newton` as Optax transformations, and the centred Jacobian."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import PartitionSpec

from optax_sam._base import checks, devices, leaves, models, trees
from optax_sam._base.devices import AxisName
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import explicit, schedule
from optax_sam._loss import batch as batches
from optax_sam._loss.call import Call
from optax_sam._loss.settings import Settings
from optax_sam._minsr import inputs, jacobian, record, step
from optax_sam._minsr.record import SolverState

_MISPLACED = {
    "example_weights": "Pass the examples' weights themselves, as weights=.",
    "mask": "To freeze a leaf, use jax.lax.stop_gradient; to drop examples, pass weights=.",
} | dict.fromkeys(
    ("damping", "momentum", "microbatch_size", "axis_name", "factored"),
    "Give it to the function that makes the transformation.",
)


def _solver(
    fn: Callable[..., Any],
    as_model: Callable[[Any], inputs.Model],
    names: tuple[str, ...],
    damping: optax.ScalarOrSchedule,
    momentum: Scalar,
    settings: Settings,
) -> schedule.JacobianTransformation:
    """`names` are the keywords by which `update` takes the samples and, if any, their energies."""
    model = as_model(fn)
    inputs.hyperparameters(1.0 if callable(damping) else damping, momentum)
    # An array, such as `inject_hyperparams` makes, may stop being zero later.
    has_momentum = isinstance(momentum, jax.Array) or bool(momentum != 0)

    def init(params: PyTree) -> SolverState:
        # `optax.tree.map_params` passes a tree without leaves.
        if jax.tree.leaves(params, is_leaf=models.is_model):
            inputs.trainable(params)
        return record.first_state(params, has_momentum)

    def update(
        updates: PyTree, state: SolverState, params: PyTree = None, **extra_args: Any
    ) -> tuple[PyTree, SolverState]:
        for name in ("params", *names):
            if (extra_args | {"params": params}).get(name) is None:
                call = f"tx.update(None, state, params, {'=..., '.join(names)}=...)"
                raise TypeError(f"{name} is missing or None. Call {call}.")
        checks.misplaced("The solver's update", extra_args, _MISPLACED)
        samples, weights = extra_args[names[0]], extra_args.get("weights")
        count = inputs.sample_count(names[0], samples, weights, is_whole=not settings.axis_name)
        energies = (
            inputs.one_per_sample(names[1], extra_args[names[1]], count) if names[1:] else None
        )
        trainable = inputs.trainable(params)
        previous = record.previous_step(state, trainable if has_momentum else None)
        now = damping(state.solver_step) if callable(damping) else damping
        numbers = inputs.hyperparameters(now, momentum)
        system = step.System(params, samples, weights, energies, *numbers, previous)

        def out_specs() -> PyTree:
            return step.Solution._make([explicit.specs_of(trainable), *[PartitionSpec()] * 2])

        def take(call: Call, system: step.System) -> step.Solution:
            return step.take(call.fn, settings, system)

        of_samples = Call(model, params, (samples,), {})
        solution = explicit.with_auto_axes(take, (of_samples, system), out_specs)
        direction = trees.nan_unless(~solution.failed, solution.direction)
        direction = leaves.fill_zeros(trees.cast_like(direction, trainable), params)
        return direction, record.next_state(state, solution)

    def trial_step(fn: Callable[..., Any], params: PyTree, samples: PyTree) -> Any:
        alone = dataclasses.replace(settings, axis_name=None)
        own = _solver(fn, as_model, names, damping, momentum, alone)
        given = samples, jnp.zeros(inputs.sample_count("the batch", samples))
        return own.update(None, init(params), params, **dict(zip(names, given, strict=False)))

    transformation = schedule.JacobianTransformation(init, update)
    transformation.trial_step = trial_step
    return transformation


def minsr(
    log_psi: Callable[[Any, Any], Any],
    damping: optax.ScalarOrSchedule,
    *,
    momentum: Scalar = 0.0,
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
    factored: bool = True,
) -> optax.GradientTransformationExtraArgs:
    r"""Minimum-step stochastic reconfiguration: the natural gradient of a wave function's energy.

    With \(O\) the samples' derivatives of \(\log\psi\), \(E\) their local energies, \(w\) their
    weights, a bar for the weighted mean and \(p\) the previous step,

    \[
    X = \begin{bmatrix} \mathrm{Re} \\ \mathrm{Im} \end{bmatrix} \sqrt{w}\,(O - \bar O), \qquad
    r = \begin{bmatrix} \mathrm{Re} \\ \mathrm{Im} \end{bmatrix} 2\sqrt{w}\,(E - \bar E), \qquad
    d = \mu p + X^T (X X^T + \lambda I)^{-1} (r - \mu X p).
    \]

    Call `update(None, state, params, samples=..., local_energies=..., weights=None)`. It returns
    \(d\), so follow it with `optax.sgd`. It must be first in a chain: a gradient given in
    place of `None` is replaced, not transformed. Weights are scaled to sum to 1, and a sample of
    weight 0 drops out even if it gives NaN. A complex parameter counts as two real ones, so
    \(\psi\) need not be holomorphic.

    With fewer real parameters than equations, the equal system in \(X^T X\) is solved. A failed
    update is NaN throughout, leaves \(p\) as it was, and is flagged for `get_solver_info`.

    Args:
        log_psi: Maps the parameters and **one** sample to a real or complex scalar. If it is real,
            the imaginary part of the energies has no effect.
        damping: \(\lambda > 0\): a number or a schedule.
        momentum: \(\mu\) in \([0, 1)\). Above 0 the method is SPRING.
        microbatch_size: The samples differentiated at once. By default, memory decides.
        axis_name: The `pmap`, `shard_map` or `vmap` axis, or axes, over which the samples are
            split. `()` says that the devices hold independent models.
        factored: Allows the factored engine, which changes speed and memory only.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optax_sam
        >>> def log_psi(field, spin):
        ...     return field * spin
        >>> tx = optax.chain(optax_sam.minsr(log_psi, damping=1e-3), optax.sgd(0.1))
        >>> field, spins = jnp.array(0.0), jnp.array([1.0, -1.0])
        >>> updates, state = jax.jit(tx.update)(
        ...     None, tx.init(field), field, samples=spins, local_energies=-spins
        ... )
        >>> print(f"{optax.apply_updates(field, updates):.2f}")
        0.20

    References:
        Chen and Heyl, [Efficient optimization of deep neural quantum states toward machine
        precision](https://arxiv.org/abs/2302.01941), 2023.

        Rende et al., [A simple linear algebra identity to optimize large-scale neural network
        quantum states](https://arxiv.org/abs/2310.05715), 2024.

        Goldshlager, Abrahamsen and Lin, [A Kaczmarz-inspired approach to accelerate the
        optimization of neural network wavefunctions](https://arxiv.org/abs/2401.10190), 2024.
    """
    settings = Settings(microbatch_size=microbatch_size, axis_name=axis_name, factored=factored)
    names = "samples", "local_energies"
    return _solver(log_psi, inputs.wave_function, names, damping, momentum, settings)


def gauss_newton(
    residual_fn: Callable[[Any, Any], Any],
    damping: optax.ScalarOrSchedule,
    *,
    momentum: Scalar = 0.0,
    microbatch_size: int | None = None,
    axis_name: AxisName = None,
    factored: bool = True,
) -> optax.GradientTransformationExtraArgs:
    r"""The damped Gauss-Newton step for the loss \(\sum_i w_i \|f_i\|^2 / 2\).

    With \(J\) the Jacobian of the residuals \(f\) and \(p\) the previous step,

    \[
    X = \sqrt{w}\,J, \qquad r = \sqrt{w}\,f, \qquad
    d = \mu p + X^T (X X^T + \lambda I)^{-1} (r - \mu X p).
    \]

    Call `update(None, state, params, batch=..., weights=None)`. Without weights, the loss is the
    mean over the examples. Each entry of each example's residual is one equation, and either the
    equations or the parameters should number at most a few thousand. All else is as in `minsr`.

    Args:
        residual_fn: Maps the parameters and **one** example to its residual: a real or complex
            array of any shape, or a tree of them.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, optax_sam
        >>> def residual_fn(w, example):
        ...     x, y = example
        ...     return x @ w - y
        >>> tx = optax.chain(optax_sam.gauss_newton(residual_fn, damping=1e-6), optax.sgd(1.0))
        >>> w, batch = jnp.zeros(2), (jnp.array([[1.0, 0.0], [1.0, 1.0]]), jnp.array([2.0, 5.0]))
        >>> updates, state = jax.jit(tx.update)(None, tx.init(w), w, batch=batch)
        >>> print(optax.apply_updates(w, updates).round(2))
        [2. 3.]

    References:
        Ren and Goldfarb, [Efficient Subsampled Gauss-Newton and Natural Gradient Methods for
        Training Neural Networks](https://arxiv.org/abs/1906.02353), 2019.
    """
    settings = Settings(microbatch_size=microbatch_size, axis_name=axis_name, factored=factored)
    return _solver(residual_fn, inputs.residuals, ("batch",), damping, momentum, settings)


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
    parameter \(x + iy\), \(\nabla\) is \(\partial_x + i\,\partial_y\). \(\Phi\) is zero for a
    real `log_psi`, and \(A\) and \(\Phi\) are zero for a sample of weight 0. The arguments are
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
    settings = Settings(microbatch_size=microbatch_size, axis_name=axis_name, factored=False)

    def compute(call: Call, weights: Any) -> tuple[PyTree, PyTree]:
        model, params, (samples,), _ = call
        mesh = devices.find(axis_name, (params, samples, weights))
        trainable, count = leaves.trainable(params), len(batches.rows(samples)[0])
        shares = jacobian.shares(weights, count, mesh, trees.real_dtype(trainable))
        rows = jacobian.of_model(model, params, samples, weights, mesh, settings)
        stored = rows.map(lambda row, _: trees.widen(row))

        def of_output(output: int) -> PyTree:
            def column(x: jax.Array) -> jax.Array:
                x = x[:, output] if output < rows.outputs else jnp.zeros_like(x[:, 0])
                return jacobian.center(x, jacobian.own(shares, mesh), mesh.sum)

            columns = trees.cast_like(jax.tree.map(column, stored), trainable)
            return leaves.fill_zeros(columns, params, (count,))

        return of_output(0), of_output(1)

    def amplitude_and_phase(
        params: PyTree, samples: PyTree, weights: Any = None
    ) -> tuple[PyTree, PyTree]:
        inputs.trainable(params)
        inputs.sample_count("samples", samples, weights, is_whole=not axis_name)

        def out_specs() -> PartitionSpec:
            return PartitionSpec(explicit.spec_of(batches.rows(samples)[0])[0])

        return explicit.with_auto_axes(
            compute, (Call(model, params, (samples,), {}), weights), out_specs
        )

    return amplitude_and_phase
