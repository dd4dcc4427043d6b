"""One step of the user's training loop, and its derivative in the state and the examples' weights.

The derivative is taken of the step's traced program, in which `_run_with_rules` changes a few
primitives' derivatives. So the optimizer needs no change, and training itself is not affected.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.custom_derivatives import SymbolicZero
from jax.sharding import NamedSharding

from optax_sam._base import checks, compiled, flow, jaxprs, leaves, models, trees
from optax_sam._base.trees import PyTree
from optax_sam._loss.batch import has_rows

_ENTERS_LOSS = "optax_sam.enters_loss"
_SPACING = 0.005  # The spacing of `roughness`'s points, as a share of the distance trained.
_ROOTS = frozenset({"sqrt", "rsqrt", "pow"})
_SMOOTH = flow.mark("smooth")
_STAIRS = frozenset({"sign", "round", "floor", "ceil"})  # Their derivative is 0.
_NO_REVERSE_MODE = frozenset({"while", "pure_callback", "io_callback", "pallas_call", "ffi_call"})
_OPENED = jaxprs.INLINE_CALLS | jaxprs.CHECKPOINTS | {"cond", "scan"}

# What a step reads and does not change: the pair of the frozen leaves and a batch.
StepInputs = compiled.Packed


class RunState(NamedTuple):
    """What a step changes. A cotangent has the same form, with `None` for integers and keys."""

    params: PyTree  # The leaves that are trained.
    variables: PyTree  # An NNX model's statistics and random streams.
    opt_state: PyTree


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _WithWeights:
    """A batch with its examples' weights in one tree, so that SAM cuts both into the same parts."""

    batch: PyTree
    weights: jax.Array

    def __getitem__(self, key: Any) -> Any:
        return self.batch[key]  # For a function that SAM was given as `example_weights`.


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Residuals:
    """The leaves of `jax.vjp`'s function. `jit` would return a copy of those that are its own
    arguments, such as frozen weights, so only their places among the arguments are kept."""

    computed: list[Any]
    places: tuple[int | None, ...] = dataclasses.field(metadata={"static": True})
    structure: Any = dataclasses.field(metadata={"static": True})


def _shardings(tree: PyTree) -> PyTree:
    """The sharding of each leaf that lies on a mesh, and `None` for the others."""
    return jax.tree.map(
        lambda x: x.sharding if isinstance(x.sharding, NamedSharding) else None, tree
    )


def _update(optimizer: Any, *args: Any, **extras: Any) -> tuple[PyTree, PyTree]:
    try:
        return optimizer.update(*args, **extras)
    except TypeError as error:
        error.add_note(
            f"through_training gives optimizer.update no extra arguments but {', '.join(extras)}. "
            'So a radius may be a number, a schedule or "auto", but not "validation".'
        )
        raise


