"""The fitted inverse curvature, as a function of a gradient.

A pickled `Fisher` names this module, `Basis` and `Preconditioner`, so they cannot move.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from optax_sam.attribution._layout import Layout
from optax_sam.attribution._model import Arrays

# Whitening cancels many digits, and by default an accelerator keeps only three.
_dot = functools.partial(jnp.matmul, precision="highest")


class Basis(NamedTuple):
    """One leaf's coordinates. Each side, `left` or `right`, is a stack of matrices whose columns
    are the new axes, None for no rotation, or a 2-D array of the row or column indices to keep."""

    layout: Layout
    left: Any
    right: Any

    def coordinates(self, leaf: jax.Array) -> jax.Array:
        x = self.layout.matrices(leaf)
        if self.left is not None and self.left.ndim == 3:
            x = self.left.mT @ x
        if self.right is not None and self.right.ndim == 3:
            x = x @ self.right
        for axis, side in ((1, self.left), (2, self.right)):
            if side is not None and side.ndim == 2:
                x = jnp.take_along_axis(x, jnp.expand_dims(side, 3 - axis), axis)
        return x

    def leaf(self, x: jax.Array) -> jax.Array:
        x = x if self.left is None else self.left @ x
        return self.layout.leaf(x if self.right is None else x @ self.right.mT)


def coordinates(bases: dict[str, Basis], grads: Arrays) -> Arrays:
    return {name: basis.coordinates(grads[name]) for name, basis in bases.items()}


def flat(arrays: Arrays) -> jax.Array:
    return jnp.concatenate([arrays[name].ravel() for name in sorted(arrays)])


def offsets(arrays: Arrays) -> dict[str, int]:
    """Where each array starts in `flat(arrays)`."""
    names = sorted(arrays)
    return dict(zip(names, np.cumsum([0, *(arrays[n].size for n in names)]).tolist(), strict=False))


def unflat(vector: Any, like: Arrays) -> Arrays:
    """The inverse of `flat`. A stack of vectors gives arrays with a leading axis."""
    return {
        name: vector[..., start : start + like[name].size].reshape(
            vector.shape[:-1] + like[name].shape
        )
        for name, start in offsets(like).items()
    }


def largest(arrays: Arrays, count: int) -> np.ndarray:
    """The positions in `flat(arrays)` of its largest entries, in rising order."""
    positions, values = [], []
    for name, start in offsets(arrays).items():
        x = arrays[name].ravel()
        own = np.argpartition(x, -min(count, x.size))[-count:]
        positions.append(start + own)
        values.append(x[own])
    return np.sort(np.concatenate(positions)[np.argsort(np.concatenate(values))[-count:]])


class Preconditioner(NamedTuple):
    """Whitens the `joint` coordinates together, by `mixing`, and each of the others alone."""

    bases: dict[str, Basis]
    gains: Arrays  # One over each coordinate's damped deviation, and 0 for the joint ones.
    joint: Any  # The positions, in `flat` order, of the coordinates that keep their correlations.
    mixing: Any  # The matrix that whitens the joint coordinates.

    def squared_norm(self, grads: Arrays) -> jax.Array:
        z = coordinates(self.bases, grads)
        alone = sum(jnp.sum((x * self.gains[name]) ** 2) for name, x in z.items())
        return alone + jnp.sum(_dot(self.mixing, flat(z)[self.joint]) ** 2)

    def apply(self, grads: Arrays) -> Arrays:
        z = coordinates(self.bases, grads)
        together = _dot(_dot(self.mixing, flat(z)[self.joint]), self.mixing)
        alone = {name: x * self.gains[name] * self.gains[name] for name, x in z.items()}
        y = flat(alone).at[self.joint].set(together)
        return {name: self.bases[name].leaf(x) for name, x in unflat(y, z).items()}


precondition = jax.jit(Preconditioner.apply)


class Projection(NamedTuple):
    """Shortens a gradient to the few numbers that an index keeps."""

    bases: dict[str, Basis]  # Each gives a small block of its leaf's coordinates.
    positions: Any  # Where the chosen coordinates are in the flattened blocks.
    matrix: np.ndarray  # Maps the chosen coordinates to a row of the index.
