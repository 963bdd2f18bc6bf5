"""The user's own function on each image: its random draws, and stacking what it returns."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np
from PIL import Image

from shardkit.errors import UsageError


def seed_libraries(seed: int) -> None:
    """Seed the generators that transforms draw from. They belong to the whole process."""
    random.seed(seed)
    np.random.seed(seed >> 32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


def stack(results: Sequence[Any], keys: Sequence[str], *, ragged: bool) -> Any:
    """Stack arrays, tensors and numbers, also inside tuples and dicts. Anything else is listed.

    With `ragged`, as for boxes, a list is one record's value, and arrays of different shapes are
    listed too. Without it, a list is like a tuple, and different shapes are an error.
    """
    first = results[0]
    if not (ragged and _is_array(first)):
        for key, result in zip(keys, results, strict=True):
            if _form(result, ragged) != _form(first, ragged):
                raise UsageError(
                    f"The transform gave {_form(first, ragged)} for {keys[0]} but "
                    f"{_form(result, ragged)} for {key}, and a batch needs them alike. Resize in "
                    "the transform, or give image_size."
                )
    if isinstance(first, Mapping):
        return {name: stack([r[name] for r in results], keys, ragged=ragged) for name in first}
    if _is_tuple(first, ragged):
        parts = [stack(column, keys, ragged=ragged) for column in zip(*results, strict=True)]
        return _like(first, parts)
    if isinstance(first, Image.Image):
        results = [np.array(result) for result in results]
    if not _is_array(first) or len({_form(result, ragged) for result in results}) > 1:
        return list(results)
    if (torch := sys.modules.get("torch")) and torch.is_tensor(first):
        # In a worker, this stacks straight into shared memory.
        return torch.utils.data.default_collate([r.as_subclass(torch.Tensor) for r in results])
    return np.stack(results)


def each_column(function: Callable[[Any], Any], stacked: Any) -> Any:
    """Apply a function to each array, tensor or list in what `stack` returned."""
    if isinstance(stacked, dict):
        return {name: each_column(function, part) for name, part in stacked.items()}
    if isinstance(stacked, tuple):
        return _like(stacked, [each_column(function, part) for part in stacked])
    return function(stacked)


def _like(model: Any, parts: list[Any]) -> tuple[Any, ...]:
    return model._make(parts) if hasattr(model, "_make") else tuple(parts)


def _is_tuple(value: Any, ragged: bool) -> bool:
    return isinstance(value, tuple if ragged else tuple | list)


def _is_array(value: Any) -> bool:
    return isinstance(value, Number | Image.Image) or hasattr(value, "shape")


def _form(value: Any, ragged: bool) -> str:
    """Describe what must agree between records for their results to be stacked."""
    if isinstance(value, Mapping):
        return f"a dict of {sorted(map(str, value))}"
    if _is_tuple(value, ragged):
        return f"{len(value)} values"
    if isinstance(value, Image.Image):
        return f"a {value.mode} image of {value.width} x {value.height}"
    return f"the shape {tuple(np.shape(value))}" if _is_array(value) else "no array"
