"""Random loss programs, whose cut result must equal the whole batch's or be refused.

`generate(seed)` composes a program from `loss_pieces`, and `check` judges the library on it, in
float64. The oracle is `jax.value_and_grad` on the whole batch.
"""

import dataclasses
import functools
import pathlib
import random
import re
import traceback
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

import optax_sam
from helpers import loss_pieces as pieces
from helpers.interpreter import interpret

TOLERANCE = 1e-5  # `dot_product_attention` takes its softmax in float32.
RHO = 0.05
DEVICES = 2


@dataclasses.dataclass(frozen=True)
class Cut:
    """How the library is asked to cut the batch."""

    how: str  # "microbatch_size", "m", "vmap", "shard_map" or "per example".
    examples: int
    part: int  # Under "vmap" and "shard_map", a part below a device's share is a microbatch.
    rho: float
    has_aux: bool


@dataclasses.dataclass(frozen=True)
class Program:
    seed: int
    recipe: str
    independent: bool
    cut: Cut
    loss_fn: Callable  # (params, batch) -> (loss, aux)
    # If a layer takes statistics of activations, as BatchNorm does, it may see each part alone.
    loss_with_statistics_by_part: Callable | None
    params: dict
    batch: dict

    @property
    def reduces_in_a_custom_rule(self):
        """Whether a custom derivative encloses the reduction, so that no count can be reached."""
        return "custom" in self.recipe.split("(")[0].split(" > ")[0] + self.recipe.split(" > ")[-1]

    def __str__(self):
        kind = "independent" if self.independent else "mixed"
        return f"seed {self.seed} ({kind}): {self.recipe}\n  {self.cut}"


class Verdict(NamedTuple):
    """`outcome` is "right", "refused", "wrong" or "crashed", which is any other exception."""

    outcome: str
    detail: str = ""


class _Composer:
    """Draws pieces, and writes down their names."""

    def __init__(self, seed):
        self.rng, self.names = random.Random(seed), []

    def chance(self, probability):
        return self.rng.random() < probability

    def pick(self, table):
        name = self.rng.choice(list(table))
        self.names.append(name)
        return table[name]

    def control_flow(self, table, probability):
        """A function that wraps its argument in up to two pieces of `table`, or in none."""
        wrappers = []
        while len(wrappers) < 2 and self.chance(probability / (1 + 2 * len(wrappers))):
            name = self.rng.choice(list(table))
            self.names[-1] = f"{name}({self.names[-1]})"
            wrappers.append(table[name])

        def wrap(f):
            for wrapper in wrappers:
                f = wrapper(f)
            return f

        return wrap

    def join(self, count, separator):
        self.names[-count:] = [separator.join(self.names[-count:])]


