"""Keeps a segment's builds in step with the weights that are packed into them.

A build whose weights have changed is made again. So is a large one with layouts of its own, as soon
as another build packs the same weights, so that both can read one copy.
"""

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch._dynamo.convert_frame import compile_lock

from tilewright.runtime.builds import Builds
from tilewright.torch_backend.builds import Build
from tilewright.torch_backend.instances import Instance
from tilewright.torch_backend.packing import is_small
from tilewright.torch_backend.snapshots import GpuSnapshot, Snapshot, Versions
from tilewright.torch_backend.symbols import Fixed

Record = Snapshot | GpuSnapshot | Versions
_STEADY_CALLS = 100  # weights that change sooner than this do not repay a build
_MOST_BUILDS = 64  # of one graph, which every layer of one class may share
_MOST_UNSHARED = 96 << 20  # bytes; a build with fewer packed weights keeps its faster layouts


class Packing(NamedTuple):
    """Says how a segment is to be built."""

    fixed: Fixed
    weights: Mapping[int, torch.Tensor]  # by their positions among the arguments
    is_first: bool  # it replaces no build whose weights have changed
    shares: bool  # whether its layouts should be those that other builds can read


@dataclass
class Packed:
    build: Build
    instance: Instance
    record: Record
    weights: dict[int, tuple[weakref.ref[Any], object]]  # each with its form, by position
    is_first: bool
    calls: int = field(default=0, init=False)

    @staticmethod
    def of(build: Build, instance: Instance, record: Record, packing: Packing) -> "Packed":
        weights = {n: (weakref.ref(x), _form(x)) for n, x in packing.weights.items()}
        return Packed(build, instance, record, weights, packing.is_first)

    def changed(self, args: Sequence[Any]) -> list[int]:
        found = self.record.changed([args[n] for n in self.weights], self.build.model.threads)
        return [list(self.weights)[n] for n in found]

    def tensors(self) -> dict[int, torch.Tensor] | None:
        """Return the weights, or None if any is gone or has another form, as after `half()`."""
        held = {n: (same(), form) for n, (same, form) in self.weights.items()}
        is_whole = all(x is not None and _form(x) == form for x, form in held.values())
        return {n: x for n, (x, _) in held.items()} if is_whole else None

    @property
    def wastes_memory(self) -> bool:
        size = sum(weight.size for weight in self.build.weights)
        return self.build.could_share and size > _MOST_UNSHARED


class Repacker:
    def __init__(self, packed: list[int], make: Callable[[Packing], Packed]) -> None:
        """Start with the arguments at these positions packed."""
        self._packed, self._make = packed, make
        self._builds = Builds[Packed](_MOST_BUILDS, compile_lock)
        _repackers.add(self)

    def current(self, fixed: Fixed, args: Sequence[Any]) -> Packed:
        """Return a build with these weights as they are now."""
        packed = self._builds.find(self._key(fixed, args))
        if packed is None or packed.changed(args):
            del packed  # so that its memory is free for the next
            with compile_lock:
                make = partial(self._made, fixed, args, not self._drop_outdated(fixed, args))
                packed = self._builds.get(self._key(fixed, args), make)
        packed.calls += 1
        return packed

    def _key(self, fixed: Fixed, args: Sequence[Any]) -> tuple[Fixed, tuple[int, ...]]:
        return fixed, tuple([id(args[n]) for n in self._packed])

    def _made(self, fixed: Fixed, args: Sequence[Any], is_first: bool) -> Packed:
        weights = {n: args[n] for n in self._packed}
        large = {id(x) for x in weights.values() if not is_small(x)}
        sharers = [other for other in list(_repackers) if other._share(large)]
        return self._make(Packing(fixed, weights, is_first, bool(sharers)))

    def _share(self, wanted: set[int]) -> bool:
        """Make the builds that pack weights with these ids share them. Return whether any does."""
        keys = [key for key, _ in self._builds.items() if wanted.intersection(key[1])]
        for key in keys:
            old = dict(self._builds.items())[key]
            if (weights := old.tensors()) is None:
                self._builds.drop(key)
            elif old.wastes_memory:
                packing = Packing(key[0], weights, old.is_first, True)
                del old
                self._builds.drop(key)
                self._builds.get(key, partial(self._make, packing))
        return any(self._builds.find(key) for key in keys)

    def _drop_outdated(self, fixed: Fixed, args: Sequence[Any]) -> bool:
        """Drop any build that these weights replace, and return whether there was one.

        Weights that keep changing are no longer packed, and nor are any if there are too many sets.
        """
        key, builds = self._key(fixed, args), dict(self._builds.items())
        gone = (k for k, packed in builds.items() if packed.tensors() is None)
        old_key = key if key in builds else next(gone, key)
        if (old := builds.get(old_key)) is None:
            if len({weights for _, weights in builds}) >= _MOST_BUILDS:
                self._pack_only([])
            return False
        replaced = [n for n, a, b in zip(old.weights, old_key[1], key[1], strict=False) if a != b]
        if changed := {*old.changed(args), *replaced}:
            self._builds.drop(old_key)
            if not old.is_first and old.calls < _STEADY_CALLS:
                self._pack_only([n for n in self._packed if n not in changed])
        return bool(changed)

    def _pack_only(self, packed: list[int]) -> None:
        self._packed, self._builds = packed, Builds(_MOST_BUILDS, compile_lock)


_repackers = weakref.WeakSet[Repacker]()


def _form(x: torch.Tensor) -> object:
    return x.dtype, x.device, x.shape, x.stride()
