"""The options that a commit records in the manifest, and how later packs inherit them.

An append must give records like those that are stored, and a repack must not alter the records of
its source. So an option that the user leaves out takes its value from the dataset, and only then
from the defaults. The lists below say which options are inherited when.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from typing import Any

import shardkit
from shardkit import images
from shardkit.errors import UsageError
from shardkit.format.manifest import Commit, Manifest
from shardkit.options import PackOptions, flag
from shardkit.sources.base import BACKGROUND

_RULES = images.ImageRules()
DEFAULTS: dict[str, Any] = {
    "seed": 0,
    "check": _RULES.check,
    "quality": _RULES.quality,
    "orientation": _RULES.orientation,
    "salvage": _RULES.salvage,
    "max_image_pixels": _RULES.max_pixels,
    "max_image_bytes": images.DEFAULT_MAX_BYTES,
    "first_label": 0,
}

# Not recorded, since they do not affect the records.
_RUN_ONLY = (
    "max_skipped", "append", "keep_stored", "restart", "dry_run", "workers", "anonymous",
    "billing_project",
)  # fmt: skip
# Always inherited, and another value is refused: all records of a dataset must be made alike, and
# an image must always fall into the same split.
_FIXED = ("resize", "quality", "orientation", "first_label", "multi_label", "sort_classes")
_SPLIT_RULE = ("split", "group_pattern", "group_column", "stratify")
# An append starts from the last commit's values, and may change them.
_HANDED_DOWN = ("seed", "check", "salvage", "max_image_bytes", "max_image_pixels", "multiple_of")
# These say how to read one source, so they are handed down only to the same source.
_OF_SOURCE = (
    "image_root", "path_column", "label_column", "split_column", "meta_columns", "encoding",
    "extensions", "columns", "split_map", "list_columns", "loose_paths", "archive_folders",
    "image_column", "attach", "attach_optional", "drawn_upright",
)  # fmt: skip
# A repack starts from its source's values, so that it keeps every record as it is.
_OF_REPACK = ("orientation", "quality", "first_label")
_LIMITS = ("max_image_bytes", "max_image_pixels")
# A repack does not apply its source's size and split rule again, but keeps them for later appends.
_FROM_SOURCE = "source_options"
_EITHER = (("labels", "label_pattern"), ("split_name", "split"))


def recorded(options: PackOptions) -> dict[str, Any]:
    """Return the options as the manifest keeps them: defaults filled in, absent ones left out."""
    given = {name: v for name, v in asdict(options).items() if v is not None}
    return {name: v for name, v in {**DEFAULTS, **given}.items() if name not in _RUN_ONLY}


def image_rules(options: Mapping[str, Any]) -> images.ImageRules:
    """Return the rules for recorded options."""
    return images.ImageRules(
        check=options["check"],
        resize=options.get("resize"),
        quality=options["quality"],
        orientation=options["orientation"],
        salvage=options["salvage"],
        max_pixels=options["max_image_pixels"],
    )


def codecs() -> dict[str, str]:
    """Return the versions that decide which images are accepted, and a converted one's bytes."""
    return {"shardkit": shardkit.__version__, **images.codec_versions()}


def commits_of(manifest: Manifest, sources: Sequence[str], given: PackOptions) -> list[Commit]:
    """Return the commits that packed this same source."""
    return [
        commit
        for commit in manifest.commits
        if commit.source == list(sources)
        and given.split_name in (None, commit.options.get("split_name"))
        and given.image_root in (None, commit.root)
    ]


