"""Small problems for attribution, and its definition in dense float64."""

import jax
import jax.numpy as jnp
import numpy as np


def assert_close(actual, expected, tolerance=1e-3):
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.nanmax(np.abs(expected)))


def assert_refits(scores, changes, least=0.98):
    """Query by query, the scores must follow the changes after refitting, and have their size."""
    correlations = [np.corrcoef(x, y)[0, 1] for x, y in zip(scores.T, changes.T, strict=True)]
    sizes = np.linalg.norm(scores, axis=0) / np.linalg.norm(changes, axis=0)
    correlation, size = np.median(correlations), np.median(sizes)
    assert correlation > least and 0.8 < size < 1.2, f"{correlation=:.3f}, {size=:.3f}"


def rows(batch, chosen):
    return jax.tree.map(lambda x: x[chosen], batch)


def cut(batch, size):
    count = len(jax.tree.leaves(batch)[0])
    return [rows(batch, slice(i, i + size)) for i in range(0, count, size)]


def squares(params, batch):
    return jnp.mean((batch["x"] @ params["w"] + params["b"] - batch["y"]) ** 2)


def least_squares(batch, weights=None):
    x = np.c_[batch["x"], np.ones(len(batch["x"]))].astype(float)
    root = np.sqrt(np.ones(len(x)) if weights is None else weights)
    solution = np.linalg.lstsq(x * root[:, None], batch["y"] * root)[0]
    return {"w": solution[:-1], "b": solution[-1]}


def regression(size=40, features=4, queries=3):
    """The best parameters, the training set and the queries. The features are correlated."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(size + queries, features)) + rng.normal(1, 1.5, (size + queries, 1))
    data = {"x": x, "y": x @ rng.normal(size=features) + 3 * rng.normal(size=len(x))}
    train = rows(data, np.s_[:size])
    return least_squares(train), train, rows(data, np.s_[size:])


def gradients(fn, params, batch):
    """Each example's gradient, or its Jacobian if `fn` gives a row of losses."""
    jacobian = jax.jit(jax.jacrev(fn))
    return [jax.device_get(jacobian(params, example)) for example in cut(batch, 1)]


def whitener(grads, weights, as_matrices, joint, max_side=4096, table=None):
    """The function that whitens a gradient. `as_matrices` lists a gradient's matrices.

    It holds for no more examples than parameters.
    """
    norms = [np.sqrt(sum(np.sum(g**2) for g in as_matrices(grad))) for grad in grads]
    shares = weights / weights.sum() / norms
    stacks = [np.array(stack, float) for stack in zip(*map(as_matrices, grads), strict=True)]
    bases, variances, expected = [], [], []
    for g in stacks:
        sides = np.einsum("i,iab,icb->ac", shares, g, g), np.einsum("i,iab,iac->bc", shares, g, g)
        (a, left), (b, right) = (
            np.linalg.eigh(x) if len(x) <= max_side else (np.zeros(len(x)), np.eye(len(x)))
            for x in sides
        )
        bases.append((left, right))
        variances.append(np.tensordot(shares, (left.T @ g @ right) ** 2, 1).ravel())
        expected.append(np.outer(a, b).ravel() / np.trace(sides[0]))

    def units(parts):
        floor = 1e-6 * np.concatenate(parts).mean()
        return np.concatenate([np.full(len(x), x.mean() + floor) for x in parts])

    def rotated(grad):
        pairs = zip(as_matrices(grad), bases, strict=True)
        return np.concatenate([(left.T @ g @ right).ravel() for g, (left, right) in pairs])

    damping = np.concatenate(
        [[0.01 if i == table else 0.1] * len(x) for i, x in enumerate(variances)]
    )
    curvature = np.diag(np.concatenate(variances) + damping * units(variances))
    top = np.argsort(-np.concatenate(expected) / units(expected))[:joint]
    z = np.array([rotated(grad)[top] for grad in grads])
    covariance = (z.T * shares) @ z
    ratio = np.sum(np.diag(covariance) / curvature[top, top]) / len(grads)
    covariance /= 1 + ratio + 20 * ratio**2
    curvature[np.ix_(top, top)] += covariance - np.diag(np.diag(covariance))
    root = np.linalg.cholesky(curvature)
    return lambda grad: np.linalg.solve(root, rotated(grad))
