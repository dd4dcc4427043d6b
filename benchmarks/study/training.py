"""One training run of a task."""

import functools
import itertools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optax_sam

from .files import Run

SCORED_AT_ONCE = 500


class _Carry(NamedTuple):
    params: Any
    statistics: Any
    base: Any  # The state of the base optimizer...
    sam: Any  # ...and of the method.
    rho: jax.Array
    ascents: jax.Array
    key: jax.Array


class Trainer:
    """Compiles a step once for each method: the learning rate and the method's value are traced."""

    def __init__(self, task, data):
        self.task, self.data = task, data
        self._compiled = {}
        self._graph, *self.shapes = jax.eval_shape(self._new_model, 0)

    def _new_model(self, seed):
        model = self.task.model(self.data.pretrained, nnx.Rngs(jax.random.key(seed)))
        return nnx.split(model, self.task.trained, nnx.BatchStat, ...)

    @functools.cached_property
    def _start(self):
        # Under jit, pretrained arrays would be compiled in as constants.
        return jax.jit(self._new_model) if self.data.pretrained is None else self._new_model

    def _loss(self, params, batch, statistics, frozen, key):
        model = nnx.merge(self._graph, params, statistics, frozen, copy=True)
        loss = self.task.objective.loss(model(batch.inputs, nnx.Rngs(dropout=key)), batch.targets)
        if self.task.penalty:
            loss += self.task.penalty * optax.tree.norm(params, squared=True)
        return loss, nnx.state(model, nnx.BatchStat)

    def _gradient(self, method, value, state, arguments, news):
        """The gradient, the batch statistics, the method's state and the radius that it used."""
        if method.build is None:
            return *jax.grad(self._loss, has_aux=True)(*arguments), state, jnp.zeros(())
        grad_fn = optax_sam.stateful_value_and_grad(self._loss, method.build(value), has_aux=True)
        (_, statistics), grads, state = grad_fn(state, *arguments, **news)
        return grads, statistics, state, optax_sam.get_info(state).rho

    def _step(self, method, carry, frozen, train, rows, learning_rate, value, news):
        key, step_key = jax.random.split(carry.key)
        batch = jax.tree.map(lambda x: x[rows], train)
        arguments = carry.params, batch, carry.statistics, frozen, step_key
        grads, statistics, sam, rho = self._gradient(method, value, carry.sam, arguments, news)
        updates, base = self.task.optimizer(learning_rate).update(grads, carry.base, carry.params)
        params = optax.apply_updates(carry.params, updates)
        return _Carry(params, statistics, base, sam, rho, carry.ascents + (rho > 0), key)

    def _steps(self, method, structure):
        """A function that takes the steps from `start` to `stop`, on a flat list of arrays.

        Taking NNX's trees apart costs more than a small step, and so does a call from Python.
        """

        def step(i, arrays, train, batches, rates, *rest):
            carry, frozen = structure.unflatten(arrays)
            carry = self._step(method, carry, frozen, train, batches[i], rates[i], *rest)
            return jax.tree.leaves((carry, frozen))

        def in_xla(start, stop, arrays, *inputs):
            return jax.lax.fori_loop(start, stop, lambda i, x: step(i, x, *inputs), arrays)

        def in_python(start, stop, arrays, *inputs, step=jax.jit(step, donate_argnums=1)):  # noqa: B008
            for i in range(start, stop):
                arrays = step(i, arrays, *inputs)
            return arrays

        return jax.jit(in_xla, donate_argnums=2) if self.task.loops_in_xla else in_python

    @functools.partial(jax.jit, static_argnums=0)
    def _scores_of_chunk(self, variables, examples):
        outputs, objective = (
            nnx.merge(self._graph, *variables)(examples.inputs),
            self.task.objective,
        )
        return jnp.stack([f(outputs, examples.targets) for f in (objective.loss, objective.score)])

    def _loss_and_score(self, variables, examples):
        count = len(examples.targets)
        starts = np.arange(0, count, SCORED_AT_ONCE)
        chunks = (jax.tree.map(lambda x, i=i: x[i : i + SCORED_AT_ONCE], examples) for i in starts)
        means = [np.asarray(self._scores_of_chunk(variables, chunk)) for chunk in chunks]
        return np.average(means, axis=0, weights=np.diff([*starts, count])).tolist()

    def batches(self, count, seed):
        rng, used = np.random.default_rng(seed), count - count % self.task.batch_size
        order = np.concatenate([rng.permutation(count)[:used] for _ in range(self.task.epochs)])
        return order.astype(np.int32).reshape(-1, self.task.batch_size)

    def run(self, method, value, learning_rate, seed):
        """A seed fixes the first parameters, the batches and the dropout, whatever the method."""
        task, data = self.task, self.data
        _, params, statistics, frozen = self._start(seed)
        base = task.optimizer(0.0).init(params)
        sam = method.build(value).init(params) if method.build else ()
        counters = jnp.zeros(()), jnp.zeros((), int), jax.random.key(seed)
        carry = _Carry(params, statistics, base, sam, *counters)
        arrays, structure = jax.tree.flatten(jax.tree.map(jnp.copy, (carry, frozen)))
        if method not in self._compiled:
            self._compiled[method] = self._steps(method, structure)
        batches = self.batches(len(data.train.targets), seed)
        steps = len(batches)
        rates = (learning_rate * task.schedule(np.arange(steps), steps)).astype(np.float32)
        inputs = jax.device_put((data.train, batches, rates, value))

        began, loss, radii, best = time.process_time(), np.nan, [], None
        ends = [steps * i // task.validations for i in range(task.validations + 1)]
        for start, stop in itertools.pairwise(ends):
            news = {"validation_loss": jnp.float32(loss)} if method.steered else {}
            arrays = self._compiled[method](start, stop, arrays, *inputs, news)
            carry, frozen = structure.unflatten(arrays)
            variables = carry.params, carry.statistics
            loss, score = self._loss_and_score((*variables, frozen), data.validation)
            radii.append(float(carry.rho))
            if is_best := best is None or task.objective.sign * (score - best[0]) >= 0:
                best = score, jax.tree.map(np.array, variables)

        test = self._loss_and_score((*variables, frozen), data.test)[1]
        best_test = test if is_best else self._loss_and_score((*best[1], frozen), data.test)[1]
        seconds = time.process_time() - began
        return Run(score, test, best[0], best_test, int(carry.ascents) / steps, max(radii), seconds)
