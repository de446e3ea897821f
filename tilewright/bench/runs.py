"""Makes the runs that stand for a sample, to compare their results or to time them."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from weakref import WeakSet

import numpy as np

from tilewright.base.deadline import check_deadline
from tilewright.base.dtypes import numpy_type
from tilewright.bench.draws import with_fixed_draws
from tilewright.bench.steps import Feed, new_tokens, sizes_of, split
from tilewright.errors import TilewrightError
from tilewright.runtime.model import (
    Model,
    Tally,
    manifest_of,
    profile,
    repeatable,
    shapes_at,
    tally,
    with_state,
)
from tilewright.runtime.state import State

# So many steps are taken to follow a first run, or one for each of its tokens if that is more.
FEWEST_STEPS = 32
_BEAMS = 4
_warned_of = WeakSet[Model]()
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Run:
    """Holds one run to time."""

    feed: Feed  # the inputs, and the tensors of the state that are not blank
    share: float = 1  # how often it takes place in a usual run, or for each token of a decoder
    beams: int = 1  # so many items of the inputs continue the state's only one

    def profiler(self, model: Model) -> Callable[[], np.ndarray]:
        """Return a call that gives the seconds of each kernel call. It makes the state once."""
        return partial(profile, *self._arguments(model))

    def tally(self, model: Model) -> Tally:
        """Make the run, and return its sizes and how often it makes each kernel call."""
        return tally(*self._arguments(model))

    def caller(self, model: Model) -> Callable[[], object]:
        """Return a call that makes the run, to time as a whole."""
        if self.beams > 1:
            return self.profiler(model)
        return repeatable(with_fixed_draws(model), with_state(model, self.feed))

    def _arguments(self, model: Model) -> tuple[Model, list[np.ndarray | None], State | None]:
        model = with_fixed_draws(model)  # noise may decide sizes
        if (state := _state(model, self.feed)) and self.beams > 1:
            state.select([0] * self.beams)
        return model, [self.feed.get(info.name) for info in model.inputs], state


def played(model: Model, sample: Feed) -> tuple[list[Feed], list[np.ndarray]]:
    """Return the feeds of a sample's runs, and their results.

    A decoder's sample ends in a step, unless the model takes it only as it is.
    """
    try:
        return (feeds := split(model, sample)), results(model, feeds)
    except TilewrightError as error:
        whole = results(model, [sample])
        if model not in _warned_of:
            _warned_of.add(model)
            _log.warning("A sample stays one run, since the model refuses a step of it. %s", error)
        return [sample], whole


def results(model: Model, feeds: Sequence[Feed]) -> list[np.ndarray]:
    """Run feeds on one state. Return the last run's outputs, the state, and the first's.

    A tensor that only the first run writes is given as empty if a later run has read it, since
    that run's outputs show its error.
    """
    check_deadline()
    model, manifest = with_fixed_draws(model), manifest_of(model)
    state = _state(model, feeds[0])
    is_later = len(feeds) > 1 or bool(state and state.length)
    *earlier, last = (model.run(_inputs(model, feed), state) for feed in feeds)
    left = state.arrays() if state else {}
    for info in (*manifest.shared, *(x for x in manifest.carried if x.is_set_once)):
        left |= {info.name: np.zeros(0, numpy_type(info.dtype))} if is_later else {}
    return [*last, *(left[x.name] for x in manifest.state), *next(iter(earlier), ())]


def last_feed(model: Model, feeds: Sequence[Feed]) -> Feed:
    """Return the last of some feeds, with the state that the earlier ones leave."""
    *earlier, last = feeds
    if not (earlier and (state := _state(model, earlier[0]))):
        return last
    for feed in earlier:
        model.run(_inputs(model, feed), state)
    return last | state.arrays()


def completed(model: Model, feed: Feed) -> Feed:
    """Return a feed with all that the model's file takes, as another runtime needs it."""
    manifest, whole = manifest_of(model), with_state(model, feed)
    if merged := manifest.merged:
        sizes = sizes_of(model, whole)
        is_later = sizes[next(iter(manifest.lengths))] > 0
        for info, shape in zip(model.inputs, shapes_at(model, sizes), strict=False):
            if info.name in manifest.optional and info.name not in whole:
                is_set = info.name == merged.flag and is_later == merged.flag_later
                whole[info.name] = np.full(shape, is_set, numpy_type(info.dtype))
    return whole


def whole_feeds(model: Model, sample: Feed) -> list[Feed]:
    """Return a sample as another runtime takes it. For a decoder, its step follows."""
    if not manifest_of(model).caches or len(feeds := played(model, sample)[0]) == 1:
        return [completed(model, sample)]
    try:
        results(model, [sample])
    except TilewrightError:  # it has more tokens than one run takes
        sample = feeds[0]
    return [completed(model, sample), completed(model, last_feed(model, feeds))]


def runs_of(model: Model, feeds: Sequence[Feed]) -> list[Run]:
    """Return the runs of one sample. A step leads, and a single item is also run as a few beams."""
    manifest, last = manifest_of(model), last_feed(model, feeds)
    sizes = sizes_of(model, last) if manifest.caches else {}
    if not any(sizes[name] for name in manifest.lengths) or new_tokens(model, last) != 1:
        return [Run(last)]
    rare = [Run(feed, 1 / max(new_tokens(model, feed), FEWEST_STEPS)) for feed in feeds[:-1][:1]]
    unread = manifest.merged.unread_later if manifest.merged else ()
    step = {name: array for name, array in last.items() if name not in unread}
    if not isinstance(batch := manifest.batch, str) or sizes[batch] > 1:
        return [Run(step), *rare]
    beams = min(_BEAMS, manifest.dims[batch][1])
    batched = (info for info in model.inputs if info.name in step and batch in info.shape)
    copies = {x.name: np.repeat(step[x.name], beams, x.shape.index(batch)) for x in batched}
    return [Run(step, 1 / 2), Run(step | copies, 1 / 2, beams), *rare]


def _state(model: Model, feed: Feed) -> State | None:
    if not (infos := manifest_of(model).state):
        return None
    return model.new_state({info.name: feed[info.name] for info in infos if info.name in feed})


def _inputs(model: Model, feed: Feed) -> Feed:
    names = {info.name for info in manifest_of(model).state}
    return {name: array for name, array in feed.items() if name not in names}
