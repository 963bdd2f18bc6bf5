"""Which rank this process is, of how many.

The answer changes when a framework joins its processes, so a loader asks as each loop starts.
"""

from __future__ import annotations

import json
import os
import sys
from operator import attrgetter
from typing import Any, NamedTuple

from shardkit.errors import UsageError
from shardkit.loading.options import whole
from shardkit.loading.state import MAX_COUNT

# These count tasks, which may as well be independent jobs, so they are only a reason to warn.
_TASK_COUNTS = ("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "PMI_SIZE")


class Place(NamedTuple):
    rank: int
    world_size: int
    source: str
    doubt: str | None = None  # a sign that there may be other ranks after all


def find_place(rank: int | None, world_size: int | None) -> Place:
    """Take the arguments, or else ask the frameworks in use and the launcher's variables."""
    if rank is None and world_size is None:
        found = (
            _torch()
            or _torch_xla()
            or _jax()
            or _variables("RANK", "WORLD_SIZE")
            or _tf_config()
            or _variables("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE")
            or Place(0, 1, "the default, as no distributed job was found", _sign_of_others())
        )
    elif world_size is None or (rank is None and world_size != 1):
        raise UsageError("Give both rank and world_size, or neither to have them detected.")
    else:
        found = Place(0 if rank is None else rank, world_size, "the arguments")
    count = whole(f"The world size (from {found.source})", found.world_size, 1, MAX_COUNT)
    own = whole(f"The rank (from {found.source})", found.rank, 0, count - 1)
    return found._replace(rank=own, world_size=count)


def _torch() -> Place | None:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return Place(group.get_rank(), group.get_world_size(), "torch.distributed")
    return None


def _torch_xla() -> Place | None:
    """Like JAX, it is asked only once it has started: asking would take the devices."""
    if not _loaded("torch_xla", "_XLAC._xla_runtime_is_initialized", bool)():
        return None
    runtime = sys.modules["torch_xla"].runtime
    if runtime.is_spmd():  # one process feeds all the devices of its host
        return Place(runtime.process_index(), runtime.process_count(), "torch_xla")
    return Place(runtime.global_ordinal(), runtime.world_size(), "torch_xla")


def _jax() -> Place | None:
    """Ask only a JAX that has started. Asking starts it, and then it cannot join a cluster."""
    if not (jax := sys.modules.get("jax")):
        return None
    joined = (
        _loaded("jax", "distributed.is_initialized", bool)()
        or _loaded("jax._src.distributed", "global_state.client") is not None  # before JAX 0.5.1
    )
    # The hosts of a TPU slice find each other when the backend starts, without joining.
    started = _loaded("jax._src.xla_bridge", "backends_are_initialized", bool)()
    if joined or (started and jax.process_count() > 1):
        return Place(jax.process_index(), jax.process_count(), "JAX")
    return None


def _loaded(module: str, name: str, default: Any = None) -> Any:
    """Return a name in a module, if the program has imported a version that has it."""
    try:
        return attrgetter(name)(sys.modules.get(module))
    except AttributeError:
        return default


def _variables(rank_name: str, size_name: str) -> Place | None:
    rank, world_size = os.environ.get(rank_name, ""), os.environ.get(size_name, "")
    if not rank and world_size in ("", "1"):
        return None
    try:
        return Place(int(rank), int(world_size), f"{rank_name} and {size_name}")
    except ValueError:
        raise UsageError(
            f"{rank_name} is {rank!r} and {size_name} is {world_size!r}. Set both to whole "
            "numbers, start the loop once the processes have joined, or pass rank and world_size."
        ) from None


def _sign_of_others() -> str | None:
    for name in _TASK_COUNTS:
        if count := os.environ.get(name):
            return None if count == "1" else f"{name} is {count}"
    if "," in os.environ.get("TPU_WORKER_HOSTNAMES", ""):
        return "TPU_WORKER_HOSTNAMES names several hosts"
    return None


def _tf_config() -> Place | None:
    try:
        config = json.loads(os.environ.get("TF_CONFIG") or "{}")
        if not config.get("cluster"):
            return None
        task = config["task"]
        if task["type"] in ("evaluator", "ps"):
            return Place(0, 1, f"TF_CONFIG, where the {task['type']} task is no trainer")
        trainers = [
            (kind, index)
            for kind in ("chief", "master", "worker")
            for index in range(len(config["cluster"].get(kind, ())))
        ]
        return Place(trainers.index((task["type"], int(task["index"]))), len(trainers), "TF_CONFIG")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(
            "TF_CONFIG is not JSON with a cluster and a task that is part of it. Correct it, or "
            "pass rank and world_size."
        ) from error
