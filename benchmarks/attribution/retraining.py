"""The trained model, and the outcomes of training on random halves. Both are kept on disk."""

import functools
import pickle

import jax
import numpy as np
import optax
from tqdm import trange

from .tasks import rows


def cached(path, compute):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(".partial")
        partial.write_bytes(pickle.dumps(jax.device_get(compute())))
        partial.replace(path)
    return pickle.loads(path.read_bytes())


def train(task, data, seed):
    first, shuffling, dropout = jax.random.split(jax.random.key(seed), 3)
    steps = len(data["y"]) // task.batch_size
    orders = jax.vmap(lambda key: jax.random.permutation(key, len(data["y"])))(
        jax.random.split(shuffling, task.epochs)
    )
    orders = orders[:, : steps * task.batch_size].reshape(-1, task.batch_size)

    def step(carry, inputs):
        (params, state), (chosen, key) = carry, inputs
        grads = jax.grad(task.loss_fn)(params, rows(data, chosen), key)
        updates, state = task.optimizer.update(grads, state, params)
        return (optax.apply_updates(params, updates), state), None

    params = task.init(first)
    inputs = orders, jax.random.split(dropout, len(orders))
    return jax.lax.scan(step, (params, task.optimizer.init(params)), inputs)[0][0]


def model(task, folder, seed=0):
    compiled = jax.jit(functools.partial(train, task))
    return cached(folder / f"model{seed}.pickle", lambda: compiled(task.train, seed))


def query_losses(task, params):
    return jax.vmap(lambda query: task.loss_fn(params, rows(query, None)))(task.queries)


def outcomes(task, folder):
    """Which examples each subset holds, and the queries' mean losses after training on it."""
    size, rng = len(task.train["y"]), np.random.default_rng(0)
    subsets = np.array([rng.permutation(size) < size // 2 for _ in range(task.subsets)])

    @jax.jit
    def outcome(data, seeds):
        return jax.lax.map(lambda seed: query_losses(task, train(task, data, seed)), seeds).mean(0)

    results = []
    for i in trange(task.subsets, desc="Retraining", leave=False, disable=None):
        seeds = 1000 + i * task.runs + np.arange(task.runs)
        compute = functools.partial(outcome, rows(task.train, subsets[i]), seeds)
        results.append(cached(folder / f"outcome{i}.pickle", compute))
    return subsets, np.array(results)