class Trainer:
    """The user's loss, measure and optimizer as compiled functions of a `RunState`."""

    def __init__(
        self,
        losses_fn: Callable[..., Any],
        measure_fn: Callable[..., Any] | None,
        optimizer: optax.GradientTransformation,
        params: PyTree,
        mask: leaves.Mask,
        wrt: Any,
    ) -> None:
        self._losses_fn, self._measure_fn, self._optimizer = losses_fn, measure_fn, optimizer
        self._is_model, self._wrt = models.is_model(params), wrt
        chosen, others, _, self._rebuild, _ = models.split(params, wrt)
        leaves.require_trainable(chosen)
        trained = leaves.select(chosen, mask)
        # Parameters that `wrt` leaves out are frozen. A call may write to any other variable.
        written = dict(jax.tree.leaves_with_path(models.split(params).others))
        variables = jax.tree.map_with_path(lambda path, _: written.get(path), others)
        frozen = compiled.pack(leaves.complement((chosen, others), (trained, variables)))
        self.frozen = frozen.unpack(map(jnp.asarray, frozen.arrays))
        self.first = RunState(trained, variables, optimizer.init(trained))

        placed: dict[str, Any] = {"out_shardings": (_shardings(leaves.trainable(self.first)), None)}
        self.train = jax.jit(
            self._step, out_shardings=(RunState(_shardings(trained), None, None), None)
        )
        self.direction = jax.jit(self._direction, **placed)
        self._linearized = jax.jit(self._linearize, static_argnums=(2, 3))
        self._pulled = jax.jit(self._pull, donate_argnums=0, **placed)
        self._pulled_alone = jax.jit(
            lambda cotangent, *args: self._pull(cotangent, self._linearize(*args), *args[:2]),
            static_argnums=(3, 4),
            donate_argnums=0,
            **placed,
        )
        self._gradient = compiled.jit(jax.grad(lambda *args: self._losses(*args).mean()))

    def inputs(self, batch: PyTree) -> StepInputs:
        # Python numbers count as arrays, as under `jit`, so that a step number compiles nothing.
        batch = jax.tree.map(lambda x: jnp.asarray(x) if type(x) in (int, float) else x, batch)
        return compiled.pack((self.frozen, batch))

    def model(self, params: PyTree, variables: PyTree, frozen: PyTree) -> PyTree:
        """The parameters or the NNX model, as the user's functions take them."""
        return self._rebuild(*leaves.merge((params, variables), frozen))

    def _losses(
        self, params: PyTree, variables: PyTree, frozen: PyTree, batch: PyTree
    ) -> jax.Array:
        losses = self._losses_fn(self.model(params, variables, frozen), batch)
        sizes = {len(x) for x in jax.tree.leaves(batch) if has_rows(x)}
        if not (has_rows(losses) and trees.is_floating(losses) and len(losses) in sizes - {0}):
            raise TypeError(
                "losses_fn must return an array with a loss for each example of the batch, got "
                f"{checks.describe(losses)}. Return the losses alone, before their mean is taken."
            )
        return losses

    def _after_call(self, state: RunState, frozen: PyTree, batch: PyTree) -> tuple[PyTree, PyTree]:
        """The parameters and the variables, with what one call of an NNX model writes to them."""
        if not self._is_model:
            return state.params, state.variables
        self._losses_fn(model := self.model(*state[:2], frozen), batch)
        written = dict(jax.tree.leaves_with_path(models.split(model, self._wrt)[:2]))
        return jax.tree.map_with_path(lambda path, _: written[path], state[:2])

    def _step(
        self, state: RunState, inputs: StepInputs, weights: jax.Array | None = None
    ) -> tuple[RunState, jax.Array]:
        """The next state and the examples' losses. Without `weights` it is the user's own step."""
        frozen, batch = inputs.unpack()

        def loss_and_losses(params: PyTree, batch: Any) -> tuple[jax.Array, jax.Array]:
            if weights is None:
                losses = self._losses(params, state.variables, frozen, batch)
            else:
                params = checkpoint_name(params, _ENTERS_LOSS)
                losses = self._losses(params, state.variables, frozen, batch.batch)
                losses *= jnp.expand_dims(batch.weights, range(1, losses.ndim)).astype(losses.dtype)
            return jnp.mean(losses), losses

        def loss_fn(params: PyTree, batch: Any) -> jax.Array:
            return loss_and_losses(params, batch)[0]

        params, variables = self._after_call(state, frozen, batch)
        batch = batch if weights is None else _WithWeights(batch, weights)
        (loss, losses), grads = jax.value_and_grad(loss_and_losses, has_aux=True)(state[0], batch)
        grads = trees.conj(grads)
        extras = {"value": loss, "grad": grads, "value_fn": loss_fn, "batch": batch}
        updates, opt_state = _update(self._optimizer, grads, state.opt_state, params, **extras)
        return RunState(optax.apply_updates(params, updates), variables, opt_state), losses

    def measure(self, state: RunState, queries: StepInputs) -> jax.Array:
        frozen, batch = queries.unpack()
        model = self.model(state.params, state.variables, frozen)
        if self._measure_fn is not None:
            checks.scalar_loss("measure_fn", value := self._measure_fn(model, batch))
            return value
        if self._is_model:
            model.eval()
        return jnp.mean(self._losses_fn(model, batch))

    def _direction(self, state: RunState, query: StepInputs) -> tuple[RunState, jax.Array]:
        """Returns `(gradient / norm, norm)` of the measure. The norm covers only the parameters."""

        def measure(floats: RunState) -> jax.Array:
            return self.measure(leaves.merge(floats, state), query)

        program, _ = jaxprs.trace(measure, floats := leaves.trainable(state))
        if not flow.follow(program, [_SMOOTH] * len(program.inputs), _mark_stairs)[0] >= _SMOOTH:
            raise ValueError(
                "The measure has no gradient in the parameters, so every score would be 0. In "
                "place of an accuracy, give measure_fn a smooth one, such as the loss or a margin."
            )
        grads = jax.grad(measure)(floats)
        norm = trees.as_divisor(trees.norm(grads.params))
        return trees.cast_like(trees.divide(grads, norm), grads), norm

    def _linearize(
        self, state: RunState, inputs: StepInputs, size: int, curvature: float
    ) -> _Residuals:
        def step(floats: RunState, weights: jax.Array) -> RunState:
            return leaves.restrict(
                self._step(leaves.merge(floats, state), inputs, weights)[0], floats
            )

        def with_rules(*args: Any) -> RunState:
            run = functools.partial(_run_with_rules, curvature)
            return structure.unflatten(jaxprs.evaluate(program, jax.tree.leaves(args), run))

        floats, weights = leaves.trainable(state), jnp.ones(size, trees.real_dtype(state.params))
        program, structure = jaxprs.trace(step, floats, weights)
        _require_slopes(program, floats)
        try:
            _, backward = jax.vjp(with_rules, floats, weights)
            jax.eval_shape(backward, floats)  # A while loop is refused only on the way back.
        except (ValueError, NotImplementedError) as error:
            _refuse_opaque_calls(program, error)
            raise
        residuals, form = jax.tree.flatten(backward)
        places = {id(x): i for i, x in enumerate(jax.tree.leaves((state, inputs)))}
        computed = [x for x in residuals if id(x) not in places]
        return _Residuals(computed, tuple(places.get(id(x)) for x in residuals), form)

    def _pull(self, cotangent: RunState, kept: _Residuals, *arguments: Any) -> tuple[RunState, Any]:
        given, computed = jax.tree.leaves(arguments), iter(kept.computed)
        residuals = [next(computed) if i is None else given[i] for i in kept.places]
        earlier, slopes = kept.structure.unflatten(residuals)(cotangent)
        return earlier, jnp.append(slopes, optax.tree.norm(trees.widen(cotangent.params)))

    def step_back(
        self, state: RunState, inputs: StepInputs, size: int, curvature: float, *, is_shared: bool
    ) -> Callable[[RunState], tuple[RunState, jax.Array]]:
        """The step backwards on `size` examples, with the loss's Hessian times `curvature`.

        The returned function maps a query's cotangent after the step to `(cotangent before,
        vector)`. The vector holds the derivative in each example's weight, then the norm of the
        given cotangent's `params`. With `is_shared`, the forward half runs once for all queries.
        """
        if not is_shared:
            return lambda cotangent: self._pulled_alone(cotangent, state, inputs, size, curvature)
        kept = self._linearized(state, inputs, size, curvature)
        return lambda cotangent: self._pulled(cotangent, kept, state, inputs)

    def roughness(self, state: RunState, inputs: StepInputs) -> float:
        """The gradient's fourth difference over its first, on a short line through `state.params`
        towards the first parameters. It is near 0 for a smooth loss, but not where ReLUs switch."""

        def moved(way: PyTree, times: float) -> PyTree:
            return trees.cast_like(trees.add(state.params, way, times), state.params)

        # The spacing is measured after rounding, so that the five points are equally far apart.
        way = trees.add(self.first.params, state.params, -1)
        spacing = trees.add(moved(way, _SPACING), state.params, -1)
        fourth = first = trees.scale(0, spacing)
        for place, weight in {-2: 1, -1: -4, 0: 6, 1: -4, 2: 1}.items():
            grads = self._gradient(moved(spacing, place), state.variables, *inputs.unpack())
            fourth, first = trees.add(fourth, grads, weight), trees.add(first, grads, place / 2)
        return float(trees.norm(fourth) / trees.as_divisor(trees.norm(first)))


