import contextlib
import time
import uuid
from functools import partial
from pathlib import Path

import dask
import pytest
import trustme

import tilewright as tw
from tests import networks
from tests.tuner.dask_cluster import Cluster
from tilewright.base.target import host
from tilewright.compiler.compilation import Compilation
from tilewright.database.store import Database
from tilewright.options.settings import Settings
from tilewright.tuner.budget import Budget
from tilewright.tuner.executors.cluster import Cluster as Executor
from tilewright.tuner.executors.interface import Job
from tilewright.tuner.tuning import Tuning

ONE_THREAD = Settings.of(threads=1)


def machines(count):
    return [uuid.uuid4().hex for _ in range(count)]


def test_a_worker_that_is_killed_costs_no_trial():
    module = tw.from_onnx(networks.mlp())
    with Cluster() as cluster:
        cluster.add_workers(*machines(2))

        def watch(progress):
            if progress.budget.used == 6:
                cluster.workers[0].kill()

        with pytest.warns(tw.TilewrightWarning, match="Lost the worker"):
            budget = Budget.of(24, None)
            result = Tuning(budget, "a.db", 0, cluster.address, watch).run(
                Compilation(module, ONE_THREAD)
            )
    with Database("a.db") as database:
        assert (result.trials, result.failed, database.stats()["trials"]) == (24, 0, 24)
    tw.build(module, db="a.db", threads=1, strict=True)


# What a worker runs as it starts. Like a real other Python, this one dies of foreign bytecode.
OTHER_PYTHON = """
import os, platform, cloudpickle
platform.python_version_tuple = lambda: ("3", "99", "0")
cloudpickle.cloudpickle._make_function = lambda *_: os.abort()
"""
OTHER_TILEWRIGHT = """
from tilewright.base import version
version.release = lambda: "Tilewright 0ddba11"
"""
NO_TILEWRIGHT = "import sys; sys.modules['tilewright'] = None"


def test_a_worker_with_another_python_or_tilewright_is_refused_by_name_and_lives_on():
    with Cluster() as cluster:
        for number, script in enumerate([OTHER_PYTHON, OTHER_TILEWRIGHT, NO_TILEWRIGHT]):
            Path(f"start{number}.py").write_text(script)
            preload = {"DASK_DISTRIBUTED__WORKER__PRELOAD": f"['start{number}.py']"}
            cluster.add_workers(*machines(1), **preload)
        with pytest.raises(tw.TilewrightError, match="No worker") as caught:
            Executor(cluster.address, ONE_THREAD)
        assert [worker.poll() for worker in cluster.workers] == [None] * 3
    for reason in (
        "Python 3.99), not Tilewright",
        "it runs Tilewright 0ddba11, not",
        "has no Tile",
    ):
        assert reason in str(caught.value)


def test_workers_must_match_and_one_machine_does_one_thing_at_a_time(monkeypatch):
    authority = trustme.CA()
    authority.cert_pem.write_to_path("ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path("own.pem")
    tls = {"ca-file": "ca.pem"} | {
        f"{r}.cert": "own.pem" for r in ("scheduler", "worker", "client")
    }
    settings = {f"distributed.comm.tls.{key}": value for key, value in tls.items()}
    for key, value in settings.items():
        monkeypatch.setenv("DASK_" + key.upper().replace(".", "__").replace("-", "_"), value)
    foreign = Settings.of("neoverse-n1" if host().arch == "x86_64" else "znver3", 1)

    with dask.config.set(settings), Cluster("tls") as cluster:
        cluster.add_workers()
        with pytest.raises(tw.TilewrightError, match="No worker"):
            Executor(cluster.address, ONE_THREAD)
        cluster.add_workers(*machines(1) * 2)
        with pytest.raises(tw.TilewrightError, match=f"(?s)No worker.*its CPU is {host().cpu}"):
            Executor(cluster.address, foreign)

        # Two tuners, each with two jobs. Each job tells when it began and ended.
        span = "import time; a = time.time(); time.sleep(0.3); b = time.time()"
        job = partial(eval, f"(exec({span!r}, found := {{}}), found['a'], found['b'])[1:]")
        with (
            contextlib.closing(Executor(cluster.address, ONE_THREAD)) as first,
            contextlib.closing(Executor(cluster.address, ONE_THREAD)) as second,
        ):
            for executor in (first, second) * 2:
                executor.start(Job([job], 60))
            spans, deadline = [], time.monotonic() + 120
            while len(spans) < 4 and time.monotonic() < deadline:
                spans += [results[0] for f in (first, second) for _, results in f.collect()]
    moments = [moment for span in sorted(spans) for moment in span]
    assert len(moments) == 8
    assert moments == sorted(moments)
