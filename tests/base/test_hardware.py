"""What follows from the kind of device and its memory."""

import collections
import math
import pathlib
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers.compare import assert_close, flat
from helpers.rounded_products import rounded
from jax.extend.core import jaxprs_in_params

import optax_sam
from optax_sam._base import hardware
from optax_sam._base.hardware import GIB, MIB

pytestmark = pytest.mark.usefixtures("on_cpu")


@pytest.mark.parametrize(
    ("stats", "memory"),
    [
        ({"bytes_limit": 60 * GIB + 300 * MIB}, 60 * GIB),
        ({"bytes_limit": 800 * MIB}, 800 * MIB),
        ({"bytes_in_use": 0}, 8 * GIB),
        ({"bytes_limit": -1}, 8 * GIB),
        (None, 8 * GIB),
    ],
)
def test_budgets_follow_the_memory_that_the_device_reports(stats, memory, monkeypatch):
    card = types.SimpleNamespace(platform="gpu", device_kind="A card", memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: [card])
    assert hardware.is_cpu()  # Which is the default device here.
    with jax.default_device(None):
        assert not hardware.is_cpu()
        assert (hardware.batch_budget(1, 64 * GIB), hardware.gram_budget()) == (
            memory // 4,
            memory // 8,
        )
        assert hardware.batch_budget(1, memory // 16) == 3 * memory // 8
        # Arrays on a CPU get its plan, whatever the default device.
        assert hardware.is_cpu(jax.device_put(np.ones(2), jax.devices("cpu")[0]))


@pytest.mark.parametrize(
    ("kind", "platform", "gib"),
    [
        ("NVIDIA H100 80GB HBM3", "gpu", 60),
        ("NVIDIA GH200 480GB", "gpu", 72),  # The 480 are its host's.
        ("NVIDIA L4", "gpu", 18),
        ("NVIDIA L40S", "gpu", 36),
        ("TPU v5 lite", "tpu", 16),
        ("TPU v5", "tpu", 95),
        ("Something new", "gpu", 8),
    ],
)
def test_the_plan_is_for_the_arguments_devices_though_none_is_at_hand(kind, platform, gib):
    device = jax.sharding.AbstractDevice(kind, None, platform)
    mesh = jax.sharding.AbstractMesh((1,), ("data",), abstract_device=device)
    budgets = []

    def fn(grads):
        budgets.append(hardware.batch_budget(1, 64 * GIB))
        return grads

    x = jax.ShapeDtypeStruct((4, 3), jnp.float32, sharding=jax.NamedSharding(mesh, jax.P()))
    jax.jit(optax_sam.per_example_map(lambda w, x: jnp.sum(w * x), fn)).trace(
        x.update(shape=(1, 3)), x
    )
    assert set(budgets) == {gib * GIB // 4}


@pytest.mark.parametrize(
    ("own", "limits", "gib"),
    [
        ("0::/", {"memory.max": "max"}, 64),
        ("0::/", {"memory.max": 4 * GIB}, 4),
        ("0::/pod/job", {"pod/job/memory.max": 2 * GIB, "pod/other/memory.max": GIB}, 2),
        ("0::/pod/job", {"pod/job/memory.max": "max", "pod/memory.max": 6 * GIB}, 6),
        ("0::/not/mounted", {"memory.max": 4 * GIB}, 4),
        ("2:cpu:/a\n1:memory:/a/b\n0::/", {"memory/a/b/memory.limit_in_bytes": 3 * GIB}, 3),
    ],
)
def test_a_cpu_stores_gradients_within_its_containers_limit(
    own, limits, gib, monkeypatch, tmp_path
):
    for name, text in (limits | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(hardware, "_OWN_GROUPS", tmp_path / "own")
    monkeypatch.setattr(hardware, "_GROUPS_ROOT", tmp_path)
    monkeypatch.setattr("os.sysconf", {"SC_PHYS_PAGES": 2**24, "SC_PAGE_SIZE": 2**12}.get)
    assert hardware.storage_budget(devices=2) == gib * GIB // 8


def test_no_other_module_asks_for_the_platform():
    sources = pathlib.Path(optax_sam.__file__).parent.rglob("*.py")
    words = ("default_backend", ".platform", "memory_stats(")
    asking = {path.name for path in sources if any(word in path.read_text() for word in words)}
    assert asking == {"hardware.py"}


def minsr(loss_fn):
    tx = optax_sam.minsr(lambda w, x: loss_fn(w, x[None]), 1e-3)
    return lambda w, x: tx.update(None, tx.init(w), w, samples=x, local_energies=x[:, 0, 0])[0]


@pytest.mark.parametrize(
    "make", [lambda f: optax_sam.sam_grad(f, m=1), optax_sam.per_example_gram, minsr]
)
def test_a_large_card_takes_in_one_pass_what_a_small_one_loops_over(make):
    fn = jax.jit(make(lambda w, x: jnp.mean(jnp.tanh(x @ jnp.sin(w)))))
    args = [jax.ShapeDtypeStruct(s, jnp.float32) for s in [(2048, 2048), (16, 2048, 2048)]]

    def loops(memory):
        with hardware.accelerator(memory):
            return "length=" in str(fn.trace(*args).jaxpr)

    assert loops(GIB) and not loops(60 * GIB)


@pytest.mark.parametrize("kind", ["tf32", "tpu"])
def test_an_accelerator_keeps_a_convolution_with_a_kernel_for_each_example(kind):
    rng = np.random.default_rng(0)
    w, x = (rng.normal(size=shape) / 3 for shape in [(2, 2, 3, 3), (4, 2, 8, 8)])

    def loss_fn(w, x):
        return jnp.mean(jnp.sin(jax.lax.conv(x, w, (1, 1), "SAME")))

    with jax.enable_x64(True):
        grad = jax.jit(jax.grad(loss_fn))
        firsts = [np.asarray(grad(w, image[None])) for image in x]
        moved = [w + g / np.linalg.norm(g) for g in firsts]
        expected = np.mean([grad(*pair) for pair in zip(moved, x[:, None], strict=True)], axis=0)

    fn, args = optax_sam.sam_grad(loss_fn, 1.0, m=1), (np.float32(w), np.float32(x))
    assert "feature_group_count=4" not in str(jax.make_jaxpr(fn)(*args))
    with hardware.accelerator(GIB):
        assert "feature_group_count=4" in str(jax.make_jaxpr(fn)(*args))
        assert_close(rounded(fn, kind)(*args), expected, 1e-2)
    assert np.abs(np.mean(firsts, axis=0) - expected).max() > 0.1 * np.abs(expected).max()


def product_operations(jaxpr):
    """Multiplications by type, without the branch that does a doubtful example again."""
    counts = collections.Counter()
    for equation in jaxpr.eqns:
        if equation.primitive.name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            left, right = (x.aval for x in equation.invars)
            size = equation.outvars[0].aval.size * math.prod(left.shape[i] for i in summed)
            counts[jnp.promote_types(left.dtype, right.dtype).name] += size
        elif equation.primitive.name != "cond":
            for inner in jaxprs_in_params(equation.params):
                counts += product_operations(inner)
    return counts


@pytest.mark.parametrize(
    "make",
    [
        lambda f: optax_sam.sam_grad(f, m=1),
        optax_sam.per_example_grad_norms,
        lambda f: optax_sam.clipped_grad_sum(f, 1.0),
    ],
)
def test_bfloat16_compute_keeps_its_products_in_bfloat16(make):
    def loss_fn(params, x):
        first, second = (w.astype(jnp.bfloat16) for w in params)
        return jnp.mean(jnp.float32(jnp.tanh(x @ first) @ second) ** 2)

    params, batch = [jnp.zeros((768, 768))] * 2, jnp.zeros((8, 128, 768), jnp.bfloat16)
    with hardware.accelerator(60 * GIB):
        assert all(leaf.factored for leaf in optax_sam.explain(loss_fn, params, batch).leaves)
        counts = product_operations(jax.make_jaxpr(make(loss_fn))(params, batch).jaxpr)
    assert counts["float32"] < 0.01 * counts["bfloat16"]


def two_layers(precision=None, dtype=jnp.float32, scale=1.0):
    rng = np.random.default_rng(0)

    def loss_fn(params, x):
        first, second = (w.astype(dtype) for w in params)
        hidden = jnp.tanh(jnp.matmul(x.astype(dtype), first, precision=precision))
        return scale * jnp.mean(jnp.float32(jnp.matmul(hidden, second, precision=precision)) ** 2)

    params = list(np.float32(rng.normal(size=(2, 64, 64)) / 8))
    return loss_fn, params, np.float32(rng.normal(size=(8, 2, 64)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
@pytest.mark.parametrize("is_default", [False, True])
def test_the_clipped_sum_does_not_add_up_by_the_models_lossy_algorithm(dtype, is_default):
    algorithm = "BF16_BF16_BF16"
    loss_fn, *args = two_layers(None if is_default else algorithm, dtype)
    with jax.default_matmul_precision(algorithm if is_default else None):
        traced = jax.jit(optax_sam.clipped_grad_sum(loss_fn, 0.01)).trace(*args)
        lines = traced.lower(lowering_platforms=("tpu",)).as_text().splitlines()
    sums = [line for line in lines if "dot_general" in line and "-> tensor<1x64x64x" in line]
    assert sums and all("HIGHEST" in line for line in sums)
    assert any("accumulation_type = bf16" in line for line in lines)


@pytest.mark.slow
def test_a_default_float16_algorithm_costs_no_more_accuracy_than_in_a_loop():
    loss_fn, params, batch = two_layers(scale=1e-3)
    try:
        jnp.matmul(*params, precision="F16_F16_F32")
    except ValueError:
        pytest.skip("This compiler has no such algorithm.")

    def error(factored):
        fn = optax_sam.sam_grad(loss_fn, 1.0, m=1, factored=factored)
        with jax.default_matmul_precision("F16_F16_F32"):
            return np.linalg.norm(flat(jax.jit(fn)(params, batch)) - exact)

    exact = flat(jax.jit(optax_sam.sam_grad(loss_fn, 1.0, m=1, factored=False))(params, batch))
    assert error(True) < 2 * error(False)
