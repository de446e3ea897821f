"""Runs the tuner's jobs, on this machine or on a Dask cluster."""

import contextlib
from collections.abc import Iterator

from tilewright.base.host import usable_cores
from tilewright.base.workers import Workers, worker_count
from tilewright.compiler.compilation import Compilation
from tilewright.errors import TilewrightError
from tilewright.tuner.executors.interface import Executor
from tilewright.tuner.executors.local import LocalExecutor


@contextlib.contextmanager
def open_executor(
    compilation: Compilation, scheduler: str | None
) -> Iterator[tuple[Executor, Compilation]]:
    """Yield an executor, and the compilation for the devices that its machines really have."""
    if not scheduler:
        attached = compilation.attached()
        with Workers(worker_count()) as workers:
            yield LocalExecutor(attached.settings.threads, workers, usable_cores()), attached
        return
    if compilation.settings.accelerator:
        raise TilewrightError(
            "A cluster measures only for CPUs. Drop --scheduler, and tune on the GPU's machine."
        )
    try:
        from tilewright.tuner.executors.cluster import Cluster
    except ModuleNotFoundError as error:
        raise TilewrightError(
            "A scheduler needs Dask. Install it: pip install 'tilewright[cluster]'"
        ) from error
    with contextlib.closing(Cluster(scheduler, compilation.settings)) as cluster:
        yield cluster, compilation.retargeted(cluster.settings)
