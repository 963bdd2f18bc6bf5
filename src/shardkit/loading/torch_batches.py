"""A Batch as tensors, for both torch adapters."""

from __future__ import annotations

from dataclasses import fields
from typing import Any

import numpy as np

from shardkit.errors import import_extra
from shardkit.loading.batch import Batch
from shardkit.loading.transforms import each_column

torch = import_extra("torch", "torch")


def tensor_fields(batch: Batch) -> dict[str, Any]:
    """Return the batch's fields by name, with every array of numbers as a tensor.

    Where the images were decoded on a GPU, the other tensors follow them there.
    """
    device = batch.images.device if torch.is_tensor(batch.images) else "cpu"

    def tensor(column: Any) -> Any:
        if isinstance(column, list) and column and isinstance(column[0], np.ndarray):
            return [tensor(item) for item in column]
        if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
            column = np.require(column, requirements=["C", "W"])  # as torch wants them
            return torch.from_numpy(column).to(device, non_blocking=True)
        return column

    return {field.name: each_column(tensor, getattr(batch, field.name)) for field in fields(Batch)}
