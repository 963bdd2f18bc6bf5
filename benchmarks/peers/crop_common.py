"""What the decoding scripts share: the same crops, and the same timed loop."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

BATCH = 64
SIDE = 224
RESIZE = 256
WARM_UP_SECONDS = 0.7


class Maths(NamedTuple):
    """A library's own functions, so that its pipeline needs no Python to choose a crop."""

    exp: Callable[..., Any]
    sqrt: Callable[..., Any]
    floor: Callable[..., Any]
    minimum: Callable[..., Any]


def box(job: str, maths: Maths, width: Any, height: Any, draws: Sequence[Any]) -> list[Any]:
    """Return top, left, height and width, as shardkit draws them from four numbers in [0, 1).

    The libraries' own random crops draw again when a box does not fit, and so favour small ones.
    """
    if job == "evaluation":
        wide = tall = maths.minimum(width, height) * (SIDE / RESIZE)
        down = across = 0.5
    else:
        aspect = maths.exp((2 * draws[0] - 1) * math.log(4 / 3))
        area = (0.08 + 0.92 * draws[1]) * width * height
        wide = maths.minimum(maths.sqrt(area * aspect), maths.minimum(width, height * aspect))
        tall, down, across = wide / aspect, draws[2], draws[3]
    wide, tall = maths.floor(wide + 0.5), maths.floor(tall + 0.5)
    return [maths.floor((height - tall) * down), maths.floor((width - wide) * across), tall, wide]


def timed(
    batches: Iterable[Any], seconds: float, cpu: Callable[[], float] = time.process_time
) -> dict[str, float]:
    """Measure a steady stream of batches of pixels, which must not end first."""
    stream = iter(batches)
    if sorted(shape := tuple(next(stream).shape)) != sorted((BATCH, SIDE, SIDE, 3)):
        raise SystemExit(f"A batch has the shape {shape}.")
    for duration in (WARM_UP_SECONDS, seconds):
        images, started, cpu_before = 0, time.perf_counter(), cpu()
        while (elapsed := time.perf_counter() - started) < duration:
            # Two workers finish their batches at about the same time.
            next(stream), next(stream)
            images += 2 * BATCH
    return {"rate": images / elapsed, "cpu": (cpu() - cpu_before) / images}
