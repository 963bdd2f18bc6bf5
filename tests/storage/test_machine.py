"""Containers' limits, and builds of Python that lack optional system calls."""

import mmap
import os
import random
import sys

import pytest
from google_crc32c import value as crc32c

from shardkit.engines.local.engine import planners
from shardkit.storage import Access, Excerpt, available_cores, machine, open_store
from shardkit.storage.local import sources
from tests.support.sources import write_tree
from tests.support.stores import write

V2 = "30 20 0:26 {root} {top}/v2 rw,nosuid shared:4 - cgroup2 cgroup2 rw\n"
V1 = (
    "31 20 0:27 {root} {top}/set rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 {root} {top}/v\\0401 rw - cgroup cgroup rw,cpu,cpuacct\n"
)


def v1(folder, quota):
    return {f"v 1/{folder}cpu.cfs_quota_us": quota, f"v 1/{folder}cpu.cfs_period_us": "100000"}


CASES = {
    "v2": (V2, "/", "0::/", {"v2/cpu.max": "200000 100000"}, 2),
    "no limit": (V2, "/", "0::/", {"v2/cpu.max": "max 100000"}, 64),
    "a fraction": (V2, "/", "0::/", {"v2/cpu.max": "125000 50000"}, 3),
    "under one": (V2, "/", "0::/", {"v2/cpu.max": "10000 100000"}, 1),
    "above the machine": (V2, "/", "0::/", {"v2/cpu.max": "9900000 100000"}, 64),
    "the pod's is lower": (
        V2,
        "/",
        "0::/pod/box/job",
        {"v2/pod/cpu.max": "300000 100000", "v2/pod/box/cpu.max": "800000 100000"},
        3,
    ),
    "another's": (V2, "/", "0::/ours", {"v2/theirs/cpu.max": "100000 100000"}, 64),
    "v1": (V1, "/", "5:cpuset:/\n4:cpu,cpuacct:/a/b", v1("a/", "400000") | v1("a/b/", "-1"), 4),
    "v1 in Docker": (V1, "/docker/1", "4:cpu,cpuacct:/docker/1/job", v1("job/", "500000"), 5),
    "both kinds": (V2 + V1, "/", "4:cpu,cpuacct:/\n0::/", v1("", "600000"), 6),
    "nonsense": (V2 + "?\n", "/", "?\n0::/", {"v2/cpu.max": "1 0"}, 64),
}


def in_cgroups(tmp_path, monkeypatch, mounts, root, groups, files):
    files = files | {"mountinfo": mounts.format(root=root, top=tmp_path), "cgroup": groups}
    write_tree(tmp_path, {name: text.encode() for name, text in files.items()})
    monkeypatch.setattr(machine, "_PROC", tmp_path)


@pytest.mark.parametrize(("mounts", "root", "groups", "files", "cores"), CASES.values(), ids=CASES)
def test_cores_are_limited_by_the_tightest_cgroup(
    tmp_path, monkeypatch, mounts, root, groups, files, cores
):
    in_cgroups(tmp_path, monkeypatch, mounts, root, groups, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert available_cores() == cores


GIB = 1 << 30
V1_MEMORY = V1 + "33 20 0:29 {root} {top}/mem rw - cgroup cgroup rw,memory\n"
V1_LIMIT = "mem/a/memory.limit_in_bytes"


@pytest.mark.parametrize(
    ("mounts", "groups", "files", "at_once"),
    [
        (V2, "0::/", {"v2/memory.max": "max\n"}, 17),
        (V2, "0::/", {"v2/memory.max": f"{8 * GIB}\n"}, 2),
        (V2, "0::/", {"v2/memory.max": f"{GIB}\n"}, 1),
        (V2, "0::/a/b", {"v2/a/memory.max": f"{12 * GIB}", "v2/a/b/memory.max": f"{32 * GIB}"}, 3),
        (V1_MEMORY, "6:memory:/a\n4:cpu,cpuacct:/b", {V1_LIMIT: f"{16 * GIB}\n"}, 4),
        (V1_MEMORY, "6:memory:/a", {V1_LIMIT: "9223372036854771712\n"}, 17),  # no limit
    ],
)
def test_planning_tasks_fit_the_tightest_memory_limit(
    tmp_path, monkeypatch, mounts, groups, files, at_once
):
    in_cgroups(tmp_path, monkeypatch, mounts, "/", groups, files)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 16 << 20, "SC_PAGE_SIZE": 4096}.get)
    assert planners() == at_once


def test_without_proc_or_affinity_every_core_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "_PROC", tmp_path)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert available_cores() == os.cpu_count()


OPTIONAL = ["RWF_NOWAIT", "preadv", "sendfile", "posix_fadvise", "O_DIRECT"]


@pytest.mark.parametrize("lacking", [*([name] for name in OPTIONAL), OPTIONAL], ids="+".join)
def test_a_build_may_lack_any_optional_call(tmp_path, monkeypatch, lacking):
    for name in lacking:
        monkeypatch.delattr(os, name, raising=False)
    monkeypatch.delattr(mmap, "MADV_HUGEPAGE", raising=False)
    monkeypatch.setitem(sys.modules, "ctypes", None)
    monkeypatch.setattr(sources, "_CACHED_SECONDS", -1)
    store, data = open_store(tmp_path, Access()), random.Random(0).randbytes(3 << 20)
    write(store, "large", data)
    write(store, "small", b"abc")
    assert list(store.read_ranges([("large", 0, len(data)), ("small", 1, 2)])) == [data, b"bc"]
    excerpt = Excerpt("large", 0, len(data), 0, crc32c(data), [5], [100_000])
    assert list(store.read_excerpts([excerpt])) == [([data[5:100_005]], None)]
    assert b"".join(map(bytes, store.stream("large", len(data)))) == data
    assert list(store.fetch([("small", 3, 0)] * 200)) == [b"abc"] * 200
    machine.release_freed_memory()
