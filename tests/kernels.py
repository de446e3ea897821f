"""Runs one scheduled kernel with guard zones round every buffer."""

import ctypes
import functools
import mmap
from dataclasses import replace

import numpy as np

import tilewright as tw
from tilewright.backend.kernel import Kernel, Linked, thread_pool
from tilewright.codegen import machine
from tilewright.codegen.kernel import emit_kernel
from tilewright.compiler.compilation import Compilation
from tilewright.schedule.knobs import replaying
from tilewright.schedule.weights import arguments

ZONE, PATTERN = 256, 0xFF  # as floats, NaN
_libc = ctypes.CDLL(None)


class Guarded:
    """An array with a pattern on one side, and on the other a page that may not be touched."""

    def __init__(self, array, wall_after):
        pages = -(-(array.nbytes + ZONE) // mmap.PAGESIZE) + 2
        whole = np.frombuffer(mmap.mmap(-1, pages * mmap.PAGESIZE), np.uint8)
        self.bytes = whole[mmap.PAGESIZE : -mmap.PAGESIZE]
        self.bytes[:] = PATTERN
        self.start = self.bytes.size - array.nbytes if wall_after else 0
        self.end = self.start + array.nbytes
        self.array = self.bytes[self.start : self.end].view(array.dtype).reshape(array.shape)
        self.array[...] = array
        self.address = self.bytes.ctypes.data + self.start
        for wall in (whole.ctypes.data, whole.ctypes.data + whole.size - mmap.PAGESIZE):
            assert _libc.mprotect(ctypes.c_void_p(wall), mmap.PAGESIZE, 0) == 0

    def is_intact(self):
        return (self.bytes[: self.start] == PATTERN).all() and (
            self.bytes[self.end :] == PATTERN
        ).all()


def without_extensions(settings):
    """The same CPU, but with no VNNI, so that an x86 one multiplies bytes by `pmaddubsw`."""
    return settings.with_targets(replace(settings.target, extensions=()))


def tasks_of(model, settings=None, **options):
    return Compilation(tw.from_onnx(model, **options), settings).tasks


def guarded_kernel(task, knobs, module=None, objects=()):
    """Compiles a task to a function of the inputs, arrays like the outputs, and the sizes.

    If a module is given, the code goes into that, and so is for its target.
    """
    settings = task.backend.settings
    if module is None:
        compiled = task.backend.compile(task.func, knobs)
    else:
        schedule = task.schedule(replaying(knobs))[0]
        scratch = emit_kernel(module, task.backend.lower(schedule), "kernel")
        compiled = Kernel(machine.object_code(module), "", "kernel", arguments(schedule), scratch)
    linked = Linked(compiled, thread_pool(settings.threads).address, *objects)
    return functools.partial(_run, compiled, linked, settings)


def _run(compiled, kernel, settings, inputs, like, dims=()):
    """Each side of the buffers is walled in turn."""
    args = [
        inputs[need]
        if isinstance(need, int)
        else need.layout.arrange(need.compute([inputs[n] for n in need.sources]))
        for need in compiled.arguments
    ]
    unwritten = [np.full(a.nbytes, PATTERN, np.uint8).view(a.dtype).reshape(a.shape) for a in like]
    scratch = np.full(compiled.scratch.size(settings.threads, dims), PATTERN, np.uint8)
    results = []
    for wall_after in (False, True):
        *buffers, spare = every = [Guarded(a, wall_after) for a in (*args, *unwritten, scratch)]
        assert kernel.bind([b.address for b in buffers], dims, spare.address)() == 0
        assert all(buffer.is_intact() for buffer in every)
        assert all(b.array.tobytes() == a.tobytes() for a, b in zip(args, buffers, strict=False))
        results.append([buffer.array.copy() for buffer in buffers[len(args) :]])
    for first, second in zip(*results, strict=True):
        np.testing.assert_array_equal(first, second)
    return results[0]
