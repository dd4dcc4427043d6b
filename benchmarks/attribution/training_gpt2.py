"""`through_training` beside `influence` on distilgpt2 and the planted facts, judged by retraining.

So that one core can retrain it 56 times, only the last two feed-forward networks are trained, and
the softmax spans the text's own tokens and GPT-2's first 1,024.
"""

import argparse
import sys
from pathlib import Path

import jax
import numpy as np
import optax
from tqdm import tqdm

from optax_sam import attribution

from . import training
from .retraining import cached
from .tasks import rows

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import _gpt2
import planted_facts

TRAINED_LAYERS, COMMON_TOKENS, EPOCHS, BATCH_SIZE = 2, 1024, 2, 16
FEED_FORWARD = ("mlp.c_fc", "mlp.c_proj")
OPTIMIZER = optax.adam(optax.linear_schedule(0, 4e-4, 3))
SINGLE_LINES, FIFTHS = 24, 32  # How often it is retrained without one line, and without 20%.


def prepare():
    """The loss, the parameters, and the lines and questions as the frozen layers leave them."""
    model = _gpt2.load()
    config, weights = model.config, model.params
    layers = [jax.tree.map(lambda x, i=i: x[i], weights["h"]) for i in range(config["n_layer"])]
    lines = _gpt2.tokenize(model, planted_facts.text(), planted_facts.LENGTH)
    questions = planted_facts.questions(model)
    tokens = np.union1d(np.arange(COMMON_TOKENS), [*lines["targets"], *questions["targets"]])
    block = jax.jit(lambda x, w: _gpt2.block(config, x, w))

    def encoded(batch):
        batch = rows(batch, np.s_[:, : np.flatnonzero(batch["mask"].any(0)).max() + 1])
        x = weights["wte"][batch["tokens"]] + weights["wpe"][: batch["tokens"].shape[1]]
        for w in layers[:-TRAINED_LAYERS]:
            x = block(x, w)
        targets = np.searchsorted(tokens, batch["targets"]).astype(np.int32)
        return {"x": np.asarray(x), "targets": targets, "mask": batch["mask"]}

    trained = [{name: w.pop(name) for name in FEED_FORWARD} for w in layers[-TRAINED_LAYERS:]]
    frozen = layers[-TRAINED_LAYERS:], weights["ln_f"], weights["wte"][tokens]

    def losses_fn(params, batch):
        x, (others, last_norm, table) = batch["x"], params["frozen"]
        for own, other in zip(params["trained"], others, strict=True):
            x = _gpt2.block(config, x, own | other)
        logits = _gpt2.norm(config, x, last_norm) @ table.T
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["targets"])
        return (losses * batch["mask"]).sum(1)

    return losses_fn, {"trained": trained, "frozen": frozen}, encoded(lines), encoded(questions)


def retrained(losses_fn, params, lines, questions, order):
    """For each judge, the subsets and the answers' losses after training on each."""

    @jax.jit
    def step(state, frozen, batch):
        def of_trained(trained, batch):
            return losses_fn({"trained": trained, "frozen": frozen}, batch)

        return training.make_step(of_trained, OPTIMIZER)(state, batch)

    def outcome(kept):
        state = params["trained"], OPTIMIZER.init(params["trained"])
        for at in order:
            state = step(state, params["frozen"], rows(lines | {"kept": np.float32(kept)}, at))
        return np.asarray(jax.jit(losses_fn)(params | {"trained": state[0]}, questions))

    size, rng = len(lines["x"]), np.random.default_rng(0)
    judges = {
        "1 line": np.arange(size) != rng.permutation(size)[:SINGLE_LINES, None],
        "20%": np.array([rng.permutation(size) >= size // 5 for _ in range(FIFTHS)]),
    }
    return {
        name: (subsets, np.array([outcome(x) for x in tqdm(subsets, name, disable=None)]))
        for name, subsets in judges.items()
    }


def main():
    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("--output", type=Path, default="outputs/attribution/gpt2", help="a cache")
    folder = parser.parse_args().output
    losses_fn, params, lines, questions = prepare()
    order = training.order(len(lines["x"]), EPOCHS, seed=0, batch_size=BATCH_SIZE)
    batches = [rows(lines, at) | {"id": at} for at in order]
    mask = {"trained": True, "frozen": False}

    def loss_fn(params, batch):
        return losses_fn(params, batch).mean()

    run = attribution.through_training(
        losses_fn, OPTIMIZER, params, batches, questions, ids=lambda batch: batch["id"], mask=mask
    )
    before, after = (jax.jit(loss_fn)(x, questions) for x in (params, run.params))
    print(f"The answers' loss went from {before:.2f} to {after:.2f}.", flush=True)
    data = [rows(lines, np.s_[i : i + BATCH_SIZE]) for i in range(0, len(lines["x"]), BATCH_SIZE)]
    fisher = attribution.fisher(loss_fn, run.params, data, mask=mask, max_side=1024)
    influence = attribution.influence(loss_fn, run.params, data, questions, fisher=fisher)
    scores = {"through_training": run.scores, "influence": influence}
    for name, found in scores.items():
        first = np.sum(found.argmax(0) == np.arange(found.shape[1]))
        print(f"By {name}, the planted line is first for {first} of {found.shape[1]} facts.")
    outcomes = cached(
        folder / "outcomes.pickle", lambda: retrained(losses_fn, params, lines, questions, order)
    )
    training.report("distilgpt2", run.is_exact, *scores.values(), outcomes)


if __name__ == "__main__":
    main()
