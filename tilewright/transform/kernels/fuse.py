"""This pass fuses by structure alone. It inlines stages, and then groups them into kernels.

Both phases go from the last stage to the first, so a stage's consumers have their final form when
its turn comes.
"""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field

from tilewright.ir import IRModule, axes, expr
from tilewright.ir import index as ix
from tilewright.ir.expr import Buffer, Checked, Expr, Load, Op
from tilewright.ir.graph import WeightInput
from tilewright.ir.prim import AnyStage, Stage, reads
from tilewright.ir.structure import contraction, reduces_rows, sums_groups
from tilewright.transform.kernels.dataflow import Dataflow, regroup
from tilewright.transform.kernels.lookups import prepare_lookups
from tilewright.transform.kernels.opaque_inputs import inline_opaque_inputs

# Limits that keep expressions shallow and kernels quick to compile, however long a chain is.
_MOST_NODES = 96
_MOST_NESTED_FUNCTIONS = 8  # each expands to dozens of operations
_MOST_STAGES = 16
# An epilogue may not cut a contraction's columns into shorter runs than this.
_FEWEST_COLUMNS = 64

_Users = dict[int, Stage]  # by their position in the run


def fuse(module: IRModule) -> IRModule:
    def kernels(flow: Dataflow) -> list[list[AnyStage]]:
        grouped = _group(flow, _Inliner(flow).run())
        return prepare_lookups(flow, inline_opaque_inputs(flow, grouped))

    return regroup(module, kernels)


class _Inliner:
    def __init__(self, flow: Dataflow) -> None:
        self.flow = flow
        self.results = set(flow.results.values())
        self.stages = dict(enumerate(flow.stages))
        self.writer = {b: n for n, stage in self.stages.items() for b in stage.writes}
        self.readers: defaultdict[Buffer, set[int]] = defaultdict(set)
        for n, stage in self.stages.items():
            for buffer in reads(stage):
                self.readers[buffer].add(n)

    def run(self) -> list[AnyStage]:
        # Chains of maps collapse first, so that each chain is then placed as a whole.
        for attempt in (self._chain, self._place):
            for n in sorted(self.stages, reverse=True):
                stage = self.stages[n]
                found = {m: self.stages[m] for m in self.readers[stage.writes[0]]}
                users = {m: user for m, user in found.items() if isinstance(user, Stage)}
                movable = users == found and stage.writes[0] not in self.results
                if movable and isinstance(stage, Stage) and stage.is_plain:
                    self._commit(n, stage, attempt(stage, users))
        stages = self.stages.values()
        return [axes.split_divisions(s) if isinstance(s, Stage) else s for s in stages]

    def _commit(self, n: int, stage: Stage, fused: _Users | None) -> None:
        if fused is None or any(_is_too_long(s.value) for s in fused.values()):
            return
        # A guard that inlining has settled may drop a read, so the readers are taken afresh.
        for m in (n, *fused):
            for buffer in reads(self.stages[m]):
                self.readers[buffer].discard(m)
        del self.stages[n]
        self.stages.update(fused)
        for m, user in fused.items():
            for buffer in reads(user):
                self.readers[buffer].add(m)
        origins = self.flow.origins
        for user in fused.values():
            origins[user.buffer] = origins[stage.buffer] + origins[user.buffer]
            if stage.reduction is not None:
                self.flow.titles[user.buffer] = stage.buffer.name

    def _chain(self, stage: Stage, users: _Users) -> _Users | None:
        if any(s.reduction is not None for s in (stage, *users.values())):
            return None
        alike = all(_size(u) == _size(stage) and not _is_guarded(u) for u in users.values())
        return _inlined(stage, users) if alike or _is_free(stage) else None

    def _place(self, stage: Stage, users: _Users) -> _Users | None:
        if stage.reduction is not None:
            return _with_epilogue(stage, users)
        # Arithmetic, or a reshape that merges axes, is best as the epilogue of a reduction.
        awkward = not _is_free(stage) or any(map(axes.divides, stage.loads))
        return None if awkward and self._can_be_epilogue(stage) else _inlined(stage, users)

    def _can_be_epilogue(self, stage: Stage) -> bool:
        private = (b for b in reads(stage) if len(self.readers[b]) == 1 and b not in self.results)
        sources = (self.stages[self.writer[b]] for b in private if b in self.writer)
        reductions = (s for s in sources if isinstance(s, Stage) and s.reduction is not None)
        return any(_with_epilogue(s, {0: stage}) for s in reductions)


def _with_epilogue(stage: Stage, users: _Users) -> _Users | None:
    """Fuse a reduction with the one map that reads each of its elements once, if there is one."""
    if len(users) != 1 or not stage.is_plain:
        return None
    ((m, user),) = users.items()
    if user.reduction is not None or _is_guarded(user):
        return None
    user = axes.split_divisions(user)
    accesses = _accesses(user, stage.buffer)
    if len(accesses) != 1 or not axes.is_permutation(accesses[0], user.axes):
        return None
    fused = axes.split_divisions(user.inline(stage))
    before, after = contraction(axes.split_divisions(stage)), contraction(fused)
    if before and not (after and after.column.high >= min(before.column.high, _FEWEST_COLUMNS - 1)):
        return None
    return {m: fused} if _is_affine(fused) or not _is_affine(stage) else None


