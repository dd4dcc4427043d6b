"""Tunix's `PeftTrainer` on its own Llama and loss, with LoRA and gradient accumulation."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from helpers.compare import assert_close, flat
from helpers.recipes import run_recipe

import optax_sam

tunix = pytest.importorskip("tunix", reason="`make test-stacks` installs it")
qwix = pytest.importorskip("qwix")
llama = pytest.importorskip("tunix.models.llama3.model")
pytestmark = pytest.mark.slow

RHO, RATE, SIZE, LENGTH = 0.5, 0.5, 8, 12
LORA = {"wrt": nnx.LoRAParam}


def make_batch(seed, size=SIZE, length=LENGTH):
    rng = np.random.default_rng(seed)
    mask = np.arange(length) < rng.integers(2, length + 1, (size, 1))
    return {
        "input_tokens": jnp.asarray(rng.integers(1, 32, (size, length)) * mask, jnp.int32),
        "input_mask": jnp.asarray(mask),
        "positions": jnp.tile(jnp.arange(length), (size, 1)),
        "attention_mask": jnp.tri(length, dtype=bool) & mask[:, None],
    }


BATCHES = [make_batch(seed) for seed in range(4)]


def make_model(layers=1, width=16):
    shape = {"embed_dim": width, "hidden_dim": 4 * width, "head_dim": width // 2}
    config = llama.ModelConfig(
        layers, 32, num_heads=2, num_kv_heads=2, rope_theta=10_000, norm_eps=1e-5, **shape
    )
    model, rng = llama.Llama3(config, rngs=nnx.Rngs(0)), np.random.default_rng(0)
    for _, x in nnx.to_flat_state(nnx.state(model, nnx.Param)):  # Some start at zero.
        x.set_value(jnp.asarray(rng.normal(0, 0.5, x.shape), x.dtype))
    provider = qwix.LoraProvider(module_path=".*gate_proj|.*down_proj", rank=2, alpha=2.0)
    tokens, _, positions, mask = BATCHES[0].values()
    return qwix.apply_lora_to_model(
        model, provider, tokens, positions, None, mask, rngs=nnx.Rngs(1)
    )


def make_config(steps=2, **options):
    return tunix.TrainingConfig(
        eval_every_n_steps=1, max_steps=steps, gradient_accumulation_steps=2, **options
    )


def make_trainer(model, tx=None):
    return tunix.PeftTrainer(model, tx or optax.sgd(RATE), make_config())


def adapters(model):
    return nnx.as_pure(nnx.state(model, nnx.LoRAParam))


def by_hand(radii, stride=1):
    """The adapters after SAM on each micro-batch, with the gradients averaged over the tokens."""
    model = make_model()
    graph, params, rest = nnx.split(model, nnx.LoRAParam, ...)
    loss_fn, params = make_trainer(model).loss_fn, nnx.as_pure(params)

    @jax.jit
    @jax.grad
    def grad(params, batch):
        return loss_fn(nnx.merge(graph, params, rest), **batch).primary_loss.unreduced_sum

    def sam(params, batch, rho):
        first = grad(params, jax.tree.map(lambda x: x[::stride], batch))
        return grad(optax.tree.add_scale(params, rho / optax.tree.norm(first), first), batch)

    for pair in np.s_[:2, 2:]:
        total = optax.tree.add(*map(sam, [params] * 2, BATCHES[pair], radii[pair]))
        tokens = sum(batch["input_mask"][:, 1:].sum() for batch in BATCHES[pair])
        params = optax.tree.add_scale(params, -RATE / tokens, total)
    return params


def radii_of(model, radii):
    """The training data, which notes the radius of each micro-batch."""
    for batch in BATCHES:
        yield batch
        radii.append(float(optax_sam.get_info(model.sam_state).rho))


@pytest.mark.parametrize(("rho", "stride"), [(RHO, None), ("auto", 2)])
def test_one_line_gives_sam(rho, stride):
    model, method, radii = make_model(), optax_sam.sam(rho, ascent_stride=stride), []
    trainer, start = make_trainer(model), adapters(model)
    if stride:
        options = {"batch_argnums": (1, 2, 3, 4), **LORA}
        trainer.with_loss_fn(optax_sam.nnx.stateful_loss(trainer.loss_fn, method, model, **options))
        trainer.train(radii_of(model, radii), BATCHES[:1])
    else:
        data = {"batches": radii_of(model, radii), "validation_batches": BATCHES[:1]}
        run_recipe("with_loss_fn", **globals(), **data, trainer=trainer, method=method, model=model)
    assert radii == [RHO] * 4 if rho == RHO else len(set(radii)) == 4
    assert model.sam_state.method.sam_step[...] == 4  # The evaluations were no steps.
    actual, expected, plain = (
        optax.tree.sub(x, start)
        for x in (adapters(model), by_hand(radii, stride), by_hand([0] * 4))
    )
    assert_close(actual, expected, 1e-5)
    assert np.abs(flat(plain) - flat(expected)).max() > 1e-4 * np.abs(flat(expected)).max()


def test_a_checkpoint_of_the_adapters_can_hold_the_radius(tmp_path):
    def run(steps, folder):
        model, method = make_model(), optax_sam.sam("auto")
        loss_fn = optax_sam.nnx.stateful_loss(make_trainer(model).loss_fn, method, model, **LORA)
        config = make_config(steps, checkpoint_root_directory=str(tmp_path / folder))
        trainer = run_recipe("keep =", **globals(), model=model, config=config)["trainer"]
        trainer.with_loss_fn(loss_fn).train(BATCHES)
        assert model.sam_state.method.sam_step[...] == 2 * steps
        return flat((adapters(model), model.sam_state))

    run(1, "stopped")
    np.testing.assert_array_equal(run(2, "stopped"), run(2, "whole"))


def test_a_checkpoint_of_a_whole_model_holds_the_radius(tmp_path):
    def loss_fn(model, x):
        return jnp.mean(model(x) ** 2)

    def run(steps, folder):
        model = nnx.Linear(3, 2, rngs=nnx.Rngs(0))
        loss = optax_sam.nnx.stateful_loss(loss_fn, optax_sam.sam("auto"), model)
        config = make_config(steps, checkpoint_root_directory=str(tmp_path / folder))
        trainer = tunix.PeftTrainer(model, optax.sgd(RATE), config).with_loss_fn(loss)
        trainer.train([{"x": jnp.eye(3) + i} for i in range(4)])
        assert model.sam_state.method.sam_step[...] == 2 * steps
        return flat(nnx.state(model))

    run(1, "stopped")
    np.testing.assert_array_equal(run(2, "stopped"), run(2, "whole"))


def test_the_trainers_evaluations_steer_the_radius():
    model, method = make_model(), optax_sam.sam("validation")
    trainer = tunix.PeftTrainer(model, optax.adam(0.05), make_config(40))
    trainer.with_loss_fn(optax_sam.nnx.stateful_loss(trainer.loss_fn, method, model, **LORA))
    with pytest.raises(ValueError, match="eval_ds"):
        trainer.train(BATCHES)
    trainer.train(BATCHES[:1] * 81, BATCHES[1:])  # It learns one batch by heart.
    assert optax_sam.get_steering(model.sam_state)[0] > 0
    assert optax_sam.get_info(model.sam_state).rho > 0


def test_each_wrong_attempt_names_the_right_one():
    def in_the_optimizer():
        make_trainer(make_model(), optax.chain(optax_sam.sam(RHO), optax.sgd(RATE))).train(BATCHES)

    def as_a_loss(rho):
        trainer = make_trainer(make_model())
        trainer.with_loss_fn(optax_sam.sam_loss(trainer.loss_fn, rho, **LORA)).train(BATCHES)

    for attempt in (in_the_optimizer, lambda: as_a_loss("auto"), lambda: as_a_loss(RHO)):
        with pytest.raises(TypeError, match=r"optax_sam\.nnx\.stateful_loss"):
            attempt()


def test_the_operations_of_a_step():
    model, batch = make_model(layers=8, width=128), make_batch(0, length=32)
    plain = make_trainer(model).loss_fn

    def operations(loss_fn):
        trainer = make_trainer(model).with_loss_fn(loss_fn)
        arguments = model, trainer.optimizer, trainer.grad_accumulator, batch, True
        step = nnx.jit(trainer.create_train_step_fn()).lower(*arguments)
        return step.compile().cost_analysis()["flops"]

    unit, options = operations(plain), {"batch_argnums": (1, 2, 3, 4), **LORA}
    for stride, limit in [(None, 2.0), (4, 1.75), (8, 1.62)]:
        method = optax_sam.sam(RHO, ascent_stride=stride)
        cost = operations(optax_sam.nnx.stateful_loss(plain, method, model, **options)) / unit
        print(f"stride {stride}: {cost:.2f}")
        assert 1 < cost < limit
