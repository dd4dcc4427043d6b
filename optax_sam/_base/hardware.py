"""What a program is planned for: the kind of device, and the memory to spend on it.

These choices affect speed and memory only, so a program planned for one device is right on any.
"""

import contextlib
from collections.abc import Iterator

import jax

MIB, GIB = 2**20, 2**30
_MEMORY_IF_UNREPORTED = 8 * GIB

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
    memory = (device.memory_stats() or {}).get("bytes_limit") or _MEMORY_IF_UNREPORTED
    # Like cards differ by a few MiB, and all the hosts of a job must make the same plan.
    return memory - memory % GIB or memory


def is_cpu() -> bool:
    return _accelerator_memory() is None


def batch_budget(on_cpu: int) -> int:
    """The bytes for the examples in flight. The rest holds parameters, their state and the sums."""
    memory = _accelerator_memory()
    return on_cpu if memory is None else memory // 4


def gram_budget() -> int:
    """The bytes for each of the two blocks of gradients that a Gram matrix multiplies.

    Gradients are computed again for each pair of blocks, so even a CPU gains from large blocks.
    """
    memory = _accelerator_memory()
    return 256 * MIB if memory is None else memory // 8