def _inlined(stage: Stage, users: _Users) -> _Users | None:
    """Inline a map into its users, if that repeats no real work and keeps reductions affine."""
    accesses = [(user, load) for user in users.values() for load in _accesses(user, stage.buffer)]
    if accesses and not _is_free(stage):
        if len(accesses) > 1 or not _is_read_once(*accesses[0]):
            return None
        checks = any(isinstance(s, Checked) for s in expr.symbols(stage.value))
        if checks and _size(accesses[0][0]) < _size(stage):
            return None  # an index out of range must fail even if its element is dropped
    fused = {m: user.inline(stage) for m, user in users.items()}
    return None if any(_is_affine(users[m]) and not _is_affine(fused[m]) for m in fused) else fused


def _is_free(stage: Stage) -> bool:
    return isinstance(stage.value, Load | expr.Const) and not expr.children(stage.value)


def _is_guarded(stage: Stage) -> bool:
    return any(isinstance(e, expr.Guard) for e in expr.nodes(stage.value))


def _size(stage: Stage) -> int:
    return ix.upper(ix.product(stage.buffer.shape))


def _accesses(stage: Stage, buffer: Buffer) -> list[Load]:
    return list({load.indices: load for load in stage.loads if load.buffer is buffer}.values())


def _is_read_once(user: Stage, load: Load) -> bool:
    """Return whether a user reads no element twice, so that inlining repeats nothing."""
    inside = user.reduction is not None and load in expr.loads(user.reduction.body)
    grid = user.axes + user.reduce_axes * inside
    points = ix.upper(ix.product(axis.extent for axis in grid))
    fits = (_is_guarded(user) and not inside) or points <= ix.upper(ix.product(load.buffer.shape))
    uses_all_axes = set(grid) <= set(ix.leaves(*load.indices))
    return fits and uses_all_axes and not (inside and contraction(user))


def _is_affine(stage: Stage) -> bool:
    if stage.reduction is None:
        return True
    body = axes.split_divisions(stage).reduction
    assert body is not None
    return not any(axes.divides(load) for load in expr.loads(body))


@dataclass(eq=False)
class _Kernel:
    stages: list[AnyStage] = field(default_factory=list)  # last first

    def accepts(
        self, stage: Stage, writers: dict[Buffer, AnyStage], weights: Collection[Buffer]
    ) -> bool:
        """Return whether a stage that only this kernel reads is best computed inside it."""
        members = [s for s in self.stages if isinstance(s, Stage)]
        if len(members) < len(self.stages) or len(members) >= _MOST_STAGES:
            return False
        users = [s for s in members if stage.buffer in reads(s)]
        if any(sums_groups(stage, user) for user in users):
            return True
        sources = [s for buffer in reads(stage) if isinstance(s := writers.get(buffer), Stage)]
        if any(sums_groups(source, stage) for source in sources):
            return False
        is_heavy = any(_sums_over(s, weights) for s in (stage, *members))
        if any(s.reduction is not None and not reduces_rows(s) for s in members):
            products = [c for s in members if (c := contraction(s))]
            is_heavy |= not products or any(c.has_weights for c in products)
        if is_heavy:  # a kernel with heavy work of its own takes only maps such as padding
            return stage.reduction is None and not any(map(reduces_rows, sources))
        if product := contraction(stage):  # the scores of attention
            first = sum(contraction(s) is not None for s in members) < 2
            return first and not product.has_weights and any(map(reduces_rows, users))
        return stage.reduction is None or reduces_rows(stage)


def _sums_over(stage: Stage, weights: Collection[Buffer]) -> bool:
    loads = expr.loads(stage.reduction) if weights and stage.reduction is not None else ()
    return any(load.buffer in weights for load in loads)


def _group(flow: Dataflow, stages: list[AnyStage]) -> list[list[AnyStage]]:
    writers = {buffer: stage for stage in stages for buffer in stage.writes}
    results = set(flow.results.values())
    weights = {buffer for buffer, value in flow.sources.items() if isinstance(value, WeightInput)}
    readers: defaultdict[Buffer, set[_Kernel]] = defaultdict(set)
    kernels: list[_Kernel] = []
    for stage in reversed(stages):
        kernel, *others = {k for b in stage.writes for k in readers[b]} or {_Kernel()}
        private = kernel.stages and not others and stage.writes[0] not in results
        if not (private and isinstance(stage, Stage) and kernel.accepts(stage, writers, weights)):
            kernel = _Kernel()
            kernels.append(kernel)
        kernel.stages.append(stage)
        for buffer in reads(stage):
            readers[buffer].add(kernel)
    return [kernel.stages[::-1] for kernel in reversed(kernels)]


def _is_too_long(value: Expr) -> bool:
    nested: dict[Expr, int] = {}
    for e in expr.nodes(value):
        is_function = isinstance(e, Op) and e.name in expr.TRANSCENDENTAL
        nested[e] = is_function + max((nested[child] for child in expr.children(e)), default=0)
    return len(nested) > _MOST_NODES or nested[value] > _MOST_NESTED_FUNCTIONS
