"""Valid images of kinds that Pillow cannot write, built by hand."""

import io
import struct
import zlib

import numpy as np
from PIL import Image

from tests.support.awkward import DHT, EOI, SOF0, SOS, encode, overwrite, picture, segment


def jpeg_segment(marker, payload):
    return struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload


def with_segment(jpeg, marker, payload):
    return jpeg[:2] + jpeg_segment(marker, payload) + jpeg[2:]


def lossless_jpeg(grey):
    """Predict each sample from its left neighbour; code a difference's size in four bits."""
    samples = np.asarray(grey, int)
    predicted = np.roll(samples, 1, axis=1)
    predicted[:, 0] = [128, *samples[:-1, 0]]
    bits = ""
    for difference in (samples - predicted).ravel().tolist():
        size = abs(difference).bit_length()
        value = difference if difference > 0 else difference + (1 << size) - 1
        bits += f"{size:04b}" + (f"{value:0{size}b}" if size else "")
    bits += "1" * (-len(bits) % 8)
    return (
        b"\xff\xd8"
        + jpeg_segment(0xC3, struct.pack(">BHH", 8, grey.height, grey.width) + b"\1\1\x11\0")
        + jpeg_segment(DHT, bytes([0, 0, 0, 0, 9, *[0] * 12, *range(9)]))
        + jpeg_segment(SOS, b"\1\1\0\1\0\0")
        + int(bits, 2).to_bytes(len(bits) // 8).replace(b"\xff", b"\xff\0")
        + EOI
    )


def arithmetic_jpeg():
    """An arithmetic decoder reads an empty scan as zero bits, which make a valid picture."""
    jpeg = encode(picture().convert("L").crop((0, 0, 16, 16)))
    return overwrite(jpeg, segment(jpeg, SOF0)[0] + 1, b"\xc9")[: segment(jpeg, SOS)[1]] + EOI


def rarely_sampled_jpeg():
    """Regroup the 900 blocks of a JPEG whose channels share their tables, sampled as 3:1:1."""
    jpeg = encode(picture(), keep_rgb=True)
    frame, _ = segment(jpeg, SOF0)
    return overwrite(overwrite(jpeg, frame + 5, struct.pack(">HH", 144, 240)), frame + 11, b"\x31")


def flat_jpeg(width, height):
    """Return a mid-grey colour JPEG, sides in multiples of 16, without ever holding its pixels."""
    jpeg = encode(Image.new("RGB", (16, 16), (128, 128, 128)))
    scan = segment(jpeg, SOS)[1]
    header = overwrite(jpeg[:scan], segment(jpeg, SOF0)[0] + 5, struct.pack(">HH", height, width))
    return header + jpeg[scan:-2] * (width // 16 * (height // 16)) + EOI


def rgb_png(width, height, depth, rows):
    """Return a PNG that claims this size and depth, whatever `rows` hold."""

    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, 2, 0, 0, 0))
        + chunk(b"IDAT", zlib.compress(b"".join(b"\0" + row for row in rows)))
        + chunk(b"IEND", b"")
    )


def ink_profile():
    """Return a CMYK ICC profile in which any ink prints grey, darker the more there is."""
    identity = struct.pack(">9i", *(65536 * (cell % 4 == 0) for cell in range(9)))
    ramp = bytes(range(256))
    grid = b"".join(bytes((255 if corner == 0 else 0, 128, 128)) for corner in range(16))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + grid + ramp * 3
    body = struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    header = struct.pack(">I4xI", 128 + len(body), 0x02100000) + b"prtrCMYKLab " + bytes(12)
    return (header + b"acsp").ljust(128, b"\0") + body


def heic(first, *others, **options):
    """Return a HEIC file, without registering the format with Pillow."""
    import pillow_heif

    file, buffer = pillow_heif.HeifFile(), io.BytesIO()
    for image in (first, *others):
        file.add_from_pillow(image)
    file.save(buffer, quality=90, enc_params={"preset": "ultrafast"}, **options)
    return buffer.getvalue()
