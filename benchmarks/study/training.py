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
AVERAGED_SHARE = 0.1  # Of the steps: the span of the weights' moving average.


class _Carry(NamedTuple):
    params: Any
    average: Any  # Of the parameters.
    statistics: Any
    base: Any  # The state of the base optimizer...
    sam: Any  # ...and of the method.
    rho: jax.Array
    ascents: jax.Array
    key: jax.Array


class Trainer:
    """Compiles a step once for each method: the rates and the method's value are traced."""

    def __init__(self, task, data):
        self.task, self.data = task, data
        self._compiled = {}
        self._graph = jax.eval_shape(self._new_model, 0)[0]
        self._start = jax.jit(self._new_model)

    def _new_model(self, seed):
        model = self.task.model(nnx.Rngs(jax.random.key(seed)))
        return nnx.split(model, nnx.Param, nnx.BatchStat, ...)

    def _loss(self, params, batch, statistics, frozen, key):
        model = nnx.merge(self._graph, params, statistics, frozen, copy=True)
        loss = self.task.objective.loss(model(batch.inputs, nnx.Rngs(dropout=key)), batch.targets)
        if self.task.penalty:
            loss += self.task.penalty * optax.tree.norm(params, squared=True)
        return loss, nnx.state(model, nnx.BatchStat)

    def _gradient(self, method, value, state, arguments, latest):
        """The gradient, the batch statistics, the method's state and the radius that it used."""
        if method.build is None:
            return *jax.grad(self._loss, has_aux=True)(*arguments), state, jnp.zeros(())
        grad_fn = optax_sam.stateful_value_and_grad(self._loss, method.build(value), has_aux=True)
        (_, statistics), grads, state = grad_fn(state, *arguments, validation_loss=latest)
        return grads, statistics, state, optax_sam.get_info(state).rho

    def _step(self, method, carry, frozen, train, rows, rates, value, latest):
        learning_rate, decay, averaging = rates
        key, step_key = jax.random.split(carry.key)
        batch = jax.tree.map(lambda x: x[rows], train)
        batch = batch._replace(inputs=self.task.augment(step_key, batch.inputs))
        arguments = carry.params, batch, carry.statistics, frozen, step_key
        grads, statistics, sam, rho = self._gradient(method, value, carry.sam, arguments, latest)
        updates, base = self.task.optimizer(learning_rate).update(grads, carry.base, carry.params)
        params = optax.apply_updates(
            carry.params, optax.tree.add_scale(updates, -decay, carry.params)
        )
        average = optax.incremental_update(params, carry.average, averaging)
        return _Carry(params, average, statistics, base, sam, rho, carry.ascents + (rho > 0), key)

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

    def run(self, method, key):
        """The run's scores by key: with averaged weights too, if `key` asks or there is no SAM.

        A seed fixes the first parameters, the batches and the dropout, whatever the method.
        """
        task, data = self.task, self.data
        _, params, statistics, frozen = self._start(key.seed)
        base = task.optimizer(0.0).init(params)
        sam = method.build(key.value).init(params) if method.build else ()
        counters = jnp.zeros(()), jnp.zeros((), int), jax.random.key(key.seed)
        carry = _Carry(params, params, statistics, base, sam, *counters)
        arrays, structure = jax.tree.flatten(jax.tree.map(jnp.copy, (carry, frozen)))
        if method not in self._compiled:
            self._compiled[method] = self._steps(method, structure)
        batches = self.batches(len(data.train.targets), key.seed)
        steps = len(batches)
        factors = task.schedule(np.arange(steps), steps)
        averaging = 1 / np.minimum(np.arange(steps) + 1, max(1, AVERAGED_SHARE * steps))
        rates = np.float32([key.learning_rate * factors, key.decay / steps * factors, averaging]).T
        inputs = jax.device_put((data.train, batches, rates, key.value))

        scored = {False, key.averaged or method.build is None}
        began, loss, radii, best, last = time.process_time(), np.nan, [], {}, {}
        ends = [steps * i // task.validations for i in range(task.validations + 1)]
        for start, stop in itertools.pairwise(ends):
            arrays = self._compiled[method](start, stop, arrays, *inputs, jnp.float32(loss))
            carry, frozen = structure.unflatten(arrays)
            radii.append(float(carry.rho))
            # The weights that are trained come last, since their loss steers the radius.
            for averaged in sorted(scored, reverse=True):
                variables = carry.average if averaged else carry.params, carry.statistics, frozen
                loss, score = self._loss_and_score(variables, data.validation)
                last[averaged] = score, jax.tree.map(np.array, variables)
                if task.objective.sign * (score - best.get(averaged, [score])[0]) >= 0 or not start:
                    best[averaged] = last[averaged]

        def scores(point):
            return point[0], self._loss_and_score(point[1], data.test)[1]

        costs = int(carry.ascents) / steps, max(radii), time.process_time() - began
        return {
            key._replace(averaged=x): Run(*scores(last[x]), *scores(best[x]), *costs)
            for x in scored
        }
