"""How a pack ends without a commit: it is up to date, or it skipped too many images, or all.

The plan stage can see these from the listing, and the commit stage from what the tasks found.
"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

from shardkit.errors import (
    ShardkitError,
    TooManySkipped,
)
from shardkit.format import annotation_columns, keys
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions
from shardkit.stages.job import Run
from shardkit.stages.summary import Summary
from shardkit.text import commonest

UNRECORDED = "With nothing to commit, {} was not recorded. Give it to the next append too."


def up_to_date(
    run: Run, base: Manifest, ignored: dict[str, int], known: int, warnings: list[str]
) -> Summary:
    """End a run that commits nothing, and so must delete its temporary storage itself."""
    if run.spool:
        run.spool.clear()
    return Summary(
        status="up_to_date",
        dest=run.job.dest,
        version=base.version,
        ignored=ignored,
        known=known,
        classes=base.classes,
        meta=base.meta,
        warnings=warnings,
        seconds=time.time() - run.started,
    )


def unrecorded(options: dict[str, Any]) -> list[str]:
    """Warn, for an append that commits nothing, of what a later one will not know."""
    return [UNRECORDED.format("--exclude")] if "exclude" in options else []


def nothing_packed(skipped: dict[str, dict[str, int]], examples: list[str]) -> ShardkitError:
    reasons = "; ".join(f"{split}: {commonest(counts)}" for split, counts in skipped.items())
    return ShardkitError(
        f"Nothing was packed, because every new image was left out ({reasons})."
        + "".join(f"\n  {example}" for example in examples[:3])
    )


def check_limit(
    images: Mapping[str, int],
    skipped: Mapping[str, Mapping[str, int]],
    examples: Sequence[str],
    options: PackOptions,
) -> None:
    for split, reasons in skipped.items():
        faults = {reason: n for reason, n in reasons.items() if reason != keys.EXCLUDED}
        count, allowed = sum(faults.values()), options.skips_allowed(images.get(split, 0))
        if options.max_skipped is None and faults.keys() & annotation_columns.MISFITS:
            raise _misfits(split, faults, examples, count)
        if count > allowed:
            raise TooManySkipped(
                f"Nothing was committed: {count:,} of the {images[split]:,} images of {split} were "
                f"skipped, and the limit is {allowed:,}. Reasons: {commonest(faults)}. For example:"
                + "".join(f"\n  {example}" for example in examples[:3])
                + f"\nTo go on without them, run the same command with --max-skipped {count} or "
                "more: nothing is written again. After mending the files, add --restart instead."
            )


def _misfits(
    split: str, faults: Mapping[str, int], examples: Sequence[str], count: int
) -> TooManySkipped:
    """These images are sound, so one of them may mean that a whole source is misread."""
    what, way = "do not fit their annotations", "With other files or flags, add --restart."
    if annotation_columns.NO_ATTACHMENT in faults:
        what, way = "have no file for --attach", "To pack them without one, add --attach-optional."
    return TooManySkipped(
        f"Nothing was committed: images of {split} {what}. Reasons: {commonest(faults)}. For "
        "example:"
        + "".join(f"\n  {example}" for example in examples[:3])
        + f"\n{way} To leave them out, run the same command with --max-skipped {count} or more."
    )
