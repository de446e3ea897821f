"""The CPU quota, read from files laid out as the kernel lays them out."""

import ctypes
import math
import os
import subprocess
from importlib import resources

import pytest

from tests.programs import program
from tilewright.base import host

V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


def v1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 50_000}


CASES = {  # the process's cgroups; the root and kind of the mount; the files in it; the quota
    "v1 service": ("3:cpu,cpuacct:/a/b", "/", V1, v1(".", -1) | v1("a/b", 150_000), 3),
    "v1 parent": ("3:cpuacct,cpu:/a/b\n0::/c", "/", V1, v1("a", 100_000) | v1("a/b", -1), 2),
    "v1 container": ("3:cpu,cpuacct:/docker/f0", "/docker/f0", V1, v1(".", 25_000), 0.5),
    "v1 nested": ("3:cpu,cpuacct:/pod/job", "/pod", V1, v1(".", 400_000) | v1("job", 50_000), 1),
    "v1 hidden path": ("3:cpu,cpuacct:/", "/docker/f0", V1, v1(".", 200_000), 4),
    "v1 neighbour": ("4:cpuset:/b\n3:cpu,cpuacct:/a", "/", V1, v1("b", 50_000), math.inf),
    "v2 container": ("0::/", "/", V2, {"cpu.max": "250000 100000"}, 2.5),
    "v2 parent": ("0::/a/b", "/", V2, {"a/cpu.max": "2 1", "a/b/cpu.max": "8 1"}, 2),
    "v2 nested": ("0::/pod/job", "/pod", V2, {"cpu.max": "6 1", "job/cpu.max": "4 1"}, 4),
    "v2 unlimited": ("0::/a", "/", V2, {"a/cpu.max": "max 100000"}, math.inf),
}


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    """The C library's way of counting cores."""
    library = tmp_path_factory.mktemp("cores") / "libcores.so"
    names = "limits", "sched", "stdio", "stdlib", "string"
    headers = "".join(f"#include <{name}.h>\n" for name in names)
    code = (resources.files("tilewright.compiler.library") / "c/cores.inc").read_text()
    flags = "-D_GNU_SOURCE", "-Dstatic=", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC"
    command = [program("cc"), *flags, "-xc", "-", "-o", library]
    subprocess.run(command, input=headers + code, text=True, check=True)
    return ctypes.CDLL(library)


def test_c_counts_the_cores_that_python_does(in_c):
    assert in_c.usable_cores() == host.usable_cores()
    allowed = os.sched_getaffinity(0)
    try:
        os.sched_setaffinity(0, [min(allowed)])
        assert in_c.usable_cores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize("case", CASES)
def test_the_tightest_cgroup_round_the_process_sets_its_quota(case, tmp_path, in_c):
    own, root, kind, files, expected = CASES[case]
    for name, value in files.items():
        (path := tmp_path / "a mount" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{value}\n")
    (tmp_path / "cgroup").write_text(f"{own}\n")
    (tmp_path / "mountinfo").write_bytes(
        b"20 1 8:1 / /media/\xff rw - ext4 /dev/sda1 rw\n"
        + f"31 20 0:27 {root} {tmp_path}/a\\040mount rw,nosuid shared:9 - {kind}\n".encode()
    )
    assert host._cpu_quota(tmp_path) == expected
    assert in_c.within_quotas(bytes(tmp_path), 99) == int(min(expected, 99))


@pytest.mark.parametrize(("quota", "cores"), [(0.5, 1), (2.5, 2), (math.inf, 8)])
def test_a_quota_limits_the_default_threads(quota, cores, monkeypatch):
    monkeypatch.setattr(host, "own_cores", lambda: [{n} for n in range(8)])
    monkeypatch.setattr(host, "_cpu_quota", lambda: quota)
    assert host.resolve_threads(None) == cores
