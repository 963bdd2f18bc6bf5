"""Dataflow, as far as it can be had without Google: Beam's own client against loopback servers."""

import json
import os
import re
import runpy
import subprocess
import sys
import threading
import zipfile
from importlib.metadata import version
from pathlib import Path
from string import Template
from unittest.mock import Mock

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions, SetupOptions
from apache_beam.portability.api import beam_runner_api_pb2
from google.cloud.dataflow_v1beta3 import TemplateMetadata
from uv import find_uv_bin

import shardkit
from shardkit.beam import PackRows
from shardkit.engines.beam import dataflow, reports, steps
from shardkit.engines.beam.wheel import build_wheel, worker_requirements
from shardkit.planning import recorded_options
from shardkit.progress import Progress
from shardkit.stages.begin import begin
from shardkit.stages.job import Job
from shardkit.stages.plan import listing_parts, plan
from shardkit.stages.write import write_shard, write_tasks
from tests.beam.alike import OPTIONS, assert_alike, files_in, temporary
from tests.beam.dataflow_service import DataflowService, run_graph, run_graph_with
from tests.support.sources import jpeg, snapshot

PIPELINES = Path(__file__).parents[2] / "pipelines"
SOURCE, DEST = "gs://bucket/photos", "gs://bucket/out"
URL = "https://console.cloud.google.com/dataflow/jobs/some-region/job-1?project=some-project"
# Beam checks its flags only for the real endpoint, and a dry run ends before it makes a client.
DRY_RUN = [
    "--project=some-project",
    "--region=some-region",
    "--no_auth",
    "--dry_run=true",
    "--experiments=disable_logging_submission_environment",
]


@pytest.fixture
def service(gcs, photos, monkeypatch):
    monkeypatch.setattr(dataflow, "POLL_SECONDS", 0.01)
    for name, data in snapshot(photos).items():
        gcs.put("bucket", f"photos/{name}", data)
    with DataflowService(gcs) as started:
        yield started


def submit(service, *flags, source=SOURCE, dest=DEST, **options):
    beam_args = [*service.flags, *flags]
    return shardkit.pack(source, dest, runner="DataflowRunner", beam_args=beam_args, **options)


def test_a_job_ends_with_the_local_summary_a_link_and_no_temporary_file(
    service, gcs, reference, capsys
):
    summary = submit(service, progress=True, **OPTIONS)
    assert_alike(summary, reference, files_in(gcs, "out"))
    assert summary.job_url == URL
    assert URL in capsys.readouterr().err
    before = files_in(gcs, "out")
    assert submit(service).status == "up_to_date"
    assert files_in(gcs, "out") == before


def test_verify_reads_on_the_workers_and_leaves_nothing(service, gcs, reference):
    for name, data in snapshot(Path(reference.dest)).items():
        gcs.put("bucket", f"out/{name}", data[::-1] if name == "val-00001.tfrecord" else data)
    before = files_in(gcs, "out")
    result = shardkit.verify(DEST, runner="DataflowRunner", beam_args=service.flags)
    assert [problem.file for problem in result.problems] == ["val-00001.tfrecord"]
    assert (len(service.jobs), files_in(gcs, "out")) == (1, before)


@pytest.mark.slow
def test_what_was_staged_runs_in_an_empty_environment(service, gcs, reference, tmp_path):
    summary = submit(service, wait=False, **OPTIONS)
    assert (summary.status, summary.job_url) == ("submitted", URL)
    [(name, wheel)] = service.staged(".whl").items()
    (path := tmp_path / Path(name).name).write_bytes(wheel)
    uv, python = [find_uv_bin(), "--quiet", "--system-certs"], tmp_path / "venv/bin/python"
    subprocess.run([*uv, "venv", "-p", sys.executable, tmp_path / "venv"], check=True, cwd=tmp_path)
    beam_of_the_container = f"apache-beam=={version('apache-beam')}"
    install = [*uv, "pip", "install", "-p", python, path, beam_of_the_container]
    subprocess.run(install, check=True, cwd=tmp_path)
    installed = {p.name.partition("-")[0] for p in tmp_path.glob("venv/lib/*/*/*.dist-info")}
    assert "shardkit" in installed
    assert not installed & {"tensorflow", "torch", "matplotlib"}

    [graph] = service.staged("pipeline.pb").values()
    run_graph_with(python, graph)
    shards = {name: data for name, data in files_in(gcs, "out").items() if ".tfrecord" in name}
    assert shards == snapshot(Path(reference.dest), "*.tfrecord")


