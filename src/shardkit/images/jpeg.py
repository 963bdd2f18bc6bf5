"""What becomes of a JPEG: kept, mended, re-encoded or skipped."""

from __future__ import annotations

from shardkit.images import libjpeg, markers
from shardkit.images.encoding import Picture, encode
from shardkit.images.jpeg_header import Jpeg, read_jpeg
from shardkit.images.libjpeg import DecodeFault
from shardkit.images.resample import Pixels
from shardkit.images.rules import ImageRules
from shardkit.images.sizes import MAX_JPEG_SIDE, stored_size
from shardkit.images.verdicts import Accepted, Unusable, damaged, truncated

# Huffman coding spends a bit or more on each block of 64 pixels; this leaves a margin of two.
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
    if jpeg.data.rfind(markers.END, jpeg.scan_start) < 0:
        _mend_end(jpeg)
    notes = [f"mended: {fault}" for fault in jpeg.mends]
    conversions = _conversions(jpeg, rules)
    turns = jpeg.metadata.orientation != 1 and rules.orientation == "upright"
    resizes = size != (jpeg.width, jpeg.height)
    reduction = libjpeg.reduction_for(jpeg, size)
    is_ycbcr = jpeg.is_ycbcr and resizes and not turns and min(size) >= _MIN_YCBCR_SIDE
    try:
        if is_ycbcr:
            pixels = libjpeg.decode_ycbcr(jpeg, reduction)
        elif conversions or turns or resizes:
            pixels = libjpeg.decode(jpeg, reduction)
        else:
            # A repair is a guess until a decoder agrees with it, whichever check was asked for.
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
    if too_short and jpeg.frame not in markers.ARITHMETIC_FRAMES:
        raise truncated(f"{claim}, more than {len(jpeg.data):,} bytes can hold")


def _mend_end(jpeg: Jpeg) -> None:
    """Add the end marker if the picture before it is whole, or raise Unusable."""
    cut = truncated("The JPEG ends before its picture does")
    # An arithmetic decoder makes up missing data in silence, so nothing can show the picture whole.
    if jpeg.frame in markers.ARITHMETIC_FRAMES:
        raise cut
    # Zeros decode as picture data, so a run of them would pass for the part that never arrived.
    body = jpeg.data.rstrip(b"\0") if jpeg.data.endswith(bytes(4)) else jpeg.data
    jpeg.data = body + markers.END
    if not markers.has_every_scan(jpeg.data):
        raise cut
    try:
        libjpeg.check(jpeg)
    except DecodeFault:
        raise cut from None
    jpeg.mends.append("missing end marker")


def _conversions(jpeg: Jpeg, rules: ImageRules) -> list[str]:
    """Return a note for each feature that some training decoders lack."""
    notes = []
    if jpeg.frame == markers.LOSSLESS_FRAME:
        notes.append("converted from lossless JPEG")
    elif jpeg.frame in markers.ARITHMETIC_FRAMES:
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
    from shardkit.images.pillow_jpeg import decode_leniently  # Loads Pillow.

    pixels = decode_leniently(jpeg.data, reduction, rules)
    if pixels is None:
        raise damaged(complaint)
    # Only the first complaint is heard. Data that runs out after it leaves the last block grey.
    if (pixels[-1, -1] == _FILLER_GREY).all() or not markers.has_every_scan(jpeg.data):
        raise incomplete
    return pixels


def _picture(jpeg: Jpeg, pixels: Pixels, is_ycbcr: bool) -> Picture:
    profile, orientation = jpeg.metadata.profile, jpeg.metadata.orientation
    if jpeg.channels == 4:
        from shardkit.images.pillow_jpeg import adobe_cmyk_to_rgb  # Loads Pillow.

        pixels = adobe_cmyk_to_rgb(pixels, profile)
    size = jpeg.width, jpeg.height
    return Picture(pixels, size, orientation, profile, jpeg.is_420, is_ycbcr)
