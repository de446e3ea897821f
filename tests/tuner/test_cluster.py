import contextlib
import time
import uuid
from functools import partial

import dask
import pytest
import trustme

import tilewright as tw
from tests import networks
from tests.tuner.dask_cluster import Cluster
from tilewright.database.store import Database
from tilewright.settings import Settings
from tilewright.target import host
from tilewright.tuner.budget import Budget
from tilewright.tuner.fleet import Errand, open_fleet
from tilewright.tuner.tuning import run_tuning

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
            result = run_tuning(module, ONE_THREAD, budget, "a.db", 0, watch, cluster.address)
    with Database("a.db") as database:
        assert (result.trials, result.failed, database.stats()["trials"]) == (24, 0, 24)
    tw.build(module, db="a.db", threads=1, strict=True)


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
            contextlib.ExitStack().enter_context(open_fleet(ONE_THREAD, cluster.address))
        cluster.add_workers(*machines(1) * 2)
        with pytest.raises(tw.TilewrightError, match=f"(?s)No worker.*its CPU is {host().cpu}"):
            contextlib.ExitStack().enter_context(open_fleet(foreign, cluster.address))

        # Two tuners, each with two errands. Each errand tells when it began and ended.
        span = "import time; a = time.time(); time.sleep(0.3); b = time.time()"
        job = partial(eval, f"(exec({span!r}, found := {{}}), found['a'], found['b'])[1:]")
        with (
            open_fleet(ONE_THREAD, cluster.address) as first,
            open_fleet(ONE_THREAD, cluster.address) as second,
        ):
            for fleet in (first, second) * 2:
                fleet.start(Errand([job], 60))
            spans, deadline = [], time.monotonic() + 120
            while len(spans) < 4 and time.monotonic() < deadline:
                spans += [results[0] for f in (first, second) for _, results in f.collect()]
    moments = [moment for span in sorted(spans) for moment in span]
    assert len(moments) == 8
    assert moments == sorted(moments)
