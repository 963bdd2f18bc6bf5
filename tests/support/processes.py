"""Running Python programs side by side."""

import os
import subprocess
import sys

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def output(*processes):
    """Return each one's lines, once all have succeeded."""
    try:
        results = [process.communicate(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()
    errors = "\n".join(error[-3000:] for _, error in results)
    assert [process.returncode for process in processes] == [0] * len(processes), errors
    return [out.splitlines() for out, _ in results]


def python(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "", **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
