"""COCO's run-length masks, and how to shrink one.

A mask is read down each column in turn. `counts` gives the lengths of its runs, starting with one
of background. It is a list, or text with six bits to a character: five of a number, low bits first,
and one that says that more follow. From the fourth on, a number in text is the difference from the
run two before it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

_FIRST_CHARACTER = ord("0")
_MORE, _NEGATIVE, _BITS = 0x20, 0x10, 0x1F


def resized(mask: dict[str, Any], old: tuple[int, int], new: tuple[int, int]) -> dict[str, Any]:
    """Return the mask at the new width and height, by the nearest pixel and in the same form."""
    (width, height), counts = old, mask["counts"]
    runs = _from_text(counts) if isinstance(counts, str) else counts
    if list(mask["size"]) != [height, width] or sum(runs) != width * height:
        raise ValueError(f"its run lengths do not cover {width} x {height} pixels")
    across, down = ((2 * np.arange(n) + 1) * o // (2 * n) for o, n in zip(old, new, strict=True))
    pixels = np.repeat(np.arange(len(runs)) % 2 == 1, runs).reshape(width, height)
    changes = np.flatnonzero(np.diff(pixels[across].take(down, 1).ravel(), prepend=False))
    runs = np.diff(changes, prepend=0, append=new[0] * new[1]).tolist()
    counts = _to_text(runs) if isinstance(counts, str) else runs
    return {**mask, "size": [new[1], new[0]], "counts": counts}


def _from_text(text: str) -> list[int]:
    runs: list[int] = []
    number = shift = 0
    for code in (ord(char) - _FIRST_CHARACTER for char in text):
        number, shift = number | (code & _BITS) << shift, shift + 5
        if not code & _MORE:
            number -= bool(code & _NEGATIVE) << shift
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs


def _to_text(runs: list[int]) -> str:
    codes = []
    for position, run in enumerate(runs):
        number, more = run - (runs[position - 2] if position > 2 else 0), True
        while more:
            code, number = number & _BITS, number >> 5
            more = number != (-1 if code & _NEGATIVE else 0)
            codes.append(_FIRST_CHARACTER + code + _MORE * more)
    return bytes(codes).decode()
