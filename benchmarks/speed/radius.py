"""What the automatic radius adds to a step, and what a stride or a mask takes off it."""

import time

import jax
import real_models
from speed import timing
from speed.steps import adam_step, library_step
from speed.timing import MODELS, against, ratio, rough

import optax_sam


def step_time(models, seconds):
    methods = [optax_sam.sam(rho, ascent_stride=n) for n in (None, 4) for rho in (0.05, "auto")]
    row = timing.table(
        "A step with the automatic radius, and with `ascent_stride=4`",
        *("Model", "Adam (ms)", "SAM / Adam", "Auto / SAM", "Stride / Adam", "Both / Adam"),
    )
    for name in models or real_models.MODELS:
        loss_fn, params, batch = problem = MODELS[name]()
        adam = adam_step(params, batch, jax.value_and_grad(loss_fn))
        ours = fixed, auto, *strided = [
            library_step(m, *problem, own_gradient=False) for m in methods
        ]
        timing.race([adam, *ours], 5 * seconds)
        row(
            name,
            rough(adam.ms),
            rough(ratio(fixed, adam)),
            against(ratio(auto, fixed), 1.03),
            *(against(ratio(candidate, adam), 1.4) for candidate in strided),
        )


def _operations(fn, *args):
    return jax.jit(fn).lower(*args).compile().cost_analysis()["flops"]


def _norms_only(params):
    return jax.tree.map_with_path(lambda path, _: "Norm" in jax.tree_util.keystr(path), params)


def operations(models, seconds):
    methods = {
        "Stride": (optax_sam.sam(0.05, ascent_stride=4), 1.3),
        "Stride, automatic": (optax_sam.sam("auto", ascent_stride=4), 1.35),
        "Normalisation layers only": (optax_sam.sam(0.05, mask=_norms_only), 1.7),
    }
    row = timing.table("Operations, in gradients", "Model", *methods)
    for name in models or real_models.MODELS:
        loss_fn, params, batch = MODELS[name]()
        plain, cells = _operations(jax.grad(loss_fn), params, batch), []
        for method, goal in methods.values():
            fn = optax_sam.stateful_value_and_grad(loss_fn, method)
            count = _operations(fn, method.init(params), params, batch)
            cells.append(against(count / plain, goal, digits=2))
        row(name, *cells)


def _seconds_to_compile(method, loss_fn, params, batch):
    fn, state = optax_sam.stateful_value_and_grad(loss_fn, method), method.init(params)
    jax.clear_caches()
    began = time.process_time()
    jax.jit(fn).lower(state, params, batch, validation_loss=1.0).compile()
    return time.process_time() - began


def compile_time(models, seconds):
    row = timing.table(
        "CPU time to trace and compile a steered radius, over a fixed one's",
        *("Model", "Without a stride", "With a stride of 8"),
    )
    for name in models or real_models.MODELS:
        problem, cells = MODELS[name](), []
        for stride in (None, 8):
            methods = (optax_sam.sam(rho, ascent_stride=stride) for rho in (0.05, "validation"))
            fixed, steered = (_seconds_to_compile(method, *problem) for method in methods)
            cells.append(against(steered / fixed, 1.5))
        row(name, *cells)
