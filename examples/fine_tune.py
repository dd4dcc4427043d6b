"""Fine-tunes a pretrained MiniLM on your labelled texts, with SAM steered by validation.

The file is a table with a header, separated by commas, semicolons or tabs, or its lines are a
label, a space or a tab, and a text. A tenth of it is kept for validation. Run the same command to
resume.
"""

import argparse
import hashlib
import sys
import tempfile
from pathlib import Path

import _labelled_text
import _minilm
import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from tqdm import tqdm

import optax_sam

MOST_FOR_VALIDATION = 500
VALIDATIONS, SAVE_EVERY = 10, 50
SAM = optax_sam.sam("validation")


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", type=Path, nargs="?", help="the labelled texts")
    add("--encoding", default="utf-8-sig", help="of the file (default: UTF-8)")
    add("--label-column", default="label", help="in a table (default: %(default)s)")
    add("--text-column", default="text", help="in a table (default: %(default)s)")
    add("--literal-quotes", action="store_true", help="quotes are part of the texts")
    add("--model", default=_minilm.NAME, help="a BERT model's name on the Hub, or its folder")
    add("--lora", type=int, metavar="RANK", help="train only adapters of this rank, and the head")
    add("--steps", type=int, default=200, help="(default: %(default)s)")
    add("--batch-size", type=int, default=16, help="(default: %(default)s)")
    add("--length", type=int, default=32, help="tokens kept of a text (default: %(default)s)")
    add("--learning-rate", type=float, help="(default: 2e-4, or 5e-3 with --lora)")
    add("--checkpoints", type=Path, default="outputs/fine_tune", help="(default: %(default)s)")
    add("--quick", action="store_true", help="a short run of a tiny random model, with no download")
    arguments = parser.parse_args(argv)
    if arguments.file is None and not arguments.quick:
        parser.error("name a file of labelled texts, or pass --quick")
    if arguments.learning_rate is None:
        arguments.learning_rate = 5e-3 if arguments.lora else 2e-4
    for name in ("lora", "steps", "batch_size", "length", "learning_rate"):
        if (value := getattr(arguments, name)) is not None and not 0 < value < np.inf:
            parser.error(f"--{name.replace('_', '-')} must be positive, got {value}")
    return arguments


def loss_fn(model, batch, rngs):
    logits = model(batch["tokens"], rngs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["labels"]).mean()


@nnx.jit(donate_argnums=(0, 1))
def train_step(model, optimizer, sam_state, batch, validation_loss):
    rngs = nnx.Rngs(dropout=jax.random.fold_in(jax.random.key(0), optimizer.step[...]))
    grad_fn = optax_sam.nnx.stateful_value_and_grad(loss_fn, SAM, wrt=optimizer.wrt)
    _, grads, sam_state = grad_fn(sam_state, model, batch, rngs, validation_loss=validation_loss)
    optimizer.update(model, grads)
    return sam_state


@nnx.jit
def logits_of(model, tokens):
    return jax.lax.map(lambda row: model(row[None])[0], tokens, batch_size=50)


def loss_on(model, examples):
    logits = logits_of(model, examples["tokens"])
    return float(optax.softmax_cross_entropy_with_integer_labels(logits, examples["labels"]).mean())