def _draw_cut(rng):
    hows = {"microbatch_size": 12, "m": 2, "vmap": 2, "shard_map": 2, "per example": 2}
    (how,) = rng.choices(list(hows), list(hows.values()))
    examples = rng.choice([4, 6, 8])
    if how in ("vmap", "shard_map"):
        part = rng.choice([examples // DEVICES] * 2 + [2])
    else:
        part = 1 if how == "per example" else rng.choice([1, 2, 2, 3, examples // 2, examples - 1])
    # The second pass doubles the cost, and cuts the batch as the first does.
    rho = RHO if how != "per example" and rng.random() < 0.1 else 0.0
    return Cut(how, examples, part, rho, how != "per example" and rng.random() < 0.2)


def _draw_data(composer, seed, cut):
    rng, examples = np.random.default_rng(seed), cut.examples
    coinciding = [examples, 2 * examples, max(cut.part, 2), 2 * cut.part]
    time, width = (composer.rng.choice([2, 3, 5, *coinciding]) for _ in range(2))
    # A whole part may be padding, but a token mean has no value on a single empty example.
    lengths = rng.integers(cut.part == 1 and cut.how != "microbatch_size", time + 1, examples)
    if cut.how not in ("per example", "m") and composer.chance(0.2):
        lengths[: cut.part] = 0
    lengths[-1] = time
    mask_dtype = composer.rng.choice(["float64", "bool", "int32"])
    batch = {
        "x": rng.normal(size=(examples, time, width)),
        "tokens": rng.integers(width, size=(examples, time)),
        "y": rng.integers(width, size=(examples, time)),
        "mask": (np.arange(time) < lengths[:, None]).astype(mask_dtype),
        "weight": rng.uniform(0.2, 2, examples),
        "days": rng.permutation(400)[:examples],
    }
    names = ("input", "first", "second", "head")
    params = {name: rng.normal(size=(width, width)) / width**0.5 for name in names}
    return params, batch, f"time {time}, width {width}, {mask_dtype} mask"


def _draw_mixing(composer, place, cut):
    """Returns a mixing layer, and the same on each part alone if it is one of statistics."""
    mix = composer.pick(pieces.MIXING)
    composer.names[-1] = f"MIX {place}: {composer.names[-1]}"
    table = pieces.AROUND_LAYERS if place == "activations" else pieces.AROUND_ANYTHING
    wrap = composer.control_flow(table, 0.4)

    def by_part(w, x, b):
        parts = (slice(start, start + cut.part) for start in range(0, len(x), cut.part))
        return jnp.concatenate([mix(x[i], {name: y[i] for name, y in b.items()}) for i in parts])

    is_layer = place == "activations" and mix in pieces.STATISTICS.values()
    return wrap(lambda w, x, b: mix(x, b)), wrap(by_part) if is_layer else None


def _draw_reduction(composer, cut, mixing):
    """Returns a function of the parameters, the losses and the batch."""
    if mixing == "reduction":
        table = pieces.MIXING_REDUCTIONS
    elif (cut.how == "m" and cut.rho) or (mixing and cut.how == "per example"):
        table = pieces.MEANS  # The oracle averages over the groups or examples.
    elif cut.how == "per example":
        table = pieces.MEANS | pieces.LINEAR_REDUCTIONS
    else:
        table = pieces.MEANS | pieces.LINEAR_REDUCTIONS | pieces.OTHER_REDUCTIONS
    terms = [composer.pick(table) for _ in range(1 + composer.chance(0.2))]
    composer.join(len(terms), " + ")
    penalty = composer.pick(pieces.PENALTIES) if composer.chance(0.25) else None
    composer.join(1 + bool(penalty), " + penalty ")

    def reduce(params, losses, b):
        total = sum(term(losses, b) / (1 + i) for i, term in enumerate(terms))
        return total + penalty(params) if penalty else total

    return composer.control_flow(pieces.AROUND_ANYTHING, 0.3)(reduce)


def generate(seed):
    composer = _Composer(seed)
    cut = _draw_cut(composer.rng)
    params, batch, sizes = _draw_data(composer, seed, cut)
    places = ["data", "activations", "activations", "losses", "losses", "reduction"]
    mixing = composer.rng.choice(places) if composer.chance(0.4) else None
    if cut.how == "m":
        # The oracle knows the groups' ascents only for a mean. A radius of 0 suits any loss.
        ascends = not mixing and cut.examples % cut.part == 0 and composer.chance(0.5)
        cut = dataclasses.replace(cut, rho=RHO * ascends)

    mix = mix_by_part = None
    if mixing == "data":
        mix, _ = _draw_mixing(composer, mixing, cut)
    embed, layers = composer.pick(pieces.INPUTS), {}
    for name in ("first", "second")[: 1 + composer.chance(0.3) - bool(mixing)]:
        layer = composer.pick(pieces.LAYERS)
        layers[name] = composer.control_flow(pieces.AROUND_LAYERS | pieces.AROUND_ROWS, 0.4)(layer)
    if mixing == "activations":
        mix, mix_by_part = _draw_mixing(composer, mixing, cut)
    error = composer.pick(pieces.ERRORS)
    if mixing == "losses":
        mix, _ = _draw_mixing(composer, mixing, cut)
    reduce = _draw_reduction(composer, cut, mixing)
    composer.join(len(composer.names), " > ")
    around_the_loss = composer.control_flow(pieces.AROUND_ANYTHING, 0.15)

    def make_loss(mix):
        def forward(params, x, b):
            b = b | {"x": mix(params["second"], x, b) if mixing == "data" else x}
            h = jnp.tanh(embed(params["input"], b))
            for name, layer in layers.items():
                h = jnp.tanh(layer(params[name], h, b))
            if mixing == "activations":
                h = jnp.tanh(mix(params["second"], h, b))
            losses = error(h @ params["head"], b)
            if mixing == "losses":
                losses = mix(params["second"], losses, b)
            aux = {}
            if cut.has_aux:
                aux = {"rows": losses, "mean": h.mean(), "count": (1.0 * b["mask"]).sum()}
            return reduce(params, losses, b), aux

        wrapped = around_the_loss(forward)
        return lambda params, batch: wrapped(params, batch["x"], batch)

    recipe = f"{composer.names[0]}; {sizes}"
    by_part = make_loss(mix_by_part) if mix_by_part else None
    return Program(seed, recipe, not mixing, cut, make_loss(mix), by_part, params, batch)


def _in_groups(batch, size):
    return jax.tree.map(lambda x: x.reshape(-1, size, *x.shape[1:]), batch)


def _library(program, params, batch):
    """The library's results. Under a named axis, the leading axis of each is that of devices."""
    cut = program.cut
    loss_fn = program.loss_fn if cut.has_aux else lambda *args: program.loss_fn(*args)[0]
    if cut.how == "per example":
        grads = optax_sam.per_example_grad(loss_fn)(params, batch)
        return {"gradient": grads if program.independent else _mean(grads)}

    def run(params, batch, **options):
        fn = optax_sam.sam_value_and_grad(loss_fn, cut.rho, has_aux=cut.has_aux, **options)
        value, grads = fn(params, batch)
        value, aux = value if cut.has_aux else (value, {})
        return {"value": value, "gradient": grads, **aux}

    if cut.how in ("microbatch_size", "m"):
        return run(params, batch, **{cut.how: cut.part})
    share = cut.examples // DEVICES

    def on_device(params, batch):
        size = cut.part if cut.part < share else None
        return run(params, batch, axis_name="data", microbatch_size=size)

    if cut.how == "vmap":
        return jax.vmap(on_device, (None, 0), axis_name="data")(params, _in_groups(batch, share))
    return _on_devices(on_device, _passes_vma_check(program, params, batch))(params, batch)


def _on_devices(fn, check_vma):
    return jax.shard_map(
        lambda *args: jax.tree.map(lambda x: x[None], fn(*args)),
        mesh=jax.sharding.Mesh(np.array(jax.devices("cpu")[:DEVICES]), ("data",)),
        in_specs=(P(), P("data")),
        out_specs=P("data"),
        check_vma=check_vma,
    )


def _passes_vma_check(program, params, batch):
    """Whether plain JAX can run it with `check_vma`, which rejects a loop from zeros, for one."""
    try:
        plain = jax.grad(program.loss_fn, has_aux=True)
        jax.eval_shape(_on_devices(plain, check_vma=True), params, batch)
    except Exception:
        return False
    return True


def _mean(tree):
    return jax.tree.map(lambda x: x.mean(0), tree)


def _oracle(program, loss_fn, params, batch):
    cut, grad = program.cut, jax.grad(lambda *args: loss_fn(*args)[0])
    if cut.how == "per example":
        if program.independent:
            return {"gradient": jax.lax.map(lambda b: grad(params, b), _in_groups(batch, 1))}
        # Mixed examples have no gradients of their own. If the mixing was idle, these add up.
        return {"gradient": grad(params, batch)}

    def after_ascent(first, batch):
        norm = jnp.sqrt(sum((g**2).sum() for g in first.values()))
        return grad({k: w + cut.rho * first[k] / (norm + 1e-300) for k, w in params.items()}, batch)

    (value, aux), grads = jax.value_and_grad(loss_fn, has_aux=True)(params, batch)
    if cut.rho and cut.how == "m":
        groups = _in_groups(batch, cut.part)
        grads = _mean(jax.lax.map(lambda b: after_ascent(grad(params, b), b), groups))
    elif cut.rho:
        grads = after_ascent(grads, batch)
    return {"value": value, "gradient": grads, **aux}


def _differences(got, want):
    """Describes each result that differs. Every device must hold it, or its share of the rows."""
    found = []
    for name in want:
        pairs = zip(jax.tree.leaves(got[name]), jax.tree.leaves(want[name]), strict=True)
        pairs = [(np.asarray(x).reshape(-1, y.size), np.ravel(y)) for x, y in pairs]
        mine, right = (np.concatenate(side, -1) for side in zip(*pairs, strict=True))
        assert np.isfinite(right).all(), f"The oracle's {name} is not finite."
        size = np.linalg.norm(right) + 1e-6
        error = np.linalg.norm(mine - right, axis=1).max() / size
        if not error <= TOLERANCE:
            found.append(f"{name} off by {error:.2g}, norm x{np.linalg.norm(mine[0]) / size:.3g}")
    return "; ".join(found)


def is_librarys_own(error):
    """Whether the library itself raised `error`, as a ValueError or a TypeError."""
    file = pathlib.Path(traceback.extract_tb(error.__traceback__)[-1].filename)
    package = pathlib.Path(optax_sam.__file__).parent
    return isinstance(error, ValueError | TypeError) and file.is_relative_to(package)


def is_refusal(error):
    """Whether `error` is the library's own, and names `reduction` as the way out."""
    return is_librarys_own(error) and re.search(r"reduction=|`reduction`", str(error)) is not None


def compiled(fn, *args):
    return jax.jit(fn)(*args)


def check(program, run=interpret):
    """Judges the library's result. `run(fn, *args)` is `interpret`, or the slower `compiled`."""

    def oracle(loss_fn):
        return run(functools.partial(_oracle, program, loss_fn), program.params, program.batch)

    with jax.enable_x64(True):
        try:
            expected = oracle(program.loss_fn)
        except (RuntimeError, ValueError) as error:  # JAX cannot differentiate it.
            return Verdict("invalid", str(error))
        try:
            got = run(functools.partial(_library, program), program.params, program.batch)
        except Exception as error:
            if is_refusal(error):
                return Verdict("refused", str(error))
            return Verdict("crashed", f"{type(error).__name__}: {error}")
        differences = _differences(got, expected)
        by_part = program.cut.how != "per example" and program.loss_with_statistics_by_part
        if differences and by_part and not _differences(got, oracle(by_part)):
            return Verdict("right", "each part has its own statistics")
    return Verdict("wrong", differences) if differences else Verdict("right")
