"""Lets a tensor take over the memory of another that is no longer needed.

This is the coalescing of a register allocator. A copy whose two ends are never needed with
different contents goes away, and a kernel that starts from a copy of an input updates it in place.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product

from tilewright.codegen.instructions import (
    Copy,
    Draw,
    Instruction,
    Jump,
    Label,
    Launch,
    Tensor,
    touched,
)
from tilewright.ir import index as ix
from tilewright.ir.graph import Constant, Var, device_of, tensor_type
from tilewright.ir.index import Dim, Symbol

_Pair = tuple[Tensor, Tensor]  # a source and a target


def share_memory(
    instructions: Sequence[Instruction],
    given: Collection[Tensor],
    outputs: Collection[Tensor],
    free: Collection[Symbol],
) -> tuple[list[Instruction], dict[Tensor, Tensor]]:
    """Return the instructions that are still needed, and the owner of each shared memory.

    The `given` tensors are the caller's, and stay apart. The `free` sizes are known before a run.
    """
    depths = _loop_depths(instructions)
    inner_first = sorted(range(len(instructions)), key=lambda n: -depths[n])
    pairs = [
        pair
        for pair in filter(None, (_pair(instructions[n]) for n in inner_first))
        if not any(isinstance(tensor, Constant) or tensor in given for tensor in pair)
        and _room(pair[0], free) == _room(pair[1], free)
    ]
    groups = {tensor: {tensor} for pair in pairs for tensor in pair}
    conflicts: defaultdict[Tensor, set[Tensor]] = defaultdict(set)
    for a, b in _conflicts(instructions, set(groups), set(outputs)):
        conflicts[a].add(b)
        conflicts[b].add(a)
    owners: dict[Tensor, Tensor] = {}
    for source, target in pairs:
        if all(conflicts[tensor].isdisjoint(groups[target]) for tensor in groups[source]):
            merged = groups[source] | groups[target]
            groups |= dict.fromkeys(merged, merged)
            owners |= dict.fromkeys(merged, next((t for t in merged if t in outputs), source))

    def is_needless(s: Instruction) -> bool:
        is_whole_copy = isinstance(s, Copy) and s.at == 0
        return is_whole_copy and len({owners.get(tensor, tensor) for tensor in touched(s)}) == 1

    return [s for s in instructions if not is_needless(s)], owners


def overwritable(
    instructions: Sequence[Instruction], owners: Mapping[Tensor, Tensor], pairs: Collection[_Pair]
) -> list[_Pair]:
    """Return those pairs of an input and an output to which a caller may give one address."""
    outputs = {output for _, output in pairs}
    among = {tensor for tensor, owner in owners.items() if owner in outputs}.union(*pairs)
    found = _conflicts(instructions, among, set()) if pairs else ()
    clashes = {(needed, owners.get(written, written)) for written, needed in found}
    return [pair for pair in pairs if pair not in clashes and pair[0].type == pair[1].type]


def _pair(instruction: Instruction) -> _Pair | None:
    """Return the two tensors for which an instruction would rather have one place."""
    match instruction:
        case Copy(source, target, 0):
            return source, target
        case Launch(reused=Var() as source, outputs=[target]):
            return source, target
    return None


def _room(tensor: Tensor, free: Collection[Symbol]) -> tuple[str, Dim | None]:
    """Return a tensor's device and bytes. If a run finds its size, its memory can take any."""
    size = tensor_type(tensor).nbytes
    return device_of(tensor), size if all(s in free for s in ix.leaves(size)) else None


def _loop_depths(instructions: Sequence[Instruction]) -> list[int]:
    depths, labels = [0] * len(instructions), dict[Label, int]()
    for n, instruction in enumerate(instructions):
        if isinstance(instruction, Label):
            labels[instruction] = n
        elif isinstance(instruction, Jump) and (top := labels.get(instruction.to)) is not None:
            depths[top:n] = (depth + 1 for depth in depths[top:n])
    return depths


def _conflicts(
    instructions: Sequence[Instruction], among: set[Tensor], outputs: set[Tensor]
) -> Iterator[_Pair]:
    """Yield the pairs of tensors of which one is written while the other is needed."""
    yield from ((a, b) for a, b in product(outputs & among, repeat=2) if a is not b)
    for instruction, live in _live_after(instructions, among, outputs):
        read, written = _reads(instruction), _writes(instruction)
        pair = _pair(instruction)
        if pair and (not isinstance(instruction, Launch) or instruction.only_copies):
            # Both ends hold the same afterwards, so the source may still be needed.
            needed = live - {pair[0]}
        else:
            if pair:  # the kernel may overwrite that input, unless it has it twice
                read.remove(pair[0])
            needed = live | among.intersection((*read, *written))
        yield from ((a, b) for a, b in product(among.intersection(written), needed) if a is not b)


def _live_after(
    instructions: Sequence[Instruction], among: set[Tensor], outputs: set[Tensor]
) -> list[tuple[Instruction, set[Tensor]]]:
    """Return each instruction, from the last on, with the tensors that are needed after it."""
    at_labels: dict[Label, set[Tensor]] = {}
    while True:
        before, live, found = dict(at_labels), outputs & among, []
        for instruction in reversed(instructions):
            if isinstance(instruction, Label):
                at_labels[instruction] = live
            elif isinstance(instruction, Jump):
                there = at_labels.get(instruction.to, set())
                live = there if instruction.unless is None else live | there
            found.append((instruction, live))
            live = live.difference(_writes(instruction)) | among.intersection(_reads(instruction))
        if at_labels == before:
            return found


def _writes(instruction: Instruction) -> list[Tensor]:
    match instruction:
        case Launch():
            return list(instruction.outputs)
        case Copy(target=target) | Draw(target=target):
            return [target]
    return []


def _reads(instruction: Instruction) -> list[Tensor]:
    """Return what an instruction reads. A copy to an offset keeps, and so reads, its target."""
    is_partial = isinstance(instruction, Copy) and instruction.at != 0
    return [t for t in touched(instruction) if is_partial or t not in _writes(instruction)]