def _with_finite_slopes(equation: jaxprs.Equation, operands: Sequence[Any]) -> jax.Array:
    """Runs an elementwise equation, with 0 in place of each derivative that is not finite."""

    def apply(*operands: Any) -> jax.Array:
        return jaxprs.bind(equation, operands)[0]

    def jvp(operands: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
        def slope(i: int) -> jax.Array:
            def along(x: jax.Array) -> jax.Array:
                return apply(*operands[:i], x, *operands[i + 1 :])

            value = jax.jvp(along, [operands[i]], [jnp.ones_like(operands[i])])[1]
            return jnp.where(jnp.isfinite(value), value, 0)

        moving = [(i, t) for i, t in enumerate(tangents) if not isinstance(t, SymbolicZero)]
        return apply(*operands), functools.reduce(jnp.add, [slope(i) * t for i, t in moving])

    guarded = jax.custom_jvp(apply)
    guarded.defjvp(jvp, symbolic_zeros=True)
    return guarded(*operands)


def _run_with_rules(
    curvature: float, equation: jaxprs.Equation, operands: Sequence[Any]
) -> list[Any]:
    """Runs an equation of the step, with the derivative that the backward pass needs of it."""
    name = equation.primitive.name
    if name == "name" and equation.params["name"] == _ENTERS_LOSS:
        # The step's own gradients are taken already, so this scales second derivatives only.
        # A factor of 0 uses `stop_gradient`, since 0 times NaN is NaN.
        (x,) = operands
        return [trees.with_slope(x, curvature) if curvature else jax.lax.stop_gradient(x)]
    # The traced gradients already obey `stop_gradient`, but its value still depends on the weights.
    if name == "stop_gradient":
        return list(operands)
    # Adam's second moment may well be 0, and so may the norm by which clipping divides.
    is_singular = name in _ROOTS or (name == "div" and jnp.size(operands[1]) == 1)
    if is_singular and jaxprs.is_floating(equation.outvars[0]):
        return [_with_finite_slopes(equation, operands)]
    if name in _OPENED:
        run = functools.partial(_run_with_rules, curvature)
        return jaxprs.bind(equation, operands, **jaxprs.retrace_inner(equation, run))
    return jaxprs.bind(equation, operands)


def _mark_stairs(equation: jaxprs.Equation, operands: Sequence[flow.Marks]) -> flow.Marks | None:
    """Drops the marks at integer results. At one of `_STAIRS`, the equation becomes the mark."""
    if not any(map(jaxprs.is_floating, equation.outvars)):
        return flow.UNMARKED
    return flow.mark(equation) if equation.primitive.name in _STAIRS and any(operands) else None


def _require_slopes(program: jaxprs.Program, floats: RunState) -> None:
    """Refuses a step in which the weights reach a parameter only through a sign or a rounding."""
    # The weights may take several steps to reach the parameters through the optimizer's state.
    marks, earlier = [flow.UNMARKED] * len(program.outputs), None
    while marks != earlier:
        reached = flow.follow(program, [*marks, _SMOOTH], _mark_stairs)
        marks, earlier = [old | new for old, new in zip(marks, reached, strict=True)], marks
    paths = [jax.tree_util.keystr(path) for path, _ in jax.tree.leaves_with_path(floats.params)]
    for path, found in zip(paths, marks, strict=False):
        if found and not found >= _SMOOTH:
            stairs: Any = found
            stair = min(stairs, key=jaxprs.line_of)
            raise ValueError(
                f"optimizer moves params{path} only through {stair.primitive.name} at "
                f"{jaxprs.line_of(stair)}, whose derivative is 0, as Lion does. Use "
                "attribution.influence for this run."
            )
    if not any(marks[: len(paths)]):
        raise ValueError(
            "optimizer's updates have no derivative in the losses, so every score would be 0. See "
            "that losses_fn uses its first argument, or use attribution.influence for this run."
        )


def _refuse_opaque_calls(program: jaxprs.Program, error: Exception) -> None:
    """Raises if the step has calls without a reverse-mode derivative, and says where they are."""
    places = {
        f"{equation.primitive.name} at {jaxprs.line_of(equation)}"
        for inner in jaxprs.walk(program)
        for equation in inner.equations
        if equation.primitive.name in _NO_REVERSE_MODE
    }
    if places:
        raise ValueError(
            "The training step cannot be differentiated, since it has: "
            f"{'; '.join(sorted(places))}. Replace a line search by a learning rate, a while_loop "
            "by a scan and a fused kernel by plain JAX, or use attribution.influence for this run."
        ) from error
