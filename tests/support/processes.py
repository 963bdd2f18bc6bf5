"""Running Python programs side by side."""

import os
import subprocess
import sys
from pathlib import Path

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
STARTUP = str(Path(__file__).with_name("startup"))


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
    path = os.pathsep.join(filter(None, [STARTUP, os.environ.get("PYTHONPATH")]))
    variables = {"OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "", "PYTHONPATH": path, **variables}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **variables},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )
