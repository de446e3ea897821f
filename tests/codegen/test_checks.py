"""The checks that kernels make under the tests can fail."""

import numpy as np
import pytest

from tilewright.backend.kernel import Kernel, Linked, thread_pool
from tilewright.base.target import host
from tilewright.codegen import machine
from tilewright.codegen.kernel import emit_kernel
from tilewright.codegen.text import Module
from tilewright.ir import expr
from tilewright.ir.expr import Buffer
from tilewright.ir.index import Symbol
from tilewright.ir.loops import Alloc, For, Kind, LoopFunc, Scope, Store
from tilewright.runtime.native import allocate

N, STEP, LANE = Symbol("n", 1, 20), Symbol("i", 0, 19), Symbol("lane", 0, 7)
X, Y, SPARE = Buffer("x", (N,)), Buffer("y", (N,)), Buffer("spare", (20,))


def run(statement, size=5):
    """Returns what a statement leaves in `y`, and in the rest of the array that holds `y`."""
    module = Module(host(), is_checked=True)
    scratch = emit_kernel(module, LoopFunc((X, Y), (N,), (statement,)), "kernel")
    kernel = Kernel(machine.object_code(module), "", "kernel", [], scratch)
    linked = Linked(kernel, thread_pool(1).address)
    arrays = np.ones(64, "float32"), np.zeros(64, "float32"), allocate(scratch.size(1, [size]))
    *buffers, memory = (array.ctypes.data for array in arrays)
    linked.bind(buffers, [size], memory)()
    return arrays[1][:size], arrays[1][size:]


def vector(count, *body):
    return For(LANE, count, body, Kind.VECTOR, 8)


FAULTS = {
    "store": For(STEP, N, (Store(Y[STEP + 1], X[STEP]),)),
    "load": For(STEP, N, (Store(Y[STEP], X[STEP - 1]),)),
    "unrolled": For(STEP, 6, (Store(Y[STEP], X[0]),), Kind.UNROLLED),
    "vector": vector(8, Store(Y[LANE], X[0])),
    "masked": vector(N + 1, Store(Y[LANE], X[0])),
    "gather": vector(N, Store(Y[LANE], X[2 * LANE])),
    "guarded": vector(4, Store(Y[LANE], expr.select(expr.guard(N - 3), X[LANE + 2], 0))),
    "counter": For(LANE, 2 * N, (Store(Y[0], X[0]),)),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_stray_access_is_reported_and_not_made(fault, failed_checks, capfd):
    assert not run(FAULTS[fault])[1].any()
    assert failed_checks.pop()
    assert "A checked kernel reached" in capfd.readouterr().err


@pytest.mark.parametrize("scope", [Scope.REGISTER, Scope.THREAD, Scope.SHARED])
def test_memory_that_was_never_written_reads_as_nan(scope):
    y, _ = run(Alloc(SPARE, scope, (For(STEP, 2, (Store(Y[STEP], SPARE[STEP]),)),)))
    assert np.isnan(y).all()
