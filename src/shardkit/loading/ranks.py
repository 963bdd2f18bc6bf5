"""Which rank this process is, of how many."""

from __future__ import annotations

import json
import os
import sys
from operator import attrgetter
from typing import Any, NamedTuple

from shardkit.errors import UsageError


class Place(NamedTuple):
    rank: int
    world_size: int
    source: str


def find_place(rank: int | None, world_size: int | None) -> Place:
    """Take the arguments, or else ask the frameworks in use and the launcher's variables."""
    if rank is None and world_size is None:
        found = _torch() or _jax() or _variables() or _tf_config()
        return found or Place(0, 1, "the default, as no distributed job was found")
    if world_size is None or (rank is None and world_size != 1):
        raise UsageError("Give both rank and world_size, or neither to have them detected.")
    return Place(0 if rank is None else rank, world_size, "the arguments")


def _torch() -> Place | None:
    group = sys.modules.get("torch.distributed")
    if group and group.is_available() and group.is_initialized():
        return Place(group.get_rank(), group.get_world_size(), "torch.distributed")
    return None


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


def _variables() -> Place | None:
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if not rank and world_size in ("", "1"):
        return None
    try:
        return Place(int(rank), int(world_size), "RANK and WORLD_SIZE")
    except ValueError:
        raise UsageError(
            f"RANK is {rank!r} and WORLD_SIZE is {world_size!r}. Set both to whole numbers, or "
            "pass rank and world_size."
        ) from None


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