def inherit(
    given: PackOptions, sources: Sequence[str], dest: Manifest | None, source: Manifest | None
) -> PackOptions:
    """Complete the options from the dataset being added to, or else from the one being repacked."""
    if dest is None:
        if given.stratify and not given.split:
            raise UsageError("--stratify goes with --split, as in --split train=0.9,val=0.1.")
        if given.sort_classes and given.classes:
            raise UsageError("Give --classes or --sort-classes, not both.")
        if source is None:
            return given
        limits = {n: max(c.options.get(n, DEFAULTS[n]) for c in source.commits) for n in _LIMITS}
        names = (*_OF_REPACK, *_LIMITS, *["multi_label"] * (given.labels != "none"))
        return _fill(given, source.commits[0].options | limits, names)

    # What says how to read a source is inherited only from an earlier pack of the same source.
    options, same = given, commits_of(dest, sources, given)
    last = same[-1].options if same else shaped_by(dest.commits[-1])
    if same:
        # From all its commits, since an append by release 1.0 does not hand the extensions on.
        taken = {name for commit in same for name in commit.options.get("extensions", ())}
        options = _fill(options, last | {"extensions": sorted(taken) or None}, _OF_SOURCE)
        for pair in _EITHER:
            if not any(getattr(options, name) for name in pair):
                options = _fill(options, last, pair)
    history = [commit.options for commit in dest.commits] if source else _history(dest)
    rule = next((earlier for earlier in history if "split" in earlier), None)
    fixed = {name: history[0].get(name) for name in _FIXED}
    if rule and not options.split_name:
        fixed |= {name: rule.get(name) for name in _SPLIT_RULE}
    elif same:
        options = _fill(options, last, _SPLIT_RULE[1:])
    allowed = {name: [stored] for name, stored in fixed.items()}
    if not given.append:  # it only checks the dataset, so it may repeat any commit's values
        for name in (*_HANDED_DOWN, "shard_size", "num_shards", "split"):
            values = [commit.options.get(name) for commit in same or dest.commits]
            allowed.setdefault(name, values)
    for name, values in allowed.items():
        if getattr(given, name) not in (None, *values):
            adding = "" if name in fixed else "add images with --append, "
            raise UsageError(
                f"The dataset was packed with {_shown(name, values[-1])}, not "
                f"{_shown(name, getattr(given, name))}. Leave the option out, {adding}or pack into "
                "a new folder: the dataset itself can be the source."
            )
    options = _fill(_fill(options, fixed, tuple(fixed)), last, _HANDED_DOWN)
    return options if options.num_shards else _fill(options, last, ("shard_size",))


def handed_on(source: Manifest, options: PackOptions) -> dict[str, Any]:
    """Return what a repack records beside its own options, so that appends match its records."""
    history = _history(source)
    kept = {} if options.resize else {"resize": history[0].get("resize")}
    if not options.split and not options.split_name:
        rule = next((earlier for earlier in history if "split" in earlier), {})
        kept |= {name: rule.get(name) for name in _SPLIT_RULE}
    kept = {name: value for name, value in kept.items() if value is not None}
    return {_FROM_SOURCE: kept} if kept else {}


def merged(sources: Sequence[Manifest], classes: Sequence[str], moved: bool) -> Manifest:
    """Return one history that a pack of views or of several datasets can inherit from.

    `classes` are the new dataset's first. `moved` says that records change their split.
    """
    firsts = [shaped_by(source.commits[0]) for source in sources]

    def shared(name: str, otherwise: Any) -> Any:
        values = {first.get(name) for first in firsts}
        return values.pop() if len(values) == 1 else otherwise

    settled = {
        "resize": shared("resize", None),
        "orientation": shared("orientation", "keep"),  # which turns no stored image
        "multi_label": shared("multi_label", True),
        "first_label": shared("first_label", 0) if list(classes[:1]) == [BACKGROUND] else 0,
    }
    void = _SPLIT_RULE if moved or len(sources) > 1 else ()
    commits = [
        replace(c, options={n: v for n, v in shaped_by(c).items() if n not in void} | settled)
        for source in sources
        for c in source.commits
    ]
    return replace(sources[0], commits=commits)


def without_decoding(
    source: Manifest, options: PackOptions, handed: Mapping[str, Any]
) -> tuple[PackOptions, dict[str, Any]]:
    """Copy records as they are, since they were checked once. Appends still get that check."""
    kept = {**handed.get(_FROM_SOURCE, {}), "check": shaped_by(source.commits[-1])["check"]}
    return replace(options, check="header"), {_FROM_SOURCE: kept}


def shaped_by(commit: Commit) -> dict[str, Any]:
    """Return the options that made a commit's records from the original files."""
    options = dict(commit.options)
    handed = options.pop(_FROM_SOURCE, {})
    return {**options, **handed}


def differences(planned: Mapping[str, Any], asked: Mapping[str, Any]) -> list[str]:
    """Describe each entry that differs, as in `--seed was 0 and is now 1`.

    shardkit's own version is no difference. A release may accept more images, but it gives an
    accepted one the same bytes: tests/images/test_pinned_bytes.py sees to that.
    """
    return [
        f"{name} was {planned.get(name, 'not given')} and is now {asked.get(name, 'not given')}"
        for name in {**planned, **asked}
        if planned.get(name) != asked.get(name) and name != "shardkit"
    ]


def _history(manifest: Manifest) -> list[dict[str, Any]]:
    return [shaped_by(commit) for commit in manifest.commits]


def _fill(options: PackOptions, stored: Mapping[str, Any], names: Sequence[str]) -> PackOptions:
    return replace(options, **{n: stored.get(n) for n in names if getattr(options, n) is None})


def _shown(name: str, value: Any) -> str:
    if isinstance(value, Mapping):
        value = ",".join(f"{split}={amount}" for split, amount in value.items())
    if value is True:
        return flag(name)
    return f"no {flag(name)}" if value is None else f"{flag(name)} {value}"
