"""What a pack on Dataflow needs besides its pipeline.

Workers take minutes to start and are billed, so whatever is sure to fail there is refused here:
a local path, a missing flag, an image of other versions. The rest fills in Beam's options, gets
shardkit to the workers, and waits for the job's end.
"""

from __future__ import annotations

import os
import re
import sys
import time
from pathlib import Path
from typing import Any

import apache_beam
from apache_beam.options.pipeline_options import GoogleCloudOptions, SetupOptions, WorkerOptions
from apache_beam.runners.dataflow.dataflow_runner import DataflowRunner
from apache_beam.runners.runner import PipelineState

import shardkit
from shardkit.engines.beam.reports import error_in
from shardkit.engines.beam.wheel import build_wheel
from shardkit.errors import ShardkitError, UsageError, import_extra
from shardkit.stages.job import Job
from shardkit.storage import is_remote

POLL_SECONDS = 5.0

# Image names that say what is inside: those with `image_tag`, and Beam's own.
_VERSIONED_IMAGES = (
    r":shardkit(?P<shardkit>[\w.]+)-python(?P<Python>3\.\d+)-beam(?P<Beam>[\w.]+)",
    r"\bapache/beam_python(?P<Python>3\.\d+)_sdk:(?P<Beam>\d+\.\d+\.\d+)",
)


def is_dataflow(runner: Any) -> bool:
    return isinstance(runner, DataflowRunner)


def refuse_local_paths(job: Job, root: str | None = None) -> None:
    """`root` is where the images lie, if that is known: a list in a bucket can name local files."""
    named = [("The source", source) for source in job.sources] + [("The destination", job.dest)]
    for what, location in [*named, *job.options.locations(), ("The image root", root)]:
        if location and not is_remote(location):
            raise UsageError(
                f"{what} {location} is on this machine, where Dataflow's workers cannot reach it. "
                "Copy it to a bucket and give its gs:// address, or leave out --runner."
            )


def check_options(options: Any) -> None:
    import_extra("google.cloud.dataflow_v1beta3", "dataflow")
    cloud = options.view_as(GoogleCloudOptions)
    if missing := [f"--{name}" for name in ("project", "region") if not getattr(cloud, name)]:
        raise UsageError(f"Dataflow needs {' and '.join(missing)}.")
    for name in ("temp_location", "staging_location"):  # Beam would make a new bucket instead
        if (location := getattr(cloud, name)) and not is_remote(location):
            raise UsageError(f"--{name} must be gs://bucket/prefix on Dataflow, not {location}.")


def fill_options(options: Any, job: Job, folder: str) -> None:
    """Name the job, and keep its temporary files in this folder of the destination."""
    cloud = options.view_as(GoogleCloudOptions)
    cloud.job_name = cloud.job_name or f"shardkit-{job.id}"
    cloud.temp_location = cloud.temp_location or cloud.staging_location or job.store.locate(folder)
    cloud.staging_location = cloud.staging_location or cloud.temp_location


def ship(pipeline: Any) -> None:
    """Have workers install this copy of shardkit, unless they get an image or another copy."""
    if image := pipeline.options.view_as(WorkerOptions).sdk_container_image:
        _refuse_other_versions(image)
        return
    setup = pipeline.options.view_as(SetupOptions)
    given = setup.extra_packages or []
    if not any(os.path.basename(path).startswith("shardkit-") for path in given):
        setup.extra_packages = [*given, str(build_wheel(Path(pipeline.local_tempdir)))]


def submitting_versions() -> dict[str, str]:
    """Return the versions that a worker must share with this process to run its pipeline."""
    python = f"{sys.version_info.major}.{sys.version_info.minor}"
    return {"shardkit": shardkit.__version__, "Python": python, "Beam": apache_beam.__version__}


def image_tag() -> str:
    """Return a tag such as shardkit1.1.0-python3.11-beam2.78.0."""
    return "-".join(name.lower() + version for name, version in submitting_versions().items())


def _refuse_other_versions(image: str) -> None:
    """Go by the image's name alone. No registry is asked, so any other name passes."""
    ours = submitting_versions()
    for pattern in _VERSIONED_IMAGES:
        theirs = match.groupdict() if (match := re.search(pattern, image)) else {}
        if wrong := [f"{n} {theirs[n]}, not {ours[n]}" for n in theirs if theirs[n] != ours[n]]:
            raise UsageError(
                f"By its name, the image {image} has {'; '.join(wrong)}. Workers need the versions "
                "that submit the job. Build the image again from this environment, as "
                "docs/dataflow.md shows, or leave out --sdk_container_image."
            )


def job_url(options: Any, result: Any) -> str:
    cloud = options.view_as(GoogleCloudOptions)
    place = f"{cloud.region}/{result.job_id()}?project={cloud.project}"
    return f"https://console.cloud.google.com/dataflow/jobs/{place}"


def wait_for(runner: Any, result: Any, url: str, advice: str) -> ShardkitError | None:
    """Wait until the job ends, and return why it failed, if it did."""
    while not PipelineState.is_terminal(state := result.state):
        time.sleep(POLL_SECONDS)
    if state == PipelineState.DONE:
        return None
    messages, _ = runner.dataflow_client.list_messages(
        result.job_id(), minimum_importance="JOB_MESSAGE_ERROR"
    )
    texts = [message.message_text.strip() for message in messages if message.message_text.strip()]
    if ours := next(filter(None, map(error_in, reversed(texts))), None):
        return ours
    cause = f": {texts[0].splitlines()[-1]}\n" if texts else ". "
    return ShardkitError(
        f"The Dataflow job ended as {state}{cause}Its logs are at {url}. {advice}".rstrip()
    )
