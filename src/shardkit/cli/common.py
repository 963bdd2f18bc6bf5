"""What all commands share: a few options, and how results and messages are printed."""

from __future__ import annotations

import difflib
import inspect
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict
from typing import Any

import click

from shardkit.cli.help import GroupedOption
from shardkit.errors import UsageError
from shardkit.text import printable

Decorator = Callable[[Callable[..., None]], Callable[..., None]]


def argument(name: str, *, help: str, **settings: Any) -> Callable[[Any], Any]:
    """Declare a positional argument. Click before 8.5 has no place for its help."""
    if "help" in inspect.signature(click.Argument).parameters:
        settings["help"] = help
    return click.argument(name, **settings)


DEST = argument("dest", metavar="DATASET", help="The folder or gs://bucket/prefix with the shards.")
JSON = click.option("--json", is_flag=True, help="Print the result as JSON.")


def grouped(heading: str, flag: str, metavar: str | None, text: str) -> Decorator:
    """Add an option that takes text, or without `metavar` a switch."""
    # Not `is_flag=False`, by which Click would let the value be left out.
    kind: dict[str, Any] = {"metavar": metavar} if metavar else {"is_flag": True}
    return click.option(flag, cls=GroupedOption, heading=heading, help=text, **kind)


def cloud_options(function: Callable[..., None]) -> Callable[..., None]:
    heading = "Cloud Storage"
    anonymous = grouped(heading, "--anonymous", None, "Use no credentials (public buckets).")
    payer = grouped(heading, "--billing-project", "PROJECT", "Who pays in a requester-pays bucket.")
    return anonymous(payer(function))


def paths_and_beam_args(
    command: click.Command, arguments: Sequence[str], runner: str | None
) -> tuple[list[str], list[str]]:
    """Return the paths, and everything from the first flag that is not the command's."""
    first = next((n for n, word in enumerate(arguments) if word.startswith("-")), len(arguments))
    if arguments[first:] and runner is None:
        name = arguments[first].partition("=")[0]
        close = difflib.get_close_matches(name, [n for p in command.params for n in p.opts], 1)
        hint = f"Did you mean {close[0]}?" if close else "See --help. Beam's flags need --runner."
        raise UsageError(f"There is no option {name}. {hint}")
    return list(arguments[:first]), list(arguments[first:])


def show(line: str = "") -> None:
    """Print a line of the result. Names in it stay text."""
    print(printable(line))


def warn(message: str) -> None:
    print(printable(message, keep="\n"), file=sys.stderr)


def show_json(result: Any) -> None:
    """Print a dictionary or a dataclass as the command's one JSON document."""
    print(json.dumps(result if isinstance(result, dict) else asdict(result), indent=2))


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]], *, left: int = 1) -> None:
    """Print aligned columns, the first `left` of them text and the rest numbers."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(Text(name), justify="left" if number < left else "right", overflow="fold")
        for number, name in enumerate(header)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 240).print(table)
