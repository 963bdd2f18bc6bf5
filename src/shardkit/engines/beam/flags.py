"""A runner's name and Beam's flags, checked: Beam itself only warns of a flag it does not know."""

from __future__ import annotations

import difflib
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NoReturn

from apache_beam.options import pipeline_options
from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions
from apache_beam.runners.direct.direct_runner import SwitchingDirectRunner
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.runners.runner import PipelineRunner, create_runner

from shardkit.errors import ShardkitError, UsageError
from shardkit.options import PackOptions, flag

_ALIASES = {
    "dask": "apache_beam.runners.dask.dask_runner.DaskRunner",
    "interactive": "FnApiRunner",  # it would run the pipeline on Beam's own DirectRunner
}
_OURS = [*(flag(option.name) for option in fields(PackOptions)), "--no-wait", "--json"]


class _Parser(pipeline_options._BeamArgumentParser):  # type: ignore[misc]
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"Beam's {message}.")


def runner_named(name: str) -> Any:
    """Beam's DirectRunner downloads and starts Prism, so here that name means the FnApiRunner."""
    short = name.rpartition(".")[2].lower().removesuffix("runner")
    try:
        runner = create_runner(_ALIASES.get(short, name))
    except ImportError as error:
        raise ShardkitError(f"--runner {name} cannot be loaded: {error}.") from None
    except (ValueError, AttributeError, TypeError):
        runner = None
    if not isinstance(runner, PipelineRunner):
        known = [*StandardOptions.KNOWN_RUNNER_NAMES, "DaskRunner"]
        close = difflib.get_close_matches(short.title() + "Runner", known, 1, 0.8)
        hint = f"Did you mean {close[0]}?" if close else "Try DirectRunner or DataflowRunner."
        raise UsageError(f"There is no runner {name}. {hint}")
    return FnApiRunner() if isinstance(runner, SwitchingDirectRunner) else runner


def options_for(runner: Any, beam_args: Sequence[str]) -> Any:
    if isinstance(beam_args, str):
        raise UsageError(f"beam_args must be a list of words, not the string {beam_args!r}.")
    parser = _Parser(allow_abbrev=False, add_help=False)
    for group in {str(group): group for group in PipelineOptions.__subclasses__()}.values():
        group._add_argparse_args(parser)
    given, unknown = parser.parse_known_args(list(beam_args))
    if unknown:
        raise _unknown(unknown[0], [name for a in parser._actions for name in a.option_strings])
    name = type(runner).__name__
    if given.streaming:
        raise UsageError("This is a batch job. Leave out --streaming.")
    # Other runners accept these two and ignore them, and each is a keystroke from one of ours.
    for theirs, ours in (("dry_run", "--dry-run"), ("labels", "--labels")):
        if getattr(given, theirs) and "Dataflow" not in name:
            word = "--label" if theirs == "labels" else "--dry_run"
            raise UsageError(f"{word} is only for Dataflow. Did you mean {ours}?")
    if name == "DaskRunner" and not (given.npartitions or given.partition_size):
        beam_args = [*beam_args, "--dask_partition_size=1"]  # or one worker would do it all
    return PipelineOptions(list(beam_args), runner=name)


def _unknown(word: str, theirs: Sequence[str]) -> UsageError:
    if not word.startswith("-"):
        return UsageError(f"{word!r} is no value of any flag. Give the paths first.")
    name = word.partition("=")[0]
    if name in _OURS:
        return UsageError(f"{name} is shardkit's own option. Give it as a keyword, not to Beam.")
    close = difflib.get_close_matches(name, [*_OURS, *theirs], 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    return UsageError(f"Neither shardkit nor Beam has an option {name}.{hint}")