def make_optimizer(model, arguments):
    steps = arguments.steps
    schedule = optax.warmup_cosine_decay_schedule(0, arguments.learning_rate, steps // 10, steps)
    trained = _minilm.LORA_AND_HEAD if arguments.lora else nnx.Param
    return nnx.Optimizer(model, optax.adamw(schedule), wrt=trained)


def train(model, optimizer, examples, validation, arguments, checkpoints):
    """Goes on from the last checkpoint. A step's batch and dropout depend on its number alone."""
    sam_state = SAM.init(nnx.state(model, optimizer.wrt))

    def state():
        params = nnx.state(model, optimizer.wrt)
        return {"params": params, "optimizer": nnx.state(optimizer), "sam": sam_state}

    if start := checkpoints.latest_step() or 0:
        saved = checkpoints.restore(start, args=ocp.args.StandardRestore(state()))
        nnx.update(model, saved["params"])
        nnx.update(optimizer, saved["optimizer"])
        sam_state = saved["sam"]
        print(f"Resuming after step {start}, from {checkpoints.directory}.")
    count, steps = len(examples["labels"]), arguments.steps
    rng, epochs = np.random.default_rng(0), -(-steps * arguments.batch_size // count)
    order = np.concatenate([rng.permutation(count) for _ in range(epochs)])
    batches = order[: steps * arguments.batch_size].reshape(steps, -1)
    with tqdm(batches[start:], initial=start, total=steps, unit="step") as progress:
        for step, rows in enumerate(progress, start + 1):
            batch = {name: array[rows] for name, array in examples.items()}
            # NaN is no news, so a resumed run need not know the last validation loss.
            is_due = step % max(1, steps // VALIDATIONS) == 0
            latest = loss_on(model, validation) if is_due else np.nan
            sam_state = train_step(model, optimizer, sam_state, batch, latest)
            info = optax_sam.get_info(sam_state)
            progress.set_postfix(loss=f"{info.loss:.3f}", rho=f"{info.rho:.3f}", refresh=False)
            if step % SAVE_EVERY == 0 or step == steps:
                checkpoints.save(step, args=ocp.args.StandardSave(state()))


def open_checkpoints(arguments, examples, classes):
    names = "model", "lora", "steps", "batch_size", "length", "learning_rate"
    settings = {f"--{name.replace('_', '-')}": getattr(arguments, name) for name in names}
    settings["file"] = hashlib.sha256(
        b"".join(map(np.ndarray.tobytes, examples.values()))
    ).hexdigest()
    settings["radius"] = "validation"  # Each kind of radius has a state of its own.
    settings["list of classes"] = classes.tolist()  # In the order of the head's outputs.
    options = ocp.CheckpointManagerOptions(max_to_keep=1)
    manager = ocp.CheckpointManager(
        arguments.checkpoints.resolve(), options=options, metadata=settings
    )
    saved = manager.metadata().custom_metadata
    if changed := [name for name in settings if saved.get(name) != settings[name]]:
        sys.exit(
            f"error: the run in {arguments.checkpoints} had another {changed[0]}. Delete that "
            "folder, or choose other --checkpoints."
        )
    return manager


def fine_tune(pretrained, labels, texts, arguments):
    config, tensors, tokenizer = pretrained
    if not 3 <= arguments.length <= (most := config["max_position_embeddings"]):
        sys.exit(f"error: --length must be from 3 to {most}, got {arguments.length}")
    classes, labels = np.unique(labels, return_inverse=True)
    tokens = _minilm.tokenize(tokenizer, texts, arguments.length)
    order = np.random.default_rng(0).permutation(len(texts))
    kept, used = np.split(order, [np.clip(len(texts) // 10, 1, MOST_FOR_VALIDATION)])
    print(
        f"{len(used)} texts to train on and {len(kept)} to validate, in {len(classes)} classes. "
        f"{np.mean(tokens[:, -1] != _minilm.PADDING):.0%} fill all {arguments.length} tokens."
    )

    if len(lone := classes[np.bincount(labels) == 1]):
        print(f"These labels occur once, and may be mistyped: {', '.join(lone)}")

    rank = arguments.lora or 0
    model = _minilm.Classifier(config, tensors, len(classes), lora_rank=rank, rngs=nnx.Rngs(0))
    examples, validation = ({"tokens": tokens[x], "labels": labels[x]} for x in (used, kept))
    optimizer = make_optimizer(model, arguments)
    with open_checkpoints(arguments, examples, classes) as checkpoints:
        train(model, optimizer, examples, validation, arguments, checkpoints)

    predicted = np.asarray(logits_of(model, tokens[kept])).argmax(-1)
    for row, guess in zip(kept[:5], predicted, strict=False):
        print(f"{classes[guess]} (labelled {classes[labels[row]]}): {texts[row][:70]}")
    commonest = np.mean(labels[kept] == np.bincount(labels[used]).argmax())
    print(
        f"Validation accuracy: {np.mean(predicted == labels[kept]):.1%}, against {commonest:.1%} "
        f"for the commonest class. The parameters are in {arguments.checkpoints}."
    )
    return model


def main(argv=None):
    arguments = parse_arguments(argv)
    if arguments.file is None:
        labels, texts = ["when", "where"] * 10, ["at what time", "where"] * 10
    else:
        columns = arguments.label_column, arguments.text_column
        labels, texts = _labelled_text.read(
            arguments.file, arguments.encoding, columns, arguments.literal_quotes
        )
    if not arguments.quick:
        fine_tune(_minilm.load(arguments.model), labels, texts, arguments)
        return
    with tempfile.TemporaryDirectory() as folder:
        arguments.steps, arguments.checkpoints = 2, Path(folder)
        fine_tune(_minilm.tiny(texts), labels, texts, arguments)


if __name__ == "__main__":
    sys.stdout.reconfigure(errors="backslashreplace")  # The texts may be in any script.
    try:
        main()
    except (_labelled_text.BadFile, _minilm.UnsupportedModel, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit("Stopped. Run the same command to resume.")
