"""The bytes of one list file, or of its beginning."""

from __future__ import annotations

import codecs
import io
import zlib
from dataclasses import dataclass

import pyarrow as pa

_GZIP = b"\x1f\x8b"
HEAD_BYTES = 1 << 20


@dataclass(frozen=True)
class Content:
    name: str
    data: pa.Buffer
    encoding: str | None

    @classmethod
    def of(cls, name: str, data: bytes, encoding: str | None) -> Content:
        """Copy `data` to Arrow's memory, which its threads can free after Python has ended."""
        copy = pa.allocate_buffer(len(data))
        pa.FixedSizeBufferWriter(copy).write(data)
        return cls(name, copy, encoding)

    @property
    def utf8(self) -> bool:
        return self.encoding in (None, "utf-8", "utf-8-sig")

    @property
    def gzipped(self) -> bool:
        # Not by name: Cloud Storage unzips an object whose Content-Encoding is gzip.
        return bytes(self.data[: len(_GZIP)]) == _GZIP

    @property
    def _codec(self) -> str:
        return "utf-8-sig" if self.utf8 else str(self.encoding)

    def binary(self) -> pa.NativeFile:
        return pa.input_stream(self.data, "gzip" if self.gzipped else None)

    def text(self, newline: str | None = None) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.binary(), self._codec, newline=newline)

    def head(self) -> str:
        """Return the first whole lines. It is enough that `data` holds the first HEAD_BYTES."""
        start, unzip = bytes(self.data[:HEAD_BYTES]), zlib.decompressobj(wbits=31)
        if self.gzipped:
            start = unzip.decompress(start, HEAD_BYTES)
        text = codecs.getincrementaldecoder(self._codec)().decode(start)
        if len(start) < HEAD_BYTES and len(self.data) < HEAD_BYTES:
            if self.gzipped and not unzip.eof:
                raise zlib.error("the compressed data ends early")
            return text
        return text[: max(text.rfind("\n"), text.rfind("\r")) + 1]
