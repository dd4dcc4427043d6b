"""One training run of a task."""

import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import optax_sam

SCORED_AT_ONCE = 200


def learning_rates(peak, steps, warm_up):
    """Half a cosine down to zero, which a share `warm_up` of the steps rises to meet."""
    step = np.arange(steps, dtype=np.float32)
    rise = np.minimum(1, (step + 1) / max(1, warm_up * steps))
    return (peak * rise * np.cos(step / steps * np.pi / 2) ** 2).astype(np.float32)


class Trainer:
    """Compiles a step once for each method: the learning rate and the method's value are traced.

    A method is None for the base optimizer alone, or a function from a value to a SAM method.
    """

    def __init__(self, task, data):
        self.task, self.data = task, data
        self._train = jax.device_put(data.train)
        self._compiled = {}
        self._graph, *self.shapes = jax.eval_shape(self._new_model, 0)

    def _new_model(self, seed):
        model = self.task.model(self.data.pretrained, nnx.Rngs(jax.random.key(seed)))
        return nnx.split(model, self.task.trained, nnx.BatchStat, ...)

    @functools.cached_property
    def _start(self):
        # Under jit, pretrained arrays would be compiled in as constants.
        start = functools.cache(
            jax.jit(self._new_model) if self.data.pretrained is None else self._new_model
        )
        return lambda seed: jax.tree.map(jnp.copy, start(seed)[1:])

    def _loss(self, params, batch, statistics, frozen, key):
        model = nnx.merge(self._graph, params, statistics, frozen, copy=True)
        outputs = model(batch.inputs, nnx.Rngs(dropout=key))
        return self.task.objective.loss(outputs, batch.targets), nnx.state(model, nnx.BatchStat)

    def _step(self, method, carry, frozen, train, rows, learning_rate, value):
        params, statistics, base_state, sam_state, key = carry
        key, step_key = jax.random.split(key)
        arguments = params, jax.tree.map(lambda x: x[rows], train), statistics, frozen, step_key
        if method is None:
            grads, statistics = jax.grad(self._loss, has_aux=True)(*arguments)
        elif method is optax_sam.sam:
            grads, statistics = optax_sam.sam_grad(self._loss, value, has_aux=True)(*arguments)
        else:
            grad_fn = optax_sam.stateful_value_and_grad(self._loss, method(value), has_aux=True)
            (_, statistics), grads, sam_state = grad_fn(sam_state, *arguments)
        updates, base_state = self.task.optimizer(learning_rate).update(grads, base_state, params)
        return optax.apply_updates(params, updates), statistics, base_state, sam_state, key

    @functools.partial(jax.jit, static_argnums=0)
    def _score_of_chunk(self, variables, examples):
        outputs = nnx.merge(self._graph, *variables)(examples.inputs)
        return self.task.objective.score(outputs, examples.targets)

    def _score(self, variables, examples):
        count, total = len(examples.targets), 0.0
        for start in range(0, count, SCORED_AT_ONCE):
            chunk = type(examples)(*(x[start : start + SCORED_AT_ONCE] for x in examples))
            total += float(self._score_of_chunk(variables, chunk)) * len(chunk.targets)
        return total / count

    def _batches(self, epochs, seed):
        rng, count = np.random.default_rng(seed), len(self.data.train.targets)
        used = count - count % self.task.batch_size
        order = np.concatenate([rng.permutation(count)[:used] for _ in range(epochs)])
        return order.astype(np.int32).reshape(-1, self.task.batch_size)

    def run(self, method, value, learning_rate, epochs, seed, warm_up=0.05, patience=None):
        """The scores at the point of the run that the validation data likes best.

        The run ends early if `patience` validations in a row bring no better one.
        """
        params, statistics, frozen = self._start(seed)
        has_state = method not in (None, optax_sam.sam)
        states = (
            self.task.optimizer(0.0).init(params),
            method(value).init(params) if has_state else (),
        )
        carry = params, statistics, *jax.tree.map(jnp.copy, states), jax.random.key(seed)
        batches = self._batches(epochs, seed)
        rates = learning_rates(learning_rate, len(batches), warm_up)
        if method not in self._compiled:
            step = jax.jit(functools.partial(self._step, method), donate_argnums=0)
            lowered = step.lower(carry, frozen, self._train, batches[0], rates[0], value)
            self._compiled[method] = lowered.compile()
        step, sign = self._compiled[method], self.task.objective.sign

        seconds, curve, radii, best = 0.0, [], [], None
        validations = self.task.validations * epochs // self.task.epochs
        for stretch in np.array_split(np.arange(len(batches)), validations):
            began = time.process_time()
            for i in stretch:
                carry = step(carry, frozen, self._train, batches[i], rates[i], value)
            jax.block_until_ready(carry)
            seconds += time.process_time() - began
            curve.append(self._score((*carry[:2], frozen), self.data.validation))
            if has_state:
                radii.append(float(optax_sam.get_info(carry[3]).rho))
            if best is None or sign * curve[-1] >= sign * best[0]:
                best = curve[-1], (i + 1) / len(batches) * epochs, jax.tree.map(np.array, carry[:2])
            if len(curve) - 1 - np.argmax(sign * np.array(curve)) == patience:
                break
        validation, epoch, variables = best
        return {
            "validation": validation,
            "test": self._score((*variables, frozen), self.data.test),
            "epoch": float(epoch),
            "cpu_seconds": seconds,
            "validation_curve": curve,
            "radii": radii,
        }
