"""A pack's summary, for people."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from shardkit.cli.common import show, show_table, warn
from shardkit.text import commonest, counted, format_size, printable, some

if TYPE_CHECKING:
    from shardkit.stages.summary import Summary

_SHOWN_CLASSES = 8


def show_warnings(summary: Summary) -> None:
    for warning in summary.warnings:
        warn(f"Warning: {printable(warning)}")


def _show_reading(reading: dict[str, Any]) -> None:
    """Show how the source was read, so that a wrong column is seen at once."""
    if not reading:
        return
    for role in ("path", "label", "split", "group"):
        if origin := reading["roles"].get(role):
            show(f"{role.capitalize()} from {printable(origin)}")
    for sample in reading["samples"]:
        labels = some(sample["labels"], 6) or "no label"
        show(printable(f"  {sample['key']} -> {sample['split']}, {labels}"))
    for split, counts in reading["counts"].items():
        if counts:
            rarest = min(counts, key=counts.__getitem__)
            fewest = f" {rarest} ({counts[rarest]:,})" * (len(counts) > _SHOWN_CLASSES)
            show(printable(f"Classes of {split}: {commonest(counts, _SHOWN_CLASSES)}{fewest}"))


def show_summary(summary: Summary) -> None:
    if summary.status == "submitted":
        return show(f"Submitted. The dataset will appear at {summary.dest}.")
    if summary.status == "up_to_date":
        return show(f"{summary.dest} is up to date (version {summary.version}).")
    if not summary.splits:  # Beam's own dry run, which makes no plan
        return show("Dry run: nothing was submitted.")
    images = counted(summary.packed, "image")
    if summary.status == "dry_run":
        show(f"Dry run: nothing was written. {images} would go to {summary.dest}.")
    else:
        version = f" as version {summary.version}" * (summary.version > 1)
        show(f"Packed {images} into {summary.dest}{version} in {summary.seconds:,.1f} s.")
    _show_reading(summary.reading)
    show_table(
        ["split", "records", "shards", "size", "size spread"],
        [
            [name, f"{s.records:,}", f"{s.shards:,}", format_size(s.bytes), f"{s.byte_spread:.3%}"]
            for name, s in summary.splits.items()
        ],
    )
    classes = counted(len(summary.classes), "class", "classes")
    show(f"{classes}: {some(summary.classes, 5)}" if summary.classes else "No labels")
    if summary.meta:
        show(f"Meta columns: {', '.join(summary.meta)}")
    named = ", named in skipped.jsonl" * (summary.status == "packed")
    for verb, noun, counts, where in (
        ("Converted", "image", summary.converted, ""),
        ("Skipped", "image", summary.skipped, named),
        ("Ignored", "other file", summary.ignored, ""),
    ):
        if counts:
            show(f"{verb} {counted(sum(counts.values()), noun)}{where}: {commonest(counts, 8)}")
    if summary.updated:
        show(printable(f"Records changed by --update: {commonest(summary.updated, 20)}"))
    if summary.known:
        show(f"Known from earlier commits: {counted(summary.known, 'image')}")
    if requests := summary.requests:
        show(
            f"Cloud Storage: about {requests['reads']:,} reads and {requests['writes']:,} writes "
            f"or list pages, ${requests['dollars']:,.2f} at standard class prices"
        )
    return None