def test_the_graph_asks_for_no_large_machine_and_names_no_image(service):
    submit(service, wait=False)
    [data] = service.staged("pipeline.pb").values()
    parts = beam_runner_api_pb2.Pipeline.FromString(data).components
    hints = {
        step.unique_name: parts.environments[step.environment_id].resource_hints
        for step in parts.transforms.values()
        if step.environment_id
    }
    assert {"Plan", "PlanPart1", "WriteShard"} <= hints.keys()
    assert not any(hints.values())
    assert b"broken.jpg" not in data
    assert len(json.dumps(service.jobs)) < 100_000


def test_an_image_of_the_users_is_sent_nothing_to_install(service):
    submit(service, "--sdk_container_image=example.test/shardkit:1", wait=False)
    [pool] = service.jobs[0]["environment"]["workerPools"]
    assert not pool.get("packages")
    assert not service.staged(".whl")


def test_the_codecs_are_pinned_and_a_worker_with_others_refuses(service, monkeypatch):
    pins = {f"{name}=={version(name)}" for name in ("pillow", "simplejpeg")}
    assert pins <= set(worker_requirements())
    write = steps.write

    def on_another_worker(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(recorded_options, "codecs", lambda: {"pillow": "1.0"})
            return write(*arguments)

    monkeypatch.setattr(steps, "write", on_another_worker)
    with pytest.raises(shardkit.ShardkitError, match=r"^This worker's versions are not the plan's"):
        submit(service)


def test_a_job_that_succeeds_on_a_retry_is_not_reported_as_failed(service, monkeypatch):
    def retry(graph):
        with monkeypatch.context() as patch, pytest.raises(Exception, match="an odd worker"):
            patch.setattr(steps, "write", Mock(side_effect=shardkit.ShardkitError("an odd worker")))
            run_graph(graph)
        run_graph(graph)

    service.execute = retry
    assert submit(service).status == "packed"
    assert service.state() == "JOB_STATE_DONE"


def test_a_refusal_in_the_job_is_the_local_one_and_fails_the_job(service, gcs):
    for name in ("a/b/1.jpg", "a/c/d/2.jpg"):
        gcs.put("bucket", f"deep/{name}", jpeg())
    with pytest.raises(shardkit.UsageError) as local:
        shardkit.pack("gs://bucket/deep", DEST, workers=1)
    with pytest.raises(shardkit.UsageError) as remote:
        submit(service, source="gs://bucket/deep")
    assert str(remote.value) == str(local.value)
    assert service.state() == "JOB_STATE_FAILED"
    assert files_in(gcs, "out") == {}


def test_workers_that_lack_a_permission_are_reported_from_the_jobs_messages(service, gcs):
    gcs.inject("403", lambda request: (request.name or "").endswith(".parquet"), times=50)
    with pytest.raises(shardkit.StorageError, match="gs://bucket/out") as raised:
        submit(service)
    assert "Traceback" not in str(raised.value)


def test_the_services_own_failures_get_one_message(service):
    def fail(_):
        raise RuntimeError("Quota exceeded.")

    service.execute = fail
    with pytest.raises(shardkit.ShardkitError, match=f"(?s)FAILED.*Quota.*{re.escape(URL)}"):
        submit(service)
    service.refusal = "The Dataflow API is disabled."
    with pytest.raises(shardkit.ShardkitError, match=r"could not be submitted.*API is disabled"):
        submit(service)


@pytest.mark.parametrize(
    "which", ["source", "dest", "image_root", "classes", "exclude", "update", "attach"]
)
def test_a_local_path_is_refused_before_any_request(which, service, gcs, tmp_path):
    with pytest.raises(shardkit.UsageError, match=f"{tmp_path} is on this machine"):
        submit(service, **{which: {"mask": tmp_path} if which == "attach" else tmp_path})
    assert (service.jobs, gcs.log) == ([], [])


def test_a_list_in_a_bucket_that_names_local_images_is_refused(service, gcs, photos):
    source = "gs://bucket/list.csv"
    gcs.put("bucket", "list.csv", f"path\n{photos}/train/cat/0.jpg\n".encode())
    with pytest.raises(shardkit.UsageError, match="outside the image root"):
        submit(service, source=source)
    shardkit.pack(source, DEST, image_root=photos, workers=1)
    with pytest.raises(shardkit.UsageError, match=f"{photos} is on this machine"):
        submit(service, source=source, append=True)  # the root comes from the dataset
    assert service.jobs == []


def test_a_missing_source_is_refused_before_submitting(service):
    with pytest.raises(shardkit.ShardkitError, match="does not exist"):
        submit(service, source="gs://bucket/nothing")
    assert service.jobs == []


def test_beams_own_checks_pass_with_only_a_project_and_a_region(service, gcs):
    summary = shardkit.pack(SOURCE, DEST, runner="dataflow", beam_args=DRY_RUN)
    assert (summary.status, files_in(gcs, "out")) == ("dry_run", {})


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (DRY_RUN[2:], "needs --project and --region"),
        ([*DRY_RUN, "--job_name=Not_Valid"], "Invalid job_name"),
        ([*DRY_RUN, "--temp_location=/tmp"], "--temp_location must be gs://"),
    ],
)
def test_bad_flags_are_wrong_usage(flags, message, service):
    with pytest.raises(shardkit.UsageError, match=message):
        shardkit.pack(SOURCE, DEST, runner="DataflowRunner", beam_args=flags)


