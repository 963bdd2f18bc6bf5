"""Runners with workers of their own give the local engine's bytes and errors."""

import apache_beam as beam
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.dask.dask_runner import DaskRunner
from apache_beam.runners.portability.local_job_service import LocalJobServicer
from distributed import Client, LocalCluster, get_client

import shardkit
from shardkit.beam import PackRows
from tests.beam.alike import OPTIONS, assert_alike
from tests.support.sources import class_names, write_tree

pytestmark = pytest.mark.slow


NO_FREEZE = "--experiments=disable_logging_submission_environment"


@pytest.fixture
def cluster():
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as started:
        yield started


@pytest.fixture
def portable():
    service = LocalJobServicer()
    endpoint = f"--job_endpoint=127.0.0.1:{service.start_grpc_server()}"
    yield {
        "runner": "PortableRunner",
        "beam_args": [endpoint, "--environment_type=LOOPBACK", NO_FREEZE],
    }
    service.stop()


def test_dask_shares_the_shards_among_its_processes(cluster, photos, tmp_path, reference):
    def has_written():
        from shardkit.commit.protocol import _plans

        return _plans.get((str(dest), plan)) is not None

    address = f"--dask_client_address={cluster.scheduler_address}"
    dest = tmp_path / "images"
    summary = shardkit.pack(photos, dest, runner="DaskRunner", beam_args=[address], **OPTIONS)
    get_client().close()
    assert_alike(summary, reference)
    [plan] = [path.stem for path in dest.glob(".shardkit/decisions/*")]
    with Client(cluster) as client:
        assert list(client.run(has_written).values()) == [True, True]

    names = class_names(48, prefix="train/")
    options = PipelineOptions([address, "--dask_partition_size=10"])
    with beam.Pipeline(DaskRunner(), options) as pipeline:
        rows = pipeline | beam.Create([{"path": name} for name in names])
        rows | PackRows(tmp_path / "rows", image_root=photos, num_shards=3)
    get_client().close()
    assert sorted(r.key for r in shardkit.open_dataset(tmp_path / "rows")["train"]) == sorted(names)


def test_the_portable_runner_packs(portable, photos, dest, reference):
    assert_alike(shardkit.pack(photos, dest, **portable, **OPTIONS), reference)


def test_the_portable_runner_hands_back_a_refusal(portable, source, dest, caplog):
    write_tree(source, ["a/b/1.jpg", "a/c/d/2.jpg"])
    with pytest.raises(shardkit.UsageError, match="--labels") as raised:
        shardkit.pack(source, dest, **portable)
    assert "while running" not in str(raised.value)
    assert "Traceback" not in caplog.text


def test_the_portable_runner_hands_back_a_storage_error(portable, gcs, photos):
    gcs.inject("403", lambda request: "/receipts/000000" in (request.name or ""), times=50)
    with pytest.raises(shardkit.StorageError, match="gs://bucket/out") as raised:
        shardkit.pack(photos, "gs://bucket/out", **portable)
    assert "Traceback" not in str(raised.value)


@pytest.mark.parametrize("mode", ["multi_threading", "multi_processing"])
def test_beams_own_worker_modes_pack(mode, photos, dest, reference):
    flags = [f"--direct_running_mode={mode}", "--direct_num_workers=2"]
    summary = shardkit.pack(photos, dest, runner="DirectRunner", beam_args=flags, **OPTIONS)
    assert_alike(summary, reference)
