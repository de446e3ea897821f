from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from tilewright.codegen.arena import LiveRange, plan_arena


@given(st.lists(st.tuples(st.integers(0, 999), st.integers(0, 9), st.integers(0, 4)), max_size=20))
def test_tensors_that_are_alive_together_never_overlap(entries):
    ranges = {
        n: LiveRange(size, first, first + span) for n, (size, first, span) in enumerate(entries)
    }
    offsets, total = plan_arena(ranges)
    spans = {n: set(range(offsets[n], offsets[n] + life.size)) for n, life in ranges.items()}
    assert all(
        offsets[n] % 64 == 0 and offsets[n] + life.size <= total for n, life in ranges.items()
    )
    for a, b in combinations(ranges, 2):
        if ranges[a].first <= ranges[b].last and ranges[b].first <= ranges[a].last:
            assert not spans[a] & spans[b]


def test_a_chain_needs_room_for_two_tensors():
    assert plan_arena({n: LiveRange(640, n, n + 1) for n in range(50)})[1] == 1280
