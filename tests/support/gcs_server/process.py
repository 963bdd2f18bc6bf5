"""The server in a process of its own, so that it shares no interpreter lock with a client."""

import subprocess
import sys
from pathlib import Path

from tests.support.gcs_server.server import environment


class ServerProcess:
    """Serves `buckets`, each name with a folder or None, while it is entered."""

    def __init__(
        self, buckets, *, latency=0.0, page_latency=0.0, failing=0.0, stalling=0.0, certificate=None
    ):
        self._command = [
            *(sys.executable, "-m", "tests.support.gcs_server"),
            *(
                f"{name}={Path(folder).resolve() if folder else ''}"
                for name, folder in buckets.items()
            ),
            f"--latency={latency}",
            f"--page-latency={page_latency}",
            f"--failing={failing}",
            f"--stalling={stalling}",
            *([f"--certificate={certificate}"] if certificate else []),
        ]

    def __enter__(self):
        self.process = subprocess.Popen(
            self._command,
            cwd=Path(__file__).parents[3],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.url = self.process.stdout.readline().strip()
        if not self.url:
            raise RuntimeError(f"The test server ended with status {self.process.wait()}.")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()

    def counts(self):
        """Return the number of requests so far, and of those that stalled."""
        print(file=self.process.stdin, flush=True)
        return [int(count) for count in self.process.stdout.readline().split()]

    def environment(self):
        return environment(self.url)
