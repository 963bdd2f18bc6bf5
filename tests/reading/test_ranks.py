import json
import logging
import sys
from types import SimpleNamespace

import pytest

import shardkit

CLUSTER = {"worker": ["b:1", "c:1"], "chief": ["a:1"], "ps": ["d:1"], "evaluator": ["e:1"]}


def tf_config(kind, index):
    return {"TF_CONFIG": json.dumps({"cluster": CLUSTER, "task": {"type": kind, "index": index}})}


@pytest.mark.parametrize(
    ("variables", "place", "source"),
    [
        ({}, (0, 1), "the default"),
        ({"TF_CONFIG": "{}", "WORLD_SIZE": "1"}, (0, 1), "the default"),
        ({"RANK": "3", "WORLD_SIZE": "72", **tf_config("chief", 0)}, (3, 72), "RANK and"),
        ({"OMPI_COMM_WORLD_RANK": "5", "OMPI_COMM_WORLD_SIZE": "6"}, (5, 6), "OMPI"),
        (tf_config("chief", 0), (0, 3), "TF_CONFIG"),
        (tf_config("worker", 1), (2, 3), "TF_CONFIG"),
        (tf_config("evaluator", 0), (0, 1), "TF_CONFIG"),
    ],
)
def test_the_rank_is_found_and_logged(train, monkeypatch, caplog, variables, place, source):
    caplog.set_level(logging.INFO, "shardkit")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loader = train.loader(1)
    assert (loader.rank, loader.world_size) == place
    iter(loader)
    assert "rank {} of {}, from {}".format(*place, source) in caplog.text
    assert train.loader(1, rank=4, world_size=5).rank == 4


@pytest.mark.parametrize(
    "variables",
    [
        {"RANK": "1"},
        {"WORLD_SIZE": "8"},
        {"RANK": "8", "WORLD_SIZE": "8"},
        {"TF_CONFIG": "{"},
        tf_config("worker", 2),
    ],
)
def test_a_half_set_environment_is_an_error_not_a_lone_rank(train, monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    loader = train.loader(1)  # Lightning has set only some of them by now
    with pytest.raises(shardkit.UsageError, match=next(iter(variables))):
        iter(loader)


@pytest.mark.parametrize(("initialised", "place"), [(True, (2, 4)), (False, (0, 1))])
def test_jax_is_asked_only_once_it_has_joined_a_cluster(train, monkeypatch, initialised, place):
    jax = SimpleNamespace(
        distributed=SimpleNamespace(is_initialized=lambda: initialised),
        process_index=lambda: 2,
        process_count=lambda: 4,
    )
    monkeypatch.setitem(sys.modules, "jax", jax)
    loader = train.loader(1)
    assert (loader.rank, loader.world_size) == place


@pytest.mark.parametrize(("started", "place"), [(True, (2, 4)), (False, (0, 1))])
def test_jax_before_0_5_1_and_on_tpus_is_asked_once_its_backend_runs(
    train, monkeypatch, started, place
):
    jax = SimpleNamespace(
        distributed=SimpleNamespace(), process_index=lambda: 2, process_count=lambda: 4
    )
    monkeypatch.setitem(sys.modules, "jax", jax)
    bridge = SimpleNamespace(backends_are_initialized=lambda: started)
    monkeypatch.setitem(sys.modules, "jax._src.xla_bridge", bridge)
    loader = train.loader(1)
    assert (loader.rank, loader.world_size) == place


def test_jax_before_0_5_1_is_asked_once_it_has_joined_a_cluster(train, monkeypatch):
    jax = SimpleNamespace(
        distributed=SimpleNamespace(), process_index=lambda: 2, process_count=lambda: 4
    )
    monkeypatch.setitem(sys.modules, "jax", jax)
    joined = SimpleNamespace(global_state=SimpleNamespace(client=object()))
    monkeypatch.setitem(sys.modules, "jax._src.distributed", joined)
    assert train.loader(1).rank == 2


def test_the_rank_is_settled_when_the_loop_starts(train, monkeypatch):
    loader = train.loader(5)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert [b.keys for b in loader] == [b.keys for b in train.loader(5, rank=1, world_size=2)]
    assert loader.state_dict()["history"][0]["world_size"] == 2


@pytest.mark.parametrize(
    ("variables", "warns"),
    [
        ({"SLURM_NTASKS": "8"}, True),
        ({"SLURM_NTASKS": "8", "SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_NTASKS": "8", "RANK": "0", "WORLD_SIZE": "8"}, False),
        ({"PMI_SIZE": "2"}, True),
        ({"TPU_WORKER_HOSTNAMES": "a,b"}, True),
    ],
)
def test_tasks_that_may_be_ranks_are_warned_of(train, monkeypatch, caplog, variables, warns):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    iter(train.loader(1, world_size=1))
    assert not caplog.text
    iter(train.loader(1))
    assert ("this process reads all the records" in caplog.text) == warns


@pytest.mark.parametrize(
    ("started", "spmd", "place"),
    [(True, False, (5, 8)), (True, True, (1, 2)), (False, False, (0, 1))],
)
def test_torch_xla_is_asked_once_it_has_started(train, monkeypatch, started, spmd, place):
    answers = {"is_spmd": spmd, "global_ordinal": 5, "world_size": 8}
    answers |= {"process_index": 1, "process_count": 2}
    xla = SimpleNamespace(
        _XLAC=SimpleNamespace(_xla_runtime_is_initialized=lambda: started),
        runtime=SimpleNamespace(**{name: lambda a=a: a for name, a in answers.items()}),
    )
    monkeypatch.setitem(sys.modules, "torch_xla", xla)
    loader = train.loader(1)
    assert (loader.rank, loader.world_size) == place
