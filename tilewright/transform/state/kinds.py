"""This module tells how each tensor of a state can be kept.

A cache is only appended to. A shared cache, such as cross-attention's, is written by a merged
decoder's first run and then only read. Any other tensor is replaced by each run.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilewright.ir import IRModule, Symbol, Var
from tilewright.ir import index as ix
from tilewright.ir.graph import Block, Call, Flag, If, Tie, Value, tensor_type
from tilewright.ir.index import Dim
from tilewright.ir.traverse import count_uses
from tilewright.ops import elementwise as ew
from tilewright.ops import movement
from tilewright.ops.shapes import replaced
from tilewright.transform.state.batch import with_batch_axes
from tilewright.transform.state.paths import Path, Paths


@dataclass(frozen=True)
class Kept:
    """Describes one tensor of a state, with the paths to its output."""

    tie: Tie
    past: Var
    paths: Sequence[Path]

    @property
    def length(self) -> Dim:
        assert self.tie.axis is not None
        return tensor_type(self.past).shape[self.tie.axis]


@dataclass(frozen=True)
class Merged:
    """A merged decoder is an `If` on an input. One branch starts the caches, and one appends."""

    var: Var
    flag: Flag
    first: Block
    later: Block


def classified(module: IRModule, paths: Paths) -> tuple[list[Kept], Merged | None]:
    main, params = module.main, {param.name: param for param in module.main.params}
    free = _free_sizes(main.params)
    state, growth = list[Kept](), dict[Dim, Dim]()
    for tie in module.state:
        own = list(paths.to(main.body, main.output_names.index(tie.output)))
        cache = _as_cache(kept := Kept(tie, params[tie.input], own), paths, free)
        if cache and growth.setdefault(cache.length, cache.tie.new_rows) == cache.tie.new_rows:
            state.append(cache)
        else:
            is_set_once = len(own) > 1 and any(path.is_empty for path in own)
            state.append(replace(kept, tie=replace(tie, is_set_once=is_set_once)))
    ties = with_batch_axes([kept.tie for kept in state], main.params)
    state = [replace(kept, tie=tie) for kept, tie in zip(state, ties, strict=True)]
    if merged := _merged(module, paths, [x for x in state if x.tie.axis is not None]):
        tied = {kept.past for kept in state}
        fed, sizes = _free_sizes([p for p in main.params if p not in tied]), dict[Dim, Dim]()
        state = [_as_shared(kept, merged, paths, fed, sizes) or kept for kept in state]
    return state, merged


def _free_sizes(params: Sequence[Var]) -> set[Dim]:
    return {n for param in params for n in tensor_type(param).shape if isinstance(n, Symbol)}


def _as_cache(kept: Kept, paths: Paths, free: set[Dim]) -> Kept | None:
    """Return the tensor as a cache, if every path appends equally many rows or restarts it."""
    shape = tensor_type(kept.past).shape
    axes = [paths.appended_axis(path, kept.past) for path in kept.paths]
    if len(found := {axis for axis in axes if axis is not None}) != 1:
        return None
    length, counts = shape[axis := found.pop()], set[Dim]()
    for path, appends in zip(kept.paths, axes, strict=True):
        made = tensor_type(path.value).shape
        counts.add(made[axis] if appends is None else made[axis] - length)
        if replaced(made, axis) != replaced(shape, axis):
            return None
    new_rows, others = counts.pop(), replaced(shape, axis)
    is_plain = all(isinstance(n, int) or n in free for n in (*others, *ix.leaves(new_rows)))
    grows = length in free and length not in ix.leaves(new_rows, *others) and not counts
    is_scattered = any(map(paths.is_scattered, kept.paths))
    tie = replace(kept.tie, axis=axis, new_rows=new_rows, is_scattered=is_scattered)
    return replace(kept, tie=tie) if is_plain and grows else None


def _merged(module: IRModule, paths: Paths, caches: Sequence[Kept]) -> Merged | None:
    appends: dict[Value | None, set[bool]] = {}
    for cache in caches:
        for path in cache.paths:
            is_appended = paths.appended_axis(path, cache.past) is not None
            appends.setdefault(path.branch, set()).add(is_appended)
    for binding in module.main.body.bindings:
        if not isinstance(node := binding.node, If):
            continue
        flag = _before_casts(node.condition, paths)
        if not (isinstance(flag, Var) and flag in module.main.params):
            continue
        for later, first in ((node.then, node.otherwise), (node.otherwise, node.then)):
            if appends == {later.result: {True}, first.result: {False}}:
                return Merged(binding.var, Flag(flag.name, later is node.then), first, later)
    return None


def _before_casts(value: Value, paths: Paths) -> Value | None:
    """Return the value behind a condition's reshapes and casts, if nothing else reads it."""
    match paths.nodes.get(value):
        case _ if paths.uses[value] > 1:
            return None
        case Call(movement.reshape | ew.cast, (inner,)):
            return _before_casts(inner, paths)
    return value


def _as_shared(
    kept: Kept, merged: Merged, paths: Paths, fed: set[Dim], sizes: dict[Dim, Dim]
) -> Kept | None:
    """Return the tensor as a shared cache, if the first branch only writes it and the other reads.

    `sizes` collects the size that the first run gives each dimension of these caches.
    """
    firsts = [path for path in kept.paths if path.branch is not merged.later.result]
    others = [path for path in kept.paths if path not in firsts]
    if kept.tie.axis is not None or len(firsts) != 1 or not others:
        return None
    made, own = firsts[0].value, {binding.var for binding in merged.first.bindings}
    is_written = made in own and isinstance(paths.nodes[made], Call)
    is_unchanged = all(path.is_empty or path.value is kept.past for path in others)
    if not (is_written and is_unchanged):
        return None
    if count_uses(merged.later)[kept.past] != paths.uses[kept.past]:
        return None
    shape = tensor_type(made).shape
    for old, new in zip(tensor_type(kept.past).shape, shape, strict=True):
        is_known = isinstance(new, int) or new in fed
        may_follow = old == new or (isinstance(old, Symbol) and old not in fed)
        if not (is_known and may_follow and sizes.setdefault(old, new) == new):
            return None
    return replace(kept, tie=replace(kept.tie, first_shape=shape, is_set_once=False))
