"""Whole training steps: SAM against its two-gradient limit, and the cheap methods against Adam."""

import jax
import optax
from speed import timing
from speed.timing import MODELS, WORKLOADS, against, ratio, rough

import optax_sam


def adam_step(params, batch, gradient, steps=1):
    tx = optax.adam(1e-3)

    def update(params, state, batch):
        loss, grads = gradient(params, batch)
        return *tx.update(grads, state, params), loss

    return timing.training(tx, update, params, batch, steps)


def library_step(method, loss_fn, params, batch, *, own_gradient, steps=1):
    tx = optax.chain(method, optax.adam(1e-3))

    def update(params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch) if own_gradient else (None, None)
        updates, state = tx.update(grads, state, params, value_fn=loss_fn, batch=batch)
        return updates, state, loss if own_gradient else optax_sam.get_info(state).loss

    return timing.training(tx, update, params, batch, steps)


def hand_written_step(loss_fn, params, batch):
    def gradient(params, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        ascended = optax.tree.add_scale(params, 0.05 / optax.tree.norm(grads), grads)
        return loss, jax.grad(loss_fn)(ascended, batch)

    return adam_step(params, batch, gradient)


def _contrib(loss_fn, params, batch):
    adversary = optax.chain(optax.contrib.normalize(), optax.sgd(0.05))
    tx = optax.contrib.sam(optax.adam(1e-3), adversary, sync_period=2, opaque_mode=True)

    def update(params, state, batch):
        loss, grads = jax.value_and_grad(loss_fn)(params, batch)
        grad_fn = jax.grad(lambda params, _: loss_fn(params, batch))
        return *tx.update(grads, state, params, grad_fn=grad_fn), loss

    return timing.training(tx, update, params, batch)


def _momentum_by_hand(loss_fn, params, batch, steps):
    """Momentum-SAM without any guard: the least that the method can cost."""
    velocity, adam = optax.trace(0.9), optax.adam(1e-3)

    def update(params, state, batch):
        v = state[0].trace
        ascended = optax.tree.add_scale(params, -0.3 / (optax.tree.norm(v) + 1e-12), v)
        loss, grads = jax.value_and_grad(loss_fn)(ascended, batch)
        updates, adam_state = adam.update(grads, state[1], params)
        return updates, (velocity.update(grads, state[0])[1], adam_state), loss

    return timing.training(optax.chain(velocity, adam), update, params, batch, steps)


def sam_step(models, seconds):
    row = timing.table(
        "A `chain(sam, adam)` step",
        *("Model", "Ours (ms)", "By hand (ms)", "`optax.contrib.sam` (ms)", "Ours / faster"),
        "Extra temporary memory (parameter copies)",
    )
    for name in models or WORKLOADS:
        problem = MODELS[name]()
        ours = library_step(optax_sam.sam(0.05), *problem, own_gradient=True)
        peers = hand_written_step(*problem), _contrib(*problem)
        timing.race([ours, *peers], 2 * seconds)
        copy = sum(x.nbytes for x in jax.tree.leaves(problem[1])) / 2**20
        extra = (ours.mib - min(peer.mib for peer in peers)) / copy
        times = [rough(candidate.ms) for candidate in (ours, *peers)]
        row(name, *times, against(ratio(ours, *peers), 1.05), against(extra, 1))


def cheap_methods(models, seconds):
    never = 2**30
    steps = 5  # One whole period of look_sam, so that a timed call gives its average cost.
    methods = {
        "`momentum_sam`": (optax_sam.momentum_sam(0.3, decay=0.9), 1.15),
        "`look_sam(every=5)`": (optax_sam.look_sam(0.05, alpha=0.7, every=5), 1.35),
        "`periodic_sam`, skipping": (optax_sam.periodic_sam(0.05, every=never), 1.05),
        "`late_sam`, skipping": (optax_sam.late_sam(0.05, start=never), 1.05),
    }
    row = timing.table(
        "Cheap methods / Adam, logging the loss",
        *("Model", "Adam (ms)", *methods, "Momentum-SAM by hand"),
    )
    for name in models or WORKLOADS:
        loss_fn, params, batch = MODELS[name]()
        adam = adam_step(params, batch, jax.value_and_grad(loss_fn), steps)
        ours = [
            library_step(method, loss_fn, params, batch, own_gradient=False, steps=steps)
            for method, _ in methods.values()
        ]
        by_hand = _momentum_by_hand(loss_fn, params, batch, steps)
        timing.race([adam, *ours, by_hand], 5 * seconds)
        goals = [goal for _, goal in methods.values()]
        ratios = [against(ratio(c, adam), goal) for c, goal in zip(ours, goals, strict=True)]
        row(name, rough(adam.ms / steps), *ratios, rough(ratio(by_hand, adam)))