def test_a_users_own_pipeline_ships_shardkit_once(service):
    flags = [*service.flags, "--temp_location=gs://bucket/t", "--staging_location=gs://bucket/t"]
    pipeline = beam.Pipeline(options=PipelineOptions(flags, runner="DataflowRunner"))
    rows = pipeline | beam.Create([{"path": "train/cat/0.jpg"}])
    rows | "One" >> PackRows(DEST, image_root=SOURCE)
    rows | "Other" >> PackRows(DEST + "2", image_root=SOURCE)
    pipeline.run()
    assert len(pipeline.options.view_as(SetupOptions).extra_packages) == 1
    assert service.staged(".whl")
    assert (service.state(), service.errors) == ("JOB_STATE_RUNNING", [])
    assert len(shardkit.open_dataset(DEST)["train"]) == 1


def test_progress_elsewhere_is_read_from_the_receipts(photos, dest, monkeypatch):
    class Heard(Progress):
        def advance(self, steps):
            counts.append(steps)
            heard.set()

    counts, heard = [], threading.Event()
    run = begin(Job.of(photos, dest, OPTIONS))
    run = plan(run, map(run.source.list_part, listing_parts(run, 1)))
    task = write_tasks(run)[0]
    write_shard(task)
    monkeypatch.setattr(reports, "SECONDS_BETWEEN_LOOKS", 0.01)
    with reports.watching(run, Heard()):
        heard.wait()
    assert sum(counts) == task.records


def test_the_flex_template_launches_with_the_parameters_of_its_metadata(
    service, gcs, reference, monkeypatch, capsys
):
    metadata = TemplateMetadata.from_json((PIPELINES / "metadata.json").read_text())
    values = {"source": SOURCE, "dest": DEST, "options": json.dumps(OPTIONS)}
    for parameter in metadata.parameters:
        assert all(re.fullmatch(regex, values[parameter.name]) for regex in parameter.regexes)
    monkeypatch.setenv("SHARDKIT_WORKER_IMAGE", "example.test/shardkit:1")
    arguments = [
        f"--{parameter.name}={values[parameter.name]}" for parameter in metadata.parameters
    ]
    arguments += [*service.flags, "--runner=DataflowRunner", "--labels=team=vision"]
    arguments += ["--template_location=gs://bucket/t/job", "--temp_location=gs://bucket/t"]
    assert runpy.run_path(str(PIPELINES / "pack.py"))["main"](arguments) == 0
    assert json.loads(capsys.readouterr().out)["status"] == "submitted"
    assert (service.jobs, service.staged(".whl")) == ([], {})
    assert b"example.test/shardkit:1" in gcs.get("bucket", "t/job")

    service.execute(*service.staged("pipeline.pb").values())
    files = files_in(gcs, "out")
    assert snapshot(Path(reference.dest), "*.tfrecord").items() <= files.items()
    assert temporary(files) == []


