"""The `shardkit` program: its commands, and the one place where errors become exit codes."""

from __future__ import annotations

import gc
import io
import os
import signal
import sys
import threading
from concurrent.futures import Future
from typing import NoReturn

import click

import shardkit
from shardkit.cli import audit, bench, demo, info, pack, repair, report, unpack, verify
from shardkit.cli.common import show_json, warn
from shardkit.cli.help import Program
from shardkit.engines.local import forking
from shardkit.errors import ShardkitError, UsageError


@click.group(
    cls=Program,
    commands=[m.command for m in (pack, info, verify, bench, report, audit, repair, unpack, demo)],
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True},
)
@click.version_option(
    shardkit.__version__, message="shardkit %(version)s", help="Print the version."
)
def app() -> None:
    """Pack images into balanced, indexed TFRecord shards, and read them fast.

    \b
    Examples:
      shardkit demo                       try it on sample images
      shardkit pack photos shards         pack a folder of class folders
      shardkit bench shards --out report  see how much faster it loads
      shardkit pack --help                a command's options
    """


def main() -> None:
    _fill_closed_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may lie outside the locale's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # The command runs in a thread, so that a signal is answered at once, even inside a long sort.
    # Ending abruptly is safe: every stage can be killed, and workers follow their parent.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, _stop)
    # NumPy would start a thread for each core, and each spins for a tenth of a second.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(100_000)  # loading makes many objects and no garbage
    forking.allow()
    status: Future[int | str | None] = Future()
    thread = threading.Thread(target=_run, args=[status], daemon=True)
    thread.start()
    thread.join()  # or it might free a native object while the interpreter ends, which aborts
    code = status.result()
    gc.freeze()  # or the interpreter would search all that was loaded for garbage before it ends
    sys.exit(code)


def _fill_closed_streams() -> None:
    """Otherwise a pipe or a shard would get a standard stream's descriptor, and its output."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, stream := open(os.devnull, mode))  # noqa: SIM115
            os.set_inheritable(stream.fileno(), True)


def _run(status: Future[int | str | None]) -> None:
    try:
        app(prog_name="shardkit")
    except SystemExit as end:
        status.set_result(end.code)
    except (ShardkitError, OSError, MemoryError) as error:
        message = "Out of memory." if isinstance(error, MemoryError) else str(error)
        warn(f"Error: {message}")
        if "--json" in sys.argv:
            show_json({"error": message})
        status.set_result(2 if isinstance(error, UsageError) else 1)
    except BaseException as error:
        status.set_exception(error)


def _stop(number: int, _: object) -> NoReturn:
    cursor = "\x1b[?25h\n" if sys.stderr.isatty() else ""  # a progress bar hides it
    advice = " Finished shards are kept: run the same command to go on." * ("pack" in sys.argv[:2])
    os.write(2, f"{cursor}Stopped.{advice}\n".encode())
    os._exit(128 + number)
