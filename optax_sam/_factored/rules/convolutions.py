"""Convolutions as products of patches.

That gives a kernel's gradient its factors. It also spares the CPU the slow grouped convolution
that `vmap` makes when each piece has a kernel of its own.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp

from optax_sam._base import hardware
from optax_sam._factored import lazy, products
from optax_sam._factored.layout import Unfactorable
from optax_sam._factored.lazy import Dense, Lazy, Value
from optax_sam._factored.rules.matrices import multiply_matrices
from optax_sam._factored.rules.shapes import transpose
from optax_sam._factored.rules.site import Site, rule

# Patches copy the input once for each slice, so large kernels on large images are left alone.
_MOST_SLICES = 64


def _patches(site: Site, image: jax.Array, window: list[int]) -> tuple[jax.Array, list[list[int]]]:
    """Every window of `image`, and the result's axes: `[batch, *outputs]`, `[feature, *taps]`."""
    params = site.params
    (batch, feature, *spatial), _, (_, _, *out_axes) = params["dimension_numbers"]
    outputs = [site.shape[axis] for axis in out_axes]
    # A kernel's gradient has few outputs and many taps; there, batch and feature swap roles too.
    few_taps = math.prod(window) <= math.prod(outputs)
    image = image.transpose((batch, *spatial, feature) if few_taps else (feature, *spatial, batch))
    edges = zip(params["padding"], params["lhs_dilation"], strict=True)
    padding = [(0, 0, 0), *((low, high, gap - 1) for (low, high), gap in edges), (0, 0, 0)]
    image = jax.lax.pad(image, jnp.zeros((), image.dtype), padding)

    taps = list(zip(window, params["rhs_dilation"], strict=True))
    places = list(zip(outputs, params["window_strides"], strict=True))
    few, many = (taps, places) if few_taps else (places, taps)
    channels = image.shape[-1]
    for axis in reversed(range(len(spatial))):
        (count, offset), (length, step) = few[axis], many[axis]
        slices = [
            jax.lax.slice_in_dim(image, start, start + (length - 1) * step + 1, step, axis + 1)
            for start in range(0, count * offset, offset)
        ]
        image = jnp.concatenate(slices, axis=-1)
    image = image.reshape(*image.shape[:-1], *(count for count, _ in few), channels)
    outer = list(range(len(spatial) + 1))
    inner = [image.ndim - 1, *range(len(outer), image.ndim - 1)]
    return image, [outer, inner] if few_taps else [inner, outer]


def _multiply(patches: jax.Array, kernel: jax.Array, dimensions: Any, site: Site) -> jax.Array:
    return jax.lax.dot_general(
        patches, kernel, dimensions, site.params["precision"], preferred_element_type=site.dtype
    )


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
    kernel_shape = kernel.shape if isinstance(kernel, Lazy) else jnp.shape(lazy.to_array(kernel))
    window = [kernel_shape[axis] for axis in kernel_axes[1:]]
    slices = min(math.prod(window), math.prod(site.shape[axis] for axis in out_axes[2:]))
    if not 0 < slices <= _MOST_SLICES or not math.prod(site.shape):
        raise Unfactorable("its convolution has a large kernel")

    patches, (kept, summed) = _patches(site, jnp.asarray(image.array), window)
    pairs = sorted(zip(summed, kernel_axes, strict=True))
    dimensions = (tuple(zip(*pairs, strict=True)), ((), ()))
    # The product's axes are the patches' kept ones, in their order, and then the features.
    source = {out_axes[1]: len(kept)}
    for axis, target in zip(kept, (out_axes[0], *out_axes[2:]), strict=True):
        source[target] = sorted(kept).index(axis)
    order = [source[axis] for axis in range(len(source))]

    if isinstance(kernel, Lazy):
        how = products.Contraction(dimensions, False, params["precision"])
        return products.contract(
            kernel, patches, how, lambda x: site.run(image.array, x), lambda x: x.transpose(order)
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
