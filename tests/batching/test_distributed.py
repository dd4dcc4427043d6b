"""Two real processes on loopback, with two devices each."""

import contextlib
import json
import os
import socket
import subprocess
import sys

import numpy as np
import pytest
from helpers import distributed_worker as worker
from helpers import loop_oracle as oracle
from helpers.compare import assert_leaves_close


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.slow
def test_two_processes_equal_one_device_and_each_other(tmp_path):
    address = free_address()
    environment = {
        # The processes must reach each other directly.
        **{name: value for name, value in os.environ.items() if "proxy" not in name.lower()},
        "PYTHONPATH": os.pathsep.join(sys.path),
        "JAX_PLATFORMS": "cpu",
        "JAX_CPU_COLLECTIVES_IMPLEMENTATION": "gloo",
        "JAX_NUM_CPU_DEVICES": "2",
    }
    logs = [tmp_path / f"{process_id}.log" for process_id in range(2)]
    with contextlib.ExitStack() as stack:
        processes = []
        for process_id, log in enumerate(logs):
            command = [sys.executable, "-m", worker.__name__, address, str(process_id)]
            output = stack.enter_context(log.open("w"))
            process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
            stack.enter_context(process)
            stack.callback(process.kill)
            processes.append(process)
        codes = [process.wait(timeout=900) for process in processes]
    texts = [log.read_text() for log in logs]
    assert codes == [0, 0], texts

    lines = [line for text in texts for line in text.splitlines() if line.startswith("results")]
    replicas = [replica for line in lines for replica in json.loads(line.removeprefix("results"))]
    assert replicas == replicas[:1] * 4
    for name, m in {"whole": None, "groups": worker.M, "jit": None}.items():
        _, expected = oracle.sam(*oracle.make_problem(worker.SIZE), m)
        assert_leaves_close({k: np.array(x) for k, x in replicas[0][name].items()}, expected)
