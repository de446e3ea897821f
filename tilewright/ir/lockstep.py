"""The points of an opaque stage can run in lockstep if they all take the same loops.

A block of points then goes through the body together, one statement at a time, as the lanes of a
vector do. What is the same for all of them is computed once.
"""

from dataclasses import dataclass

from tilewright.ir import expr, loops
from tilewright.ir.expr import Buffer, Expr, IndexValue
from tilewright.ir.index import Axis
from tilewright.ir.loops import Alloc, Body, For, If, Kind, Let, Prefetch, Statement, Store, While


@dataclass(frozen=True)
class Lockstep:
    """A lockstep says what differs between the points along one axis of a body."""

    axis: Axis
    varying: frozenset[Buffer]  # the body's variables of which each point needs its own

    @staticmethod
    def of(body: Body, axis: Axis) -> "Lockstep | None":
        """Return the lockstep along an axis, or None if the points may take different loops."""
        every = list(loops.statements(body))
        own = frozenset(s.buffer for s in every if isinstance(s, Alloc))
        found = Lockstep(axis, frozenset())
        while True:
            apart = tuple(filter(found.differs, every))
            if (varying := own & loops.stored_buffers(apart)) == found.varying:
                break
            found = Lockstep(axis, varying)
        can_be_masked = all(isinstance(s, Store | If | Prefetch) for s in loops.statements(apart))
        has_vectors = any(isinstance(s, For) and s.kind is Kind.VECTOR for s in every)
        return found if can_be_masked and not has_vectors else None

    def differs(self, statement: Statement) -> bool:
        """Return whether a statement differs from point to point, leaving aside its own body."""
        match statement:
            case Store(target, value):
                return self._varies(target, value)
            case Prefetch(target):
                return self._varies(target)
            case For(_, index) | Let(_, index):
                return self._varies(IndexValue(index))
            case If(condition) | While(condition):
                return self._varies(condition)
        return False

    def _varies(self, *roots: Expr) -> bool:
        read = (load.buffer for load in expr.loads(*roots))
        return self.axis in expr.symbols(*roots) or not self.varying.isdisjoint(read)
