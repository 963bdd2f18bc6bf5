"""Opening Parquet so that Arrow's threads never hold a Python object.

Such a thread may drop the object after the call has returned. It needs the interpreter for that,
and aborts the process if the program is just ending. For the same reason, reads and `group_by`
take `use_threads=False`, unless all that they touch is in Arrow's own memory.
"""

from __future__ import annotations

from typing import Any

import pyarrow.parquet as pq


def open_parquet(source: Any, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(source, pre_buffer=False, **options)
