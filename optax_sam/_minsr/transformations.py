"""`minsr` and `gauss_newton`, as Optax transformations."""

import contextlib
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from optax_sam._base import checks, leaves, nnx_models, trees
from optax_sam._base.devices import AxisName, Devices
from optax_sam._base.trees import PyTree, Scalar
from optax_sam._batching import pairs
from optax_sam._minsr import inputs, jacobian, record, step
from optax_sam._minsr.record import SolverState

_MISPLACED = {
    "example_weights": "Pass the examples' weights themselves, as weights=.",
    "mask": "To freeze a leaf, use jax.lax.stop_gradient; to drop examples, pass weights=.",
} | dict.fromkeys(
    ("damping", "momentum", "microbatch_size", "axis_name", "factored"),
    "Give it to the function that makes the transformation.",
)


@dataclasses.dataclass(frozen=True)
class _Solver:
    model: inputs.Model
    damping: optax.ScalarOrSchedule
    momentum: Scalar
    batching: inputs.Batching

    def __post_init__(self) -> None:
        if not callable(self.damping):
            inputs.damping(self.damping)
        inputs.momentum(self.momentum)

    @property
    def has_momentum(self) -> bool:
        """An array, such as `inject_hyperparams` makes, may stop being zero later."""
        return isinstance(self.momentum, jax.Array) or bool(self.momentum != 0)

    def init(self, params: PyTree) -> SolverState:
        # `optax.tree.map_params` passes a tree without leaves.
        if jax.tree.leaves(params, is_leaf=nnx_models.is_model):
            inputs.trainable(params)
        return record.first_state(params, self.has_momentum)

    def _previous_step(self, state: SolverState, trainable: PyTree) -> PyTree:
        previous = state.solver_previous
        if self.has_momentum:
            with contextlib.suppress(ValueError):  # A state that does not fit is refused below.
                previous = leaves.restrict(previous, trainable)
        found, wanted = (
            jax.tree.map(jnp.shape, tree)
            for tree in (previous, trainable if self.has_momentum else None)
        )
        if found != wanted:
            raise ValueError(
                f"state was made for other params or another momentum: its previous step has the "
                f"shapes {found}, but {wanted} is needed. Make a new one with tx.init(params)."
            )
        return previous

    def update(
        self,
        state: SolverState,
        params: PyTree,
        samples: PyTree,
        count: int,
        weights: Any,
        local_energies: Any = None,
    ) -> tuple[PyTree, SolverState]:
        trainable = inputs.trainable(params)
        previous = self._previous_step(state, trainable)
        inputs.check_weights(weights, count, is_whole=not self.batching.axis_name)
        damping = self.damping(state.solver_step) if callable(self.damping) else self.damping
        settings = inputs.damping(damping), inputs.momentum(self.momentum)
        system = step.System(params, samples, weights, local_energies, *settings, previous)
        solution = step.take(self.model, self.batching, system)
        direction = trees.cast_like(
            trees.nan_unless(~solution.failed, solution.direction), trainable
        )
        return leaves.fill_zeros(direction, params), record.next_state(state, solution)


def _transformation(
    solver: _Solver, update: Any, as_model: Callable[[Any], inputs.Model], *, centers: bool
) -> pairs.GramTransformation:
    def blocks(fn: Callable[..., Any], params: PyTree, samples: PyTree) -> pairs.Blocks:
        shifted = step.needs_shift(inputs.trainable(params)) and centers
        inputs.sample_count("the batch", samples)
        rows = jacobian.of_model(as_model(fn), params, samples, None, Devices(), solver.batching)
        return rows.blocks(shifted=shifted)

    transformation = pairs.GramTransformation(solver.init, update)
    transformation.factored, transformation.blocks = solver.batching.factored, blocks
    return transformation


def _require(call: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is None:
            raise TypeError(f"{name} is missing or None. Call {call}.")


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
    \(d\), so follow it with `optax.sgd`. It must be the first link of a chain: a gradient given in
    place of `None` is replaced, not transformed. Weights are scaled to sum to 1, and a sample of
    weight 0 drops out even if it gives NaN. A complex parameter counts as two real ones, so
    \(\psi\) need not be holomorphic.

    An update that fails is NaN throughout, leaves \(p\) as it was, and is flagged for
    `get_solver_info`.

    Args:
        log_psi: Maps the parameters and **one** sample to a real or complex scalar. If it is real,
            the imaginary part of the energies has no effect.
        damping: \(\lambda > 0\): a number or a schedule.
        momentum: \(\mu\) in \([0, 1)\). Above 0 the method is SPRING.
        microbatch_size: The samples differentiated at once. By default, memory decides.
        axis_name: The `pmap`, `shard_map` or `vmap` axis, or axes, over which the samples are
            split. `()` says that the devices hold independent models.
        factored: Allows the factored engine, which changes speed and memory only.

    Returns:
        The transformation.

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
    batching = inputs.Batching(microbatch_size, axis_name, factored)
    solver = _Solver(inputs.wave_function(log_psi), damping, momentum, batching)

    def update(
        updates: PyTree,
        state: SolverState,
        params: PyTree = None,
        *,
        samples: PyTree = None,
        local_energies: Any = None,
        weights: Any = None,
        **extra_args: Any,
    ) -> tuple[PyTree, SolverState]:
        call = "tx.update(None, state, params, samples=samples, local_energies=energies)"
        _require(call, params=params, samples=samples, local_energies=local_energies)
        checks.misplaced("minsr's update", extra_args, _MISPLACED)
        count = inputs.sample_count("samples", samples)
        inputs.one_per_sample("local_energies", local_energies, count)
        return solver.update(state, params, samples, count, weights, local_energies)

    return _transformation(solver, update, inputs.wave_function, centers=True)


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
    mean over the examples. The system has one equation for each entry of each example's residual,
    so it suits many parameters and up to a few thousand entries. In all else it is like `minsr`.

    Args:
        residual_fn: Maps the parameters and **one** example to its residual: a real or complex
            array of any shape, or a tree of them.
        damping: \(\lambda > 0\): a number or a schedule.
        momentum: \(\mu\) in \([0, 1)\).
        microbatch_size: The examples differentiated at once. By default, memory decides.
        axis_name: As for `minsr`.
        factored: As for `minsr`.

    Returns:
        The transformation.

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
    batching = inputs.Batching(microbatch_size, axis_name, factored)
    solver = _Solver(inputs.residuals(residual_fn), damping, momentum, batching)

    def update(
        updates: PyTree,
        state: SolverState,
        params: PyTree = None,
        *,
        batch: PyTree = None,
        weights: Any = None,
        **extra_args: Any,
    ) -> tuple[PyTree, SolverState]:
        _require("tx.update(None, state, params, batch=batch)", params=params, batch=batch)
        checks.misplaced("gauss_newton's update", extra_args, _MISPLACED)
        return solver.update(state, params, batch, inputs.sample_count("batch", batch), weights)

    return _transformation(solver, update, inputs.residuals, centers=False)