def test_the_launcher_refuses_options_that_it_sets_itself(capsys):
    main = runpy.run_path(str(PIPELINES / "pack.py"))["main"]
    with pytest.raises(SystemExit, match="2"):
        main(["--source=in", "--dest=out", '--options={"progress": false}'])
    assert "cannot set progress" in capsys.readouterr().err


PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"


def printed_for_docker(what, capsys):
    runpy.run_path(str(PIPELINES / "image.py"))["main"]([what])
    return capsys.readouterr().out.strip()


def test_the_documented_build_takes_every_version_from_this_environment(capsys):
    manual = (PIPELINES.parent / "docs/dataflow.md").read_text()
    assert "docker build -f pipelines/Dockerfile $(python pipelines/image.py build-args)" in manual
    given = dict(re.findall(r"--build-arg (\w+)=(\S+)", printed_for_docker("build-args", capsys)))
    dockerfile = (PIPELINES / "Dockerfile").read_text().replace("\\\n", "")
    assert set(re.findall(r"(?m)^ARG (\w+)$", dockerfile)) == set(given)  # so none has a default
    assert re.findall(r"(?m)^ARG (\w+)=", dockerfile) == ["IMAGE"]
    bases = re.findall(r"(?m)^FROM (\S+)", Template(dockerfile).safe_substitute(given))
    assert bases[0] == f"apache/beam_python{PYTHON}_sdk:{beam.__version__}"
    assert bases[-1] == f"python:{PYTHON}-slim"
    [install] = re.findall(r"(?m)^RUN (.*)", dockerfile)
    shell = ["sh", "-c", f'pip() {{ printf "%s\\n" "$@"; }}; {install}']
    words = subprocess.check_output(shell, env=os.environ | given, text=True).split()
    names = ("apache-beam", "pillow", "simplejpeg", "pillow-heif")
    assert {word for word in words if "==" in word} == {f"{n}=={version(n)}" for n in names}


def test_an_image_whose_name_shows_other_versions_is_refused_before_submitting(service, capsys):
    image = f"example.test/shardkit:{printed_for_docker('tag', capsys)}"
    for other, message in [
        (image.replace(f"python{PYTHON}", "python3.9"), f"Python 3.9, not {PYTHON}"),
        (image.replace(beam.__version__, "2.1.0"), f"Beam 2.1.0, not {beam.__version__}"),
        (image.replace(shardkit.__version__, "0.1"), f"shardkit 0.1, not {shardkit.__version__}"),
        (f"apache/beam_python{PYTHON}_sdk:2.1.0", f"Beam 2.1.0, not {beam.__version__}"),
    ]:
        with pytest.raises(shardkit.UsageError, match=re.escape(f"{other} has {message}.")):
            submit(service, f"--sdk_container_image={other}", wait=False)
    assert service.jobs == []
    assert submit(service, f"--sdk_container_image={image}", wait=False).status == "submitted"


def test_the_workers_wheel_holds_nothing_compiled(tmp_path, monkeypatch):
    names = ["__init__.py", "pixels/kernel.c", "pixels/kernel.so", "__pycache__/a.pyc"]
    for path in (tmp_path / "shardkit" / name for name in names):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    monkeypatch.setattr(shardkit, "__file__", str(tmp_path / "shardkit/__init__.py"))
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        held = [name for name in wheel.namelist() if ".dist-info/" not in name]
    assert held == ["shardkit/__init__.py", "shardkit/pixels/kernel.c"]
