"""Runs a traced function in NumPy, since compiling a tiny program costs five times its trace."""

import contextlib

import jax
import numpy as np
from jax.extend import core


def _broadcast(x, *, shape, broadcast_dimensions, **_):
    sizes = dict(zip(broadcast_dimensions, x.shape, strict=True))
    return np.broadcast_to(x.reshape([sizes.get(i, 1) for i in range(len(shape))]), shape)


def _dot(x, y, *, dimension_numbers, **_):
    (x_summed, y_summed), (x_batch, y_batch) = dimension_numbers
    paired = dict(zip((*y_summed, *y_batch), (*x_summed, *x_batch), strict=True))
    x_axes, y_axes = list(range(x.ndim)), [paired.get(i, x.ndim + i) for i in range(y.ndim)]
    free = [axis for axis in x_axes + y_axes if axis not in paired.values()]
    return np.einsum(x, x_axes, y, y_axes, [*x_batch, *free])


def _window(shape, sizes, starts):
    starts = [np.clip(i, 0, n - size) for i, n, size in zip(starts, shape, sizes, strict=True)]
    return tuple(slice(i, i + size) for i, size in zip(starts, sizes, strict=True))


def _update_slice(x, update, *starts):
    x = x.copy()
    x[_window(x.shape, update.shape, starts)] = update
    return x


def _positions(shape, indices, result_shape, numbers):
    """The index into the operand of each entry that a gather reads or a scatter writes."""
    window_axes, dropped, indexed, operand_batch, indices_batch = numbers
    grid = np.indices(result_shape)
    batch = tuple(grid[i] for i in range(len(grid)) if i not in window_axes)
    positions = np.zeros((len(shape), *result_shape), int)
    for k, axis in enumerate(indexed):
        positions[axis] += indices[(*batch, k)].astype(int)
    for axis, i in zip(operand_batch, indices_batch, strict=True):
        positions[axis] += batch[i]
    kept = [axis for axis in range(len(shape)) if axis not in (*dropped, *operand_batch)]
    for axis, i in zip(kept, window_axes, strict=True):
        positions[axis] += grid[i]
    if np.any(positions.T < 0) or np.any(np.array(shape) <= positions.T):
        raise NotImplementedError("JAX knows what each mode does out of bounds.")
    return tuple(positions)


def _gather(x, indices, *, dimension_numbers, slice_sizes, **_):
    offsets, collapsed, _, batched, _ = dimension_numbers
    window = [n for i, n in enumerate(slice_sizes) if i not in (*collapsed, *batched)]
    shape = list(indices.shape[:-1])
    for axis, size in zip(offsets, window, strict=True):
        shape.insert(axis, size)
    return x[_positions(x.shape, indices, shape, dimension_numbers)]


def _scatter_add(x, indices, updates, *, dimension_numbers, **_):
    x = x.copy()
    np.add.at(x, _positions(x.shape, indices, updates.shape, dimension_numbers), updates)
    return x


def _pad(x, value, *, padding_config):
    if any(min(low, high) < 0 or interior for low, high, interior in padding_config):
        raise NotImplementedError("NumPy only adds padding, and only at the ends.")
    return np.pad(x, [sides[:2] for sides in padding_config], constant_values=value)


def _entrywise(function):
    return lambda *operands, **_: function(*operands)


def _reduction(function):
    return lambda x, *, axes, **_: function(x, tuple(axes))


