"""What a program is planned for: the kind of device, and the memory to spend on it.

These choices affect speed and memory only, so a program planned for one device is right on any.
"""

import contextlib
import os
import pathlib
from collections.abc import Iterator

import jax

MIB, GIB = 2**20, 2**30
_MEMORY_IF_UNREPORTED = 8 * GIB
# Where a container's limit is, under versions 2 and 1 of Linux's control groups.
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

# Unlike a global variable, this is part of the key under which JAX keeps what it has traced.
_stated_memory = jax.make_user_context(default_value=None)


@contextlib.contextmanager
def accelerator(memory: int) -> Iterator[None]:
    """Plans for a GPU or TPU with so many bytes, whatever the device at hand."""
    with _stated_memory(memory):
        yield


def _accelerator_memory() -> int | None:
    """The bytes that JAX may use on the default device, or None for a CPU."""
    if _stated_memory.value is not None:
        return _stated_memory.value
    chosen = jax.config.jax_default_device  # A device, the name of a platform, or None.
    device = chosen if isinstance(chosen, jax.Device) else jax.local_devices(backend=chosen)[0]
    if device.platform == "cpu":
        return None
    return _rounded((device.memory_stats() or {}).get("bytes_limit", -1))


def _host_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else -1
    limits = [path.read_text().strip() for path in map(pathlib.Path, _LIMITS) if path.exists()]
    return _rounded(min([memory, *map(int, filter(str.isdigit, limits))]))


def _rounded(memory: int) -> int:
    # Like cards differ by a few MiB, and all the hosts of a job must make the same plan.
    return memory - memory % GIB or memory if memory > 0 else _MEMORY_IF_UNREPORTED


def is_cpu() -> bool:
    return _accelerator_memory() is None


def batch_budget(on_cpu: int) -> int:
    """The bytes for the examples in flight. The rest holds parameters, their state and the sums."""
    memory = _accelerator_memory()
    return on_cpu if memory is None else memory // 4


def gram_budget() -> int:
    """The bytes for the examples in flight for a Gram matrix, whose products want many at once."""
    memory = _accelerator_memory()
    return 256 * MIB if memory is None else memory // 8


def storage_budget(devices: int) -> int:
    """The bytes on each device for gradients that would otherwise be computed again."""
    return (_accelerator_memory() or _host_memory() // devices) // 4
