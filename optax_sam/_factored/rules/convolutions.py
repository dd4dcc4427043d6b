"""Convolutions as products of patches.

That gives a kernel's gradient its factors. It also spares the CPU the slow grouped convolution
that `vmap` makes when each example has a kernel of its own.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam._base import hardware
from optax_sam._factored import products
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Value
from optax_sam._factored.rules.matrices import multiply_matrices, precision_of_factors
from optax_sam._factored.rules.shapes import transpose
from optax_sam._factored.rules.site import Site, rule

# Patches repeat each entry of the input, so large kernels on large images are left alone.
_MOST_COPIES = 64


class _Axis(NamedTuple):
    """Place `j` of patch `i` holds pixel `(i * step + j * offset - padding) / gap`, or zero."""

    patches: int
    step: int
    places: int
    offset: int
    padding: int
    gap: int


@jax.custom_jvp
def _stored(x: jax.Array) -> jax.Array:
    if jax.__version_info__ >= (0, 12) or not hardware.is_cpu():
        return jax.lax.optimization_barrier(x)
    # Older XLA fuses across a barrier, but not across a loop, even one that never runs.
    start = jax.lax.optimization_barrier(False), x
    return jax.lax.while_loop(lambda state: state[0], lambda state: (False, -state[1]), start)[1]


_stored.defjvp(lambda primals, tangents: (_stored(*primals), tangents[0]))


@functools.partial(jax.jit, static_argnums=1)
def _gather(image: jax.Array, axes: tuple[_Axis, ...]) -> jax.Array:
    """Cuts an image `(outer, *pixels, inner)` into patches `(outer, *patches, *places, inner)`.

    A CPU runs this as one pass, several times as fast as slices of a padded image.
    """
    rows, inside = jnp.zeros((1, 1) * len(axes), jnp.int32), jnp.ones((1, 1) * len(axes), bool)
    for i, (axis, size) in enumerate(zip(axes, image.shape[1:-1], strict=True)):
        starts = axis.step * np.arange(axis.patches)[:, None] - axis.padding
        pixels, remainder = np.divmod(starts + axis.offset * np.arange(axis.places), axis.gap)
        others = tuple(a for a in range(rows.ndim) if a % len(axes) != i)
        rows = rows * size + np.expand_dims(pixels.clip(0, size - 1), others).astype(np.int32)
        inside &= np.expand_dims((remainder == 0) & (pixels >= 0) & (pixels < size), others)
    # Without `_stored`, XLA would compute each entry anew for every patch that holds it.
    flat = _stored(image.reshape(len(image), -1, image.shape[-1]))
    found = flat.at[:, rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
    return jnp.where(inside[None, ..., None], found, jnp.zeros((), image.dtype))


def _patches(site: Site, image: jax.Array, window: list[int]) -> tuple[jax.Array, list[list[int]]]:
    """Returns the patches, and where their axes `[batch, *outputs]` and `[feature, *taps]` lie."""
    params = site.params
    (batch, feature, *spatial), _, (_, _, *out_axes) = params["dimension_numbers"]
    outputs = [site.shape[axis] for axis in out_axes]
    if not image.size * math.prod(window) * math.prod(site.shape):
        raise Unfactorable("it is empty")
    if math.prod(window + outputs) > _MOST_COPIES * math.prod(image.shape[a] for a in spatial):
        raise Unfactorable("its convolution has a large kernel")
    # In a kernel's gradient, outputs and taps swap roles, and so do batch and feature. Swapping
    # them back gives the patches of the forward pass.
    swaps = site.equation.outvars[0] in site.scope.gradients
    taps = zip(window, params["rhs_dilation"], strict=True)
    places = zip(outputs, params["window_strides"], strict=True)
    sides = (taps, places) if swaps else (places, taps)
    axes = tuple(
        _Axis(first[0], first[1], second[0], second[1], low, gap)
        for first, second, (low, _), gap in zip(
            *sides, params["padding"], params["lhs_dilation"], strict=True
        )
    )
    order = (feature, *spatial, batch) if swaps else (batch, *spatial, feature)
    patches = _gather(image.transpose(order), axes)
    outer = list(range(len(spatial) + 1))
    inner = [patches.ndim - 1, *range(len(outer), patches.ndim - 1)]
    return patches, [inner, outer] if swaps else [outer, inner]


def _multiply(patches: jax.Array, kernel: jax.Array, dimensions: Any, site: Site) -> jax.Array:
    """Multiplies patches and kernel, in the order in which XLA need not transpose the patches."""
    dot = functools.partial(jax.lax.dot_general, preferred_element_type=site.dtype)
    (summed, of_kernel), precision = dimensions[0], site.params["precision"]
    if patches.ndim - 1 in summed:
        return dot(patches, kernel, dimensions, precision)
    precision = precision[::-1] if isinstance(precision, tuple) else precision
    product = dot(kernel, patches, ((of_kernel, summed), ((), ())), precision)
    return jnp.moveaxis(jax.lax.optimization_barrier(product), 0, -1)


@rule("conv_general_dilated")
def _convolve(site: Site, image: Value, kernel: Value) -> Value | jax.Array:
    params = site.params
    if params["feature_group_count"] != 1 or params["batch_group_count"] != 1:
        raise Unfactorable("its convolution is grouped")
    if not isinstance(image, Dense):
        raise site.needs_dense()
    if isinstance(kernel, Dense) and not kernel.varies:
        raise Unfactorable("")
    _, (_, *kernel_axes), out_axes = params["dimension_numbers"]
    window = [kernel.shape[axis] for axis in kernel_axes[1:]]
    patches, (kept, summed) = _patches(site, jnp.asarray(image.array), window)
    pairs = sorted(zip(summed, kernel_axes, strict=True))
    dimensions = (tuple(zip(*pairs, strict=True)), ((), ()))
    # The product's axes are the patches' kept ones, in their order, and then the features.
    source = {out_axes[1]: len(kept)}
    for axis, target in zip(kept, (out_axes[0], *out_axes[2:]), strict=True):
        source[target] = sorted(kept).index(axis)
    order = [source[axis] for axis in range(len(source))]

    if isinstance(kernel, Lazy):
        how = products.Contraction(dimensions, False, precision_of_factors(site)[0])
        return products.contract(
            kernel,
            patches,
            how,
            site.dtype,
            lambda x: site.run(image.array, x),
            lambda x: x.transpose(order),
        )
    assert isinstance(kernel, Dense)
    try:
        product = multiply_matrices(site, Dense(patches, True), kernel, dimensions, None)
    except Unfactorable as refusal:
        if not hardware.is_cpu():
            raise
        out = _multiply(patches, jnp.asarray(kernel.array), dimensions, site).transpose(order)
        return Dense(out, varies=True, why=str(refusal))
    assert isinstance(product, Lazy)
    return transpose(product, order)