_ENTRYWISE = {
    **{name: getattr(np, name) for name in ("abs", "cos", "exp", "log", "log1p", "sign", "sin")},
    **{name: getattr(np, name) for name in ("sqrt", "square", "tanh")},
    **dict.fromkeys(("copy", "name", "stop_gradient"), np.asarray),
    "add": np.add,
    "add_any": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": lambda x, y: x / y,  # The cast to an integer result rounds towards zero, as XLA does.
    "rem": np.fmod,
    "neg": np.negative,
    "max": np.maximum,
    "min": np.minimum,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "not": np.invert,
    "is_finite": np.isfinite,
    "one_minus_square": lambda x: 1 - x**2,
    "rsqrt": lambda x: x**-0.5,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases),
}
_RULES = {
    **{name: _entrywise(function) for name, function in _ENTRYWISE.items()},
    "reduce_sum": _reduction(np.sum),
    "reduce_max": _reduction(np.max),
    "reduce_and": _reduction(np.all),
    "reduce_or": _reduction(np.any),
    "convert_element_type": lambda x, *, new_dtype, **_: x if new_dtype.kind == "c" else x.real,
    "cumsum": lambda x, *, axis, reverse: (
        np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
    ),
    "broadcast_in_dim": _broadcast,
    "dot_general": _dot,
    "dynamic_update_slice": _update_slice,
    "dynamic_slice": lambda x, *starts, slice_sizes: x[_window(x.shape, slice_sizes, starts)],
    "slice": lambda x, *, start_indices, limit_indices, strides: x[
        tuple(map(slice, start_indices, limit_indices, strides or [1] * x.ndim))
    ],
    "integer_pow": lambda x, *, y: x**y,
    "iota": lambda *, shape, dimension, **_: np.indices(shape)[dimension],
    "reshape": lambda x, *, new_sizes, dimensions, **_: (
        x if dimensions is None else x.transpose(dimensions)
    ).reshape(new_sizes),
    "squeeze": lambda x, *, dimensions: x.squeeze(tuple(dimensions)),
    "transpose": lambda x, *, permutation: x.transpose(permutation),
    "concatenate": lambda *xs, dimension: np.concatenate(xs, dimension),
    "stack": lambda *xs, axis: np.stack(xs, axis),
    "unstack": lambda x, *, axis: list(np.moveaxis(x, axis, 0)),
    "split": lambda x, *, sizes, axis: np.split(x, np.cumsum(sizes)[:-1], axis),
    "rev": lambda x, *, dimensions: np.flip(x, dimensions),
    "gather": _gather,
    "scatter-add": _scatter_add,
    "pad": _pad,
}
_CALLS = ("jit", "remat2", "closed_call", "eval_jaxpr", "xla_metadata_call")
_CALLS += ("custom_jvp_call", "custom_vjp_call")


def _scan(operands, equation):
    params = equation.params
    if "num_consts" in params:
        fixed, carried = params["num_consts"], params["num_carry"]
    else:  # JAX 0.11 and later.
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    carry, xs = operands[fixed : fixed + carried], operands[fixed + carried :]
    ys = [np.zeros(y.aval.shape, y.aval.dtype) for y in equation.outvars[carried:]]
    for i in range(params["length"])[:: -1 if params["reverse"] else 1]:
        results = _evaluate(params["jaxpr"], [*operands[:fixed], *carry, *(x[i] for x in xs)])
        carry = results[:carried]
        for y, result in zip(ys, results[carried:], strict=True):
            y[i] = result
    return [*carry, *ys]


def _while(operands, params):
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    carry = operands[second:]
    while _evaluate(params["cond_jaxpr"], [*operands[:first], *carry])[0]:
        carry = _evaluate(params["body_jaxpr"], [*operands[first:second], *carry])
    return carry


def _apply(equation, operands):
    primitive, params = equation.primitive, equation.params
    name = primitive.name
    if name in _CALLS:
        return _evaluate(params["jaxpr" if "jaxpr" in params else "call_jaxpr"], operands)
    if name == "cond":
        return _evaluate(params["branches"][int(operands[0])], operands[1:])
    if name == "while" and not params["cond_jaxpr"].out_avals[0].shape:
        return _while(operands, params)
    if all(isinstance(x.aval.dtype, np.dtype) for x in (*equation.invars, *equation.outvars)):
        if name == "scan":
            return _scan(operands, equation)
        if name in _RULES:
            with contextlib.suppress(NotImplementedError):
                results = _RULES[name](*operands, **params)
                return results if primitive.multiple_results else [results]

    def bind(*operands):
        with equation.ctx.manager:
            results = primitive.bind(*operands, **primitive.get_bind_params(params))
        return list(results) if primitive.multiple_results else [results]

    return (jax.jit(bind) if name == "shard_map" else bind)(*operands)


def _typed(value, variable):
    dtype = variable.aval.dtype
    return np.asarray(value).astype(dtype) if isinstance(dtype, np.dtype) else value


def _evaluate(closed, operands):
    jaxpr = getattr(closed, "jaxpr", closed)
    inputs = [*getattr(closed, "consts", ()), *operands]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

    def read(atom):
        return _typed(atom.val if isinstance(atom, core.Literal) else values[atom], atom)

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(atom) for atom in equation.invars])
        values.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def interpret(fn, *args):
    """Gives what `jax.jit(fn)(*args)` does. JAX runs the primitives that have no rule here."""
    jaxpr, shapes = jax.make_jaxpr(fn, return_shape=True)(*args)
    with np.errstate(all="ignore"):
        results = _evaluate(jaxpr, jax.tree.leaves(args))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
