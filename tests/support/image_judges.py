"""Other people's decoders as judges of what `shardkit.images` accepts."""

import io
import warnings

import numpy as np
from PIL import Image

from shardkit.images import Accepted, ImageRules, Skipped, judge


def opened(data):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        image = Image.open(io.BytesIO(data))
        image.load()
    return image


def accepted(data, **rules):
    """Return the verdict, having checked it against Pillow and that judging again keeps it."""
    verdict = judge(data, ImageRules(**rules))
    assert isinstance(verdict, Accepted), verdict
    image = opened(verdict.data)
    assert image.format in ("JPEG", "MPO")
    assert (*image.size, len(image.getbands())) == verdict[1:4]
    assert (verdict.note is None) == (verdict.data == data)
    assert judge(verdict.data, ImageRules(**rules)) == verdict._replace(note=None, reshaped=None)
    return verdict


def skipped(data, **rules):
    verdict = judge(data, ImageRules(**rules))
    assert isinstance(verdict, Skipped), verdict[1:]
    return verdict


def decode_in_tensorflow(verdict):
    """Raise unless both decoders take the record. libjpeg's warnings go to file descriptor 2."""
    import tensorflow as tf

    data, width, height, channels = verdict[:4]
    assert tf.io.decode_jpeg(data).shape == (height, width, channels)
    window = [height // 2, width // 2, height - height // 2, width - width // 2]
    assert tf.io.decode_and_crop_jpeg(data, window, channels=3).shape == (*window[2:], 3)


def difference(data, expected):
    """Return the mean error, in levels of 255, of a JPEG against the picture it should show."""
    image = opened(data)
    assert image.size == expected.size
    got, wanted = (np.asarray(each.convert("RGB"), float) for each in (image, expected))
    return np.abs(got - wanted).mean()
