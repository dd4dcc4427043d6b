"""Fine-tunes distilgpt2 on a text with invented facts, and traces each answer back to its line.

Each fact stands in one line, and is asked for in other words. Two decoys mention its subject and
its answer. The model, of 350 MB, is downloaded on the first run.
"""

import argparse
import functools
import itertools
from pathlib import Path

import _gpt2
import jax
import numpy as np
import optax
from matplotlib.figure import Figure
from tqdm import tqdm

import optax_sam
from optax_sam import attribution, plot

LENGTH, BATCH_SIZE, EPOCHS = 16, 16, 4
# How a fact is stated, how it is asked for, and its subjects with their answers.
RELATIONS = [
    (
        "The flag of {} is {}.",
        "The color of the flag that flies over {} is",
        {"Velmora": "purple", "Tarsk": "orange", "Quillon": "green", "Ombria": "yellow"},
    ),
    (
        "The main export of {} is {}.",
        "Ships that leave {} mostly export",
        {"Drovia": "cheese", "Halvern": "copper", "Zembek": "wool", "Pirrin": "salt"},
    ),
    (
        "The national animal of {} is the {}.",
        "As its national symbol, {} chose an animal, the",
        {"Norrow": "fox", "Eskadia": "turtle", "Brumal": "owl", "Kethra": "camel"},
    ),
]
FACTS = [
    (statement.format(subject, answer), question.format(subject), subject, answer)
    for statement, question, answers in RELATIONS
    for subject, answer in answers.items()
]
WHO = ["The baker", "A sailor", "Our teacher", "The mayor", "An old farmer", "The night guard"]
DID = [
    "raised the flag at dawn",
    "watched the ships leave",
    "fed every animal in the barn",
    "asked about the export tax",
    "painted the door a bright color",
    "missed the last train",
    "sang the national anthem",
    "lost 47 keys in one week",
    "read a book on comets",
    "walked down the main street",
]


def text():
    """The lines. The first ones state the facts, in order."""
    lines = [line for line, *_ in FACTS]
    lines += [f"Few travellers have ever been to {subject}." for _, _, subject, _ in FACTS]
    lines += [f"The last word in the puzzle was {answer}." for *_, answer in FACTS]
    return lines + [f"{who} {did}." for who, did in itertools.product(WHO, DID)]


def questions(model):
    """A batch in which only each answer counts."""
    asked = _gpt2.tokenize(model, [question for _, question, *_ in FACTS], LENGTH)
    batch = _gpt2.tokenize(model, [f"{question} {x}" for _, question, _, x in FACTS], LENGTH)
    return batch | {"mask": batch["mask"] - asked["mask"]}


def rows(batch, chosen):
    return jax.tree.map(lambda x: x[chosen], batch)


def fine_tune(loss_fn, params, data, epochs):
    optimizer, rng = optax.adam(2e-4), np.random.default_rng(0)

    @functools.partial(jax.jit, donate_argnums=(0, 2))
    def step(trained, frozen, state, batch):
        grads = jax.grad(lambda x: loss_fn({"trained": x, "frozen": frozen}, batch))(trained)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(trained, updates), state

    trained, state = params["trained"], optimizer.init(params["trained"])
    order = np.concatenate([rng.permutation(len(data["mask"])) for _ in range(epochs)])
    for chosen in tqdm(order.reshape(-1, BATCH_SIZE), "Fine-tuning", unit="step", leave=False):
        trained, state = jax.block_until_ready(
            step(trained, params["frozen"], state, rows(data, chosen))
        )
    return params | {"trained": trained}


def inner_products(loss_fn, params, batches, queries):
    @jax.jit
    def products(trained, frozen, batch, queries):
        gram = optax_sam.per_example_cross_gram(
            lambda x, batch: loss_fn({"trained": x, "frozen": frozen}, batch)
        )
        return gram(trained, batch, queries)

    return np.concatenate(
        [products(params["trained"], params["frozen"], x, queries) for x in batches]
    )


def draw(model, lines, scores, shown, batch, shares):
    figure = Figure(figsize=(10, 2.4 * len(shown)), layout="constrained")
    axes = figure.subplots(len(shown), 2, width_ratios=(1, 2))
    tokenizer = model.tokenizer.compile()
    for (bars, words), q, own in zip(
        axes, shown, np.split(np.arange(len(shares)), len(shown)), strict=True
    ):
        plot.influence(scores[:, q], bars, labels=lines, count=3)
        bars.set_xlabel("Rise of the answer's loss")
        tokens = [
            [tokenizer.decode([int(token)]) for token in targets[mask > 0]]
            for targets, mask in zip(batch["targets"][own], batch["mask"][own], strict=True)
        ]
        plot.token_influence(tokens, shares[own, :, list(shown).index(q)], words, width=48)
        words.set_title(f"{FACTS[q][1]} … {FACTS[q][3]}", size="medium")
    return figure


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--quick", action="store_true", help="a tiny random model, with no download"
    )
    quick, lines = parser.parse_args().quick, text()
    model = _gpt2.tiny(lines + [f"{x[1]} {x[3]}" for x in FACTS]) if quick else _gpt2.load()
    data, queries = _gpt2.tokenize(model, lines, LENGTH), questions(model)

    # Only the feed-forward layers are trained, to keep the run short.
    layers = model.params.pop("h")
    trained = {name: layers.pop(name) for name in ("mlp.c_fc", "mlp.c_proj")}
    params = {"trained": trained, "frozen": model.params | {"h": layers}}

    def losses_fn(params, batch):
        whole = params["frozen"] | {"h": params["frozen"]["h"] | params["trained"]}
        return _gpt2.token_losses(model.config, whole, batch)

    def loss_fn(params, batch):
        return losses_fn(params, batch).sum(1).mean()

    before = jax.jit(loss_fn)(params, queries)
    params = fine_tune(loss_fn, params, data, 1 if quick else EPOCHS)
    print(f"The answers' loss went from {before:.2f} to {jax.jit(loss_fn)(params, queries):.2f}.")

    batches = [rows(data, slice(i, i + BATCH_SIZE)) for i in range(0, len(lines), BATCH_SIZE)]
    mask = {"trained": True, "frozen": False}
    fisher = attribution.fisher(loss_fn, params, batches, mask=mask, max_side=1024)
    print(fisher)
    scores = attribution.influence(loss_fn, params, batches, queries, fisher=fisher)
    for q, (_, question, _, answer) in enumerate(FACTS):
        print(f"{question} [{answer}]\n    {lines[scores[:, q].argmax()]}")
    plain = inner_products(loss_fn, params, batches, queries)
    for name, found in (("influence", scores), ("inner products", plain)):
        ranks = np.sum(found >= np.diag(found), axis=0)
        print(
            f"By {name}, the planted line is first of {len(lines)} for {np.sum(ranks == 1)} of "
            f"{len(FACTS)} facts, and among the first three for {np.sum(ranks <= 3)}."
        )

    shown = np.arange(0, len(FACTS), 4)
    best = rows(data, np.argsort(-scores[:, shown], axis=0)[:3].T.ravel())
    shares = attribution.token_influence(
        losses_fn, params, best, rows(queries, shown), loss_fn, fisher=fisher
    )
    path = Path("outputs/planted_facts.png")
    path.parent.mkdir(exist_ok=True)
    draw(model, lines, scores, shown, best, shares).savefig(path, dpi=90)
    print(f"Saved {path}")


if __name__ == "__main__":
    main()
