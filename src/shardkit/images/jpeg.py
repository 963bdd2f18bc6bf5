"""Decide what becomes of a JPEG that the fast path did not take. The least change wins:

- kept, if it is sound;
- mended, if only its header or end marker is at fault, which changes no pixel;
- re-encoded, if it must be turned or shrunk, or is of a kind that training decoders lack;
- skipped, if part of the picture is missing, or is damaged and the rules do not say to salvage.
"""

from __future__ import annotations

from shardkit.images import libjpeg
from shardkit.images.encoding import Picture, encode
from shardkit.images.jpeg_header import (
    ARITHMETIC_FRAMES,
    END,
    LOSSLESS_FRAME,
    Jpeg,
    has_every_scan,
    read_jpeg,
)
from shardkit.images.libjpeg import DecodeFault
from shardkit.images.resample import Pixels
from shardkit.images.verdicts import (
    MAX_JPEG_SIDE,
    Accepted,
    ImageRules,
    Unusable,
    damaged,
    stored_size,
    truncated,
)

# Huffman coding spends at least a bit on each block of 64 pixels, so a byte holds at most 512.
# A header that claims twice that belongs to a file that was cut short.
_MAX_PIXELS_A_BYTE = 1024
_FILLER_GREY = 128
# The encoder infers the subsampling from the planes' sizes, which are ambiguous when tiny.
_MIN_YCBCR_SIDE = 16


def judge_jpeg(data: bytes, rules: ImageRules) -> Accepted:
    """Return the JPEG to store, re-encoded only if it has to be, or raise Unusable."""
    jpeg = read_jpeg(data)
    try:
        return _judge(jpeg, rules)
    except Unusable:
        # Bad ICC chunks are mended only where they would cost the picture. Release 1.0.0 packed
        # such files under --check header, --resize and --salvage, and `repair` needs those bytes.
        mended = read_jpeg(data, mend_profile=True)
        if mended.metadata.segments == jpeg.metadata.segments:
            raise
        return _judge(mended, rules)


def _judge(jpeg: Jpeg, rules: ImageRules) -> Accepted:
    size = stored_size(jpeg.width, jpeg.height, rules)
    _require_plausible_size(jpeg)
    if jpeg.data.rfind(END, jpeg.scan_start) < 0:
        _mend_end(jpeg)
    notes = [f"mended: {fault}" for fault in jpeg.mends]
    conversions = _conversions(jpeg, rules)
    turns = jpeg.metadata.orientation != 1 and rules.orientation == "upright"
    resizes = size != (jpeg.width, jpeg.height)
    reduction = libjpeg.reduction_for(jpeg, size)
    # A picture that is only shrunk stays in YCbCr, which saves converting it there and back.
    is_ycbcr = jpeg.is_ycbcr and resizes and not turns and min(size) >= _MIN_YCBCR_SIDE
    try:
        if is_ycbcr:
            pixels = libjpeg.decode_ycbcr(jpeg, reduction)
        elif conversions or turns or resizes:
            pixels = libjpeg.decode(jpeg, reduction)
        else:
            # A mended file is decoded even under --check header, to prove that the mend worked.
            if rules.check == "decode" or notes:
                libjpeg.check(jpeg)
            return Accepted(jpeg.data, *size, jpeg.channels, ", ".join(notes) or None)
    except DecodeFault as fault:
        pixels, is_ycbcr = _decode_despite(fault, jpeg, reduction, rules), False
        conversions.append(
            "converted from rare subsampling" if fault.is_rare_sampling else "salvaged: damaged"
        )
    return encode(_picture(jpeg, pixels, is_ycbcr), size, rules, notes + conversions)


def _require_plausible_size(jpeg: Jpeg) -> None:
    claim = f"The JPEG header gives a size of {jpeg.width:,} x {jpeg.height:,}"
    if max(jpeg.width, jpeg.height) > MAX_JPEG_SIDE:
        raise Unusable(
            "too_large", f"{claim}, and decoders stop at {MAX_JPEG_SIDE:,}. Cut it into tiles."
        )
    too_short = jpeg.width * jpeg.height > _MAX_PIXELS_A_BYTE * len(jpeg.data)
    if too_short and jpeg.frame not in ARITHMETIC_FRAMES:
        raise truncated(f"{claim}, more than {len(jpeg.data):,} bytes can hold")


def _mend_end(jpeg: Jpeg) -> None:
    """Add the end marker if the picture before it is whole, or raise Unusable."""
    cut = truncated("The JPEG ends before its picture does")
    # An arithmetic decoder makes up missing data in silence, so nothing can show the picture whole.
    if jpeg.frame in ARITHMETIC_FRAMES:
        raise cut
    # Zeros decode as picture data, so a run of them would pass for the part that never arrived.
    body = jpeg.data.rstrip(b"\0") if jpeg.data.endswith(bytes(4)) else jpeg.data
    jpeg.data = body + END
    if not has_every_scan(jpeg.data):
        raise cut
    try:
        libjpeg.check(jpeg)
    except DecodeFault:
        raise cut from None
    jpeg.mends.append("missing end marker")


def _conversions(jpeg: Jpeg, rules: ImageRules) -> list[str]:
    """Return a note for each feature that some training decoders lack."""
    notes = []
    if jpeg.frame == LOSSLESS_FRAME:
        notes.append("converted from lossless JPEG")
    elif jpeg.frame in ARITHMETIC_FRAMES:
        notes.append("converted from arithmetic JPEG")
    if jpeg.channels == 4:
        notes.append("converted from CMYK")
        if jpeg.metadata.adobe_transform is None:
            if not rules.salvage:
                raise Unusable(
                    "unsupported",
                    "The CMYK JPEG has no Adobe marker, so decoders disagree on whether it is a "
                    "negative. --salvage reads it as Pillow does.",
                )
            notes.append("salvaged: no Adobe marker")
    return notes


def _decode_despite(fault: DecodeFault, jpeg: Jpeg, reduction: int, rules: ImageRules) -> Pixels:
    """Return what a forgiving decoder makes of the file, if the rules allow and it is whole."""
    incomplete = damaged("The JPEG's data runs out early: part of it was lost or overwritten")
    if fault.ran_out:
        raise incomplete
    complaint = f'The JPEG decoder reports "{fault}"'
    if not (rules.salvage or fault.is_rare_sampling):
        raise Unusable(
            "damaged", f"{complaint}. --salvage re-encodes such a file if it still decodes whole."
        )
    from shardkit.images.pillow import decode_leniently  # Loads Pillow.

    pixels = decode_leniently(jpeg.data, reduction, rules)
    if pixels is None:
        raise damaged(complaint)
    # The strict decoder stopped at its first warning, so the data may still run out further on.
    # libjpeg then fills the rest with grey, which shows in the last pixel.
    if (pixels[-1, -1] == _FILLER_GREY).all() or not has_every_scan(jpeg.data):
        raise incomplete
    return pixels


def _picture(jpeg: Jpeg, pixels: Pixels, is_ycbcr: bool) -> Picture:
    profile, orientation = jpeg.metadata.profile, jpeg.metadata.orientation
    if jpeg.channels == 4:
        from shardkit.images.pillow import adobe_cmyk_to_rgb  # Loads Pillow.

        pixels = adobe_cmyk_to_rgb(pixels, profile)
    size = jpeg.width, jpeg.height
    return Picture(pixels, size, orientation, profile, jpeg.is_420, is_ycbcr)
