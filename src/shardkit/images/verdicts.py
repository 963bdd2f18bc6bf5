"""The terms of judging: the rules that go in, and the verdicts that come out.

`ImageRules` holds the user's options. The verdict is `Accepted`, with the JPEG to store, or
`Skipped`, with a reason. Inside this package a skip travels as the exception `Unusable`.
`stored_size` applies the rules on size, which are the same for every format.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

DEFAULT_MAX_PIXELS = 500_000_000
DEFAULT_MAX_BYTES = 500_000_000
MAX_JPEG_SIDE = 65_500
# TensorFlow refuses a JPEG of 2^29 samples or more. Pillow's default limit is the same number.
MAX_STORED_PIXELS = (1 << 29) // 3


@dataclass(frozen=True, kw_only=True, slots=True)
class ImageRules:
    """How hard to check an image, and what may be changed. The caller checks the values."""

    check: Literal["decode", "header"] = "decode"
    resize: int | None = None
    quality: int = 95
    orientation: Literal["upright", "keep"] = "upright"
    salvage: bool = False
    max_pixels: int = DEFAULT_MAX_PIXELS


Reason = Literal[
    "empty",
    "not_an_image",
    "truncated",
    "damaged",
    "too_large",
    "unsupported",
    "high_bit_depth",
    "multiple_frames",
]


class Reshaped(NamedTuple):
    """How an image's geometry was changed. It was shrunk if `size` is not the stored size."""

    size: tuple[int, int]  # width and height after turning, and before shrinking
    turned: bool
    swapped: bool  # the turn changed its width and height


class Accepted(NamedTuple):
    """A JPEG to store. `note` says what was changed, and is None if the bytes are the source's."""

    data: bytes
    width: int
    height: int
    channels: int
    note: str | None
    reshaped: Reshaped | None = None


class Skipped(NamedTuple):
    """An image to leave out. `reason` is a `Reason`; `detail` is a sentence with the way on."""

    reason: str
    detail: str


class Unusable(Exception):
    """Carries a skip from deep inside a decoder up to `judge`, which never lets it out."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(reason, detail)
        self.verdict = Skipped(reason, detail)


def truncated(fault: str) -> Unusable:
    return Unusable("truncated", f"{fault}. Copy or download the file again.")


def damaged(fault: str) -> Unusable:
    return Unusable("damaged", f"{fault}. Replace the file with a good copy.")


def too_many_pixels(rules: ImageRules, size: str = "The image") -> Unusable:
    return Unusable(
        "too_large",
        f"{size} is over the limit of {rules.max_pixels:,} pixels. "
        "If it is meant to be that large, raise --max-image-pixels.",
    )


def stored_size(width: int, height: int, rules: ImageRules) -> tuple[int, int]:
    """Return the size to store a picture at, never larger than it is, or raise Unusable."""
    if width * height > rules.max_pixels:
        raise too_many_pixels(rules, f"{width:,} x {height:,}")
    shorter = min(width, height)
    if rules.resize is not None and shorter > rules.resize:
        width = (width * rules.resize + shorter // 2) // shorter
        height = (height * rules.resize + shorter // 2) // shorter
    # Halving is the step that a JPEG decoder takes by itself, without holding the full picture.
    while width * height > MAX_STORED_PIXELS:
        width, height = -(-width // 2), -(-height // 2)
    if max(width, height) > MAX_JPEG_SIDE:
        raise Unusable(
            "too_large",
            f"{width:,} x {height:,} does not fit in a JPEG, whose sides end at "
            f"{MAX_JPEG_SIDE:,} pixels. Cut it into tiles, or shrink it with --resize.",
        )
    return width, height
