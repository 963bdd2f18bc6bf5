"""What a job asks of its destination: the source, the options in force, and the next version.

All that can be refused without listing the source is refused here. Nothing is written.
"""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any

import xxhash

from shardkit.commit.protocol import CommitProtocol, State
from shardkit.errors import (
    DamagedDataset,
    ShardkitError,
    UsageError,
)
from shardkit.format.manifest import Manifest
from shardkit.options import PackOptions, flag
from shardkit.planning import recorded_options
from shardkit.reading.manifests import check_not_lost, find_manifest, rollback_warning
from shardkit.sources import detect
from shardkit.sources.base import DATASET_OPTIONS, Source
from shardkit.stages.job import Job, Run
from shardkit.storage import WORK, is_remote, open_file, relative_to
from shardkit.text import some

_HARMLESS = {WORK + "/", ".DS_Store", "lost+found/"}


def preflight(job: Job) -> Run:
    """Refuse what can be seen to be wrong without listing the source. Writes nothing."""
    return run_of(job, find_manifest(job.store))


def run_of(job: Job, base: Manifest | None) -> Run:
    """Return the run that would add to `base`, the destination's manifest if it has one."""
    if base and (rollback := rollback_warning(job.store, base)):
        raise DamagedDataset(rollback)
    handed_on: dict[str, Any] = {}
    version = base.version + 1 if base else 1
    spool = job.spool(version)
    datasets = {} if job.views else detect.source_datasets(job.sources, job.options.access)
    if job.views or datasets:
        source, options, handed_on = _repack(job, datasets, base)
    else:
        options = recorded_options.inherit(job.options, job.sources, base, None)
        source = detect.open_source(job.sources, options, job.options, job.table, spool)
        if fit_to := getattr(source, "fit_to", None):  # COCO's objects imply --multi-label
            options = fit_to(job.store, base)
        if source.kind == "list":
            from shardkit.sources.many_lists import divided_if_long  # which loads the readers

            source = divided_if_long(source)
        if source.kind == "folder":
            _refuse_inside(job.dest, job.sources[0])
    if base is None:
        _refuse_foreign_files(job)
    request = _request(job, source.signature(), options, base)
    return Run(job, options, source, version, request, handed_on, spool=spool)


def _repack(
    job: Job, datasets: dict[str, Manifest], base: Manifest | None
) -> tuple[Source, PackOptions, dict[str, Any]]:
    """Return the source for datasets or views, the options in force and those to hand on."""
    from shardkit.dataset.source import Part, moves_records, open_dataset_source, parts_of

    given = job.options
    if job.views:
        if given.key_prefixes:
            raise UsageError('To prefix the keys of views, name them: mix({"a": a, "b": b}).')
        parts = [Part(name, view.contents) for name, view in job.views.items()]
    else:
        parts = parts_of(datasets, given)
    origins = {its.store.url: its.manifest for part in parts for its in part.contents.origins}
    for location in origins:
        _refuse_inside(job.dest, location)
    plain = len(datasets) == 1 and not any(getattr(given, name) for name in DATASET_OPTIONS)
    model = next(iter(origins.values()))
    if not plain:
        classes = given.keep_classes if given.renumber else parts[0].contents.classes
        model = recorded_options.merged(list(origins.values()), classes or (), moves_records(parts))
    options = recorded_options.inherit(given, job.sources, base, model)
    handed_on = {} if base else recorded_options.handed_on(model, options)
    if not (plain or base or given.check):
        options, handed_on = recorded_options.without_decoding(model, options, handed_on)
    return open_dataset_source(parts, options, given, whole=plain), options, handed_on


def _request(
    job: Job, signature: str, options: PackOptions, base: Manifest | None
) -> dict[str, Any]:
    """Return all that decides a run's bytes, as it reads back from a stored plan's JSON."""
    request = {flag(name): value for name, value in recorded_options.recorded(options).items()}
    for name in ("classes", "exclude", "update"):
        if isinstance(location := getattr(options, name), str):
            store, file = open_file(location, options.access)
            request[flag(name)] = f"a file with hash {xxhash.xxh3_64_hexdigest(store.read(file))}"
    request |= {"the source": " ".join(job.sources), "the content of the source": signature}
    request |= {"the dataset": base and base.id, **recorded_options.codecs()}
    return dict(json.loads(json.dumps(request)))


def _refuse_inside(dest: str, folder: str) -> None:
    real = [path if is_remote(path) else os.path.realpath(path) for path in (dest, folder)]
    if relative_to(*real) is not None:
        raise UsageError(f"The destination {dest} lies inside the source. Put it elsewhere.")


def _refuse_foreign_files(job: Job) -> None:
    for path in [] if is_remote(job.dest) else [Path(job.dest), *Path(job.dest).parents]:
        if path.is_file():
            where = "" if str(path) == job.dest else f" lies under {path}, which"
            raise UsageError(
                f"The destination {job.dest}{where} is a file. Give a new or empty folder."
            )
    foreign = sorted(set(job.store.children("", 16)) - _HARMLESS)
    if not foreign:
        return
    check_not_lost(job.store)
    # Shards come into place before the first manifest does.
    if CommitProtocol(job.store).claim_on(1).state not in (State.DECIDED, State.PUBLISHED):
        raise ShardkitError(
            f"The destination {job.dest} holds other files ({some(foreign)}) and is not a "
            "shardkit dataset. Give a new or empty folder."
        )
