"""What a program is planned for: the kind of device, and the memory to spend on it.

These choices affect speed, memory and rounding only, so a plan for one device is right on any.
"""

import contextlib
import os
import pathlib
import re
from typing import Any

import jax

MIB, GIB = 2**20, 2**30
_MEMORY_IF_UNREPORTED = 8 * GIB
# For a device that is not at hand, and whose name does not give its memory in GiB.
_NOMINAL_GIB = {"H100": 80, "H200": 141, "B200": 180, "L40S?": 48, "L4": 24, "A10G?": 24, "T4": 16}
_NOMINAL_GIB |= {"GH200": 96, "v4": 32, "v5 lite": 16, "v5p?": 95, "v6 lite": 32}
_SHARE_OF_A_GPU = 0.75  # What JAX takes of a card by default.
_OWN_GROUPS, _GROUPS_ROOT = pathlib.Path("/proc/self/cgroup"), pathlib.Path("/sys/fs/cgroup")

# The accelerator's bytes, 0 for a CPU, or None outside `accelerator` and `of`. Unlike a global
# variable, this context is included in the key of JAX's tracing cache.
_planned_memory = jax.make_user_context(default_value=None)


def accelerator(memory: int) -> contextlib.AbstractContextManager[Any]:
    """A context that plans for a GPU or TPU with `memory` bytes, wherever the arrays are."""
    return _planned_memory(memory)


def of(arrays: Any) -> contextlib.AbstractContextManager[Any]:
    """A context that plans for the devices that hold a tree of arrays."""
    return _planned_memory(_accelerator_memory(arrays))


def _device(arrays: Any) -> Any:
    """One of the devices that hold the arrays. A traced array shows only its mesh's kind."""
    arrays = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    meshes = [*(jax.typeof(x).sharding.mesh for x in arrays), jax.sharding.get_abstract_mesh()]
    found = [mesh.abstract_device for mesh in meshes if mesh.abstract_device]
    concrete = [x for x in arrays if not isinstance(x, jax.core.Tracer)]
    found += [device for x in concrete if x.committed for device in x.devices()]
    default = jax.config.jax_default_device  # A device, the name of a platform, or None.
    if found or isinstance(default, jax.Device):
        return found[0] if found else default
    return jax.local_devices(backend=default)[0]


def _accelerator_memory(arrays: Any = None) -> int:
    """The bytes that JAX may use on each device, or 0 for a CPU."""
    if _planned_memory.value is not None:
        return _planned_memory.value
    device = _device(arrays)
    if device.platform == "cpu":
        return 0
    for local in jax.local_devices():
        if local.device_kind == device.device_kind:
            return _rounded((local.memory_stats() or {}).get("bytes_limit", -1))
    sizes = [int(size) for size in re.findall(r"(\d+)GB", device.device_kind)]
    sizes += [n for name, n in _NOMINAL_GIB.items() if re.search(rf"{name}\b", device.device_kind)]
    share = 1 if device.platform == "tpu" else _SHARE_OF_A_GPU
    return _rounded(int(share * min(sizes) * GIB) if sizes else -1)


def _container_limits() -> list[int]:
    """The memory limits of this process's control group, and of the groups that it lies in."""
    files = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):  # Versions 2 and 1.
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            own = pathlib.PurePath(path.lstrip("/"))
            files += [_GROUPS_ROOT / controllers / group / name for group in (own, *own.parents)]
    limits = [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit.isdigit()]


def _host_memory() -> int:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if os.name == "posix" else -1
    return _rounded(min([memory, *_container_limits()]))


def _rounded(memory: int) -> int:
    # Cards of one model differ by a few MiB, and all the hosts of a job must make the same plan.
    return memory - memory % GIB or memory if memory > 0 else _MEMORY_IF_UNREPORTED


def is_cpu(arrays: Any = None) -> bool:
    """Whether the plan is for a CPU. Outside `of`, the arrays decide, or else the default."""
    return not _accelerator_memory(arrays)


def batch_budget(on_cpu: int, parameters: int) -> int:
    """The bytes for the examples that run at once, given the bytes that the `parameters` take.

    A CPU gets `on_cpu`. An accelerator gets half of the memory left by the parameters, their
    gradient and Adam's state, and at least a quarter of all its memory.
    """
    memory = _accelerator_memory()
    return max(memory // 4, (memory - 4 * parameters) // 2) or on_cpu


def gram_budget() -> int:
    """The bytes for the examples that run at once for a Gram matrix, which is faster with many."""
    return _accelerator_memory() // 8 or 256 * MIB


def storage_budget(devices: int) -> int:
    """The bytes on each device for gradients that would otherwise be computed again."""
    return (_accelerator_memory() or _host_memory() // devices) // 4
