"""Data-parallel SAM that gives the same result on one device, several devices or processes.

python examples/data_parallel.py
JAX_NUM_CPU_DEVICES=4 python examples/data_parallel.py
python examples/data_parallel.py --coordinator 127.0.0.1:9911 --processes 2 --process-id 0 &
python examples/data_parallel.py --coordinator 127.0.0.1:9911 --processes 2 --process-id 1
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_sam

BATCH_SIZE, FEATURES, HIDDEN, CLASSES = 64, 16, 32, 4


def loss_fn(params, batch):
    features, labels = batch
    logits = jnp.tanh(features @ params["hidden"]) @ params["output"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def make_step(tx, mesh):
    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P())
    def step(params, state, batch):
        # SAM takes both gradients and averages them over the devices, so no pmean is needed.
        updates, state = tx.update(None, state, params, value_fn=loss_fn, batch=batch)
        return optax.apply_updates(params, updates), state

    return step


def spread(tree, mesh, spec):
    """Global arrays, of which each process loads only what its own devices hold."""
    sharding = NamedSharding(mesh, spec)
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
    )


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--quick", action="store_true", help="train for 20 steps, not 300")
    parser.add_argument("--m", type=int, help="examples to an ascent (default: the whole batch)")
    parser.add_argument("--coordinator", help="host:port of process 0, for several processes")
    parser.add_argument("--processes", type=int)
    parser.add_argument("--process-id", type=int)
    return parser.parse_args()


def main():
    args = parse_arguments()
    if args.coordinator:
        jax.distributed.initialize(
            args.coordinator,
            args.processes,
            args.process_id,
            coordinator_bind_address=args.coordinator,
        )
    if BATCH_SIZE % jax.device_count():
        raise SystemExit(f"{jax.device_count()} devices cannot share {BATCH_SIZE} examples evenly.")
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    print(f"devices: {jax.device_count()}, processes: {jax.process_count()}")

    # Every process draws the same numbers.
    rng = np.random.default_rng(0)
    teacher = rng.normal(size=(FEATURES, CLASSES))
    shapes = {"hidden": (FEATURES, HIDDEN), "output": (HIDDEN, CLASSES)}
    params = {name: np.float32(rng.normal(0, s[0] ** -0.5, s)) for name, s in shapes.items()}

    tx = optax.chain(optax_sam.sam(0.05, m=args.m, axis_name="data"), optax.sgd(0.3, momentum=0.9))
    params, state = spread(jax.device_get((params, tx.init(params))), mesh, P())
    step = make_step(tx, mesh)

    steps = 20 if args.quick else 300
    for count in range(1, steps + 1):
        features = rng.normal(size=(BATCH_SIZE, FEATURES)).astype(np.float32)
        labels = (features @ teacher).argmax(axis=1).astype(np.int32)
        params, state = step(params, state, spread((features, labels), mesh, P("data")))
        # Waiting keeps the loop from queueing batches faster than they are used.
        jax.block_until_ready(params)
        if count % (steps // 5) == 0:
            print(f"step {count}: loss {optax_sam.get_info(state).loss:.6f}")
    print(f"parameter norm {optax.tree.norm(jax.device_get(params)):.7f}")


if __name__ == "__main__":
    main()
