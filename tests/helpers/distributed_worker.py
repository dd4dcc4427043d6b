"""One of the processes of test_distributed.py. It prints its devices' results as JSON."""

import json
import sys

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import optax_sam
from helpers import loop_oracle as oracle

SIZE, M = 12, 5


def main(address, process_id):
    jax.distributed.initialize(
        address,
        2,
        process_id,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    params, batch = oracle.make_problem(SIZE)
    half = slice(process_id * SIZE // 2, (process_id + 1) * SIZE // 2)
    sharding = NamedSharding(mesh, P("data"))
    batch = jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x[half]), batch)

    def gradient(**options):
        return optax_sam.sam_grad(oracle.loss_fn, oracle.RHO, **options)

    def mapped(fn):
        return jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("data")), out_specs=P())

    functions = {
        "whole": mapped(gradient(axis_name="data")),
        "groups": mapped(gradient(axis_name="data", m=M)),
        "jit": gradient(microbatch_size=4),
    }
    results = jax.jit(
        lambda *args: {name: fn(*args) for name, fn in functions.items()},
        out_shardings=NamedSharding(mesh, P()),
    )(params, batch)
    replicas = [
        jax.tree.map(lambda x, i=i: np.asarray(x.addressable_data(i)).tolist(), results)
        for i in range(jax.local_device_count())
    ]
    print("results", json.dumps(replicas))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
