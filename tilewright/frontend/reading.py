"""Makes a module return only what its caller reads, by adding plain operators to its outputs.

An output is zeroed at padded positions, and then cut. Later passes find from those operators which
work is no longer needed.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.frontend.dimensions import sizes_in
from tilewright.frontend.emitter import Emitter, like, shape_of
from tilewright.frontend.ranks import shape_constant, shape_name
from tilewright.frontend.tokens import TokenAxis, token_axes
from tilewright.ir import BlockBuilder, Constant, IRModule
from tilewright.ir import index as ix
from tilewright.ir.graph import Reading, Value, Var
from tilewright.ir.index import Dim, Shape
from tilewright.ir.traverse import replay
from tilewright.ops import elementwise as ew
from tilewright.ops import movement
from tilewright.options.cuts import (
    Cut,
    Item,
    parse_cuts,
    read_texts,
    require_mask,
    require_mask_shape,
)

Read = str | Sequence[str] | None


def as_read(module: IRModule, read: Read, padding: str | None) -> IRModule:
    """Return the module with the outputs that `read` names, zeroed where `padding` is 0."""
    if not (texts := read_texts(read)) and padding is None:
        return module
    main, builder = module.main, BlockBuilder(module)
    tied, inputs = {tie.output for tie in module.state}, {p.name: p for p in main.params}
    with builder.function("main", main.params, main.device):
        emit = Emitter(builder)
        results = builder.fields(replay(builder, main.body, lambda *_: None, {}))
        outputs = dict(zip(main.output_names, results, strict=True))
        # In a session, outputs whose ranks depend on the run are flat, and come with their shapes.
        shapes = {n: outputs.pop(shape_name(n)) for n in [*outputs] if shape_name(n) in outputs}
        flat = {name for name, shape in shapes.items() if not _is_shape_of(shape, outputs[name])}
        cuts = parse_cuts(texts, outputs)
        outputs = {n: x for n, x in outputs.items() if n in cuts or n in tied or not cuts}
        builder.origin = ()
        reading = Reading(cuts)
        if padding is not None:
            require_mask(padding, inputs)
            require_mask_shape(padding, shape_of(mask := inputs[padding]))
            own = {name: x for name, x in outputs.items() if name not in tied | flat}
            found = [(n, shape_of(own[n]), axis) for n, axis in token_axes(module, mask, own)]
            reading = Reading(cuts, partial(_positions, main.params, padding, found, cuts))
            for name, _, axis in found:
                outputs[name] = _zeroed(emit, outputs[name], mask, axis)
        for name, cut in ((name, cut) for name, cut in cuts.items() if cut.items):
            if name in tied | flat:
                why = "is tied to a state" if name in tied else "has a rank that depends on the run"
                raise TilewrightError(f"The output {name!r} {why}. Read it whole, with no indices.")
            outputs[name] = _cut(emit, outputs[name], cut)
        for name in [name for name in outputs if name in shapes]:
            shape = shapes[name] if name in flat else shape_constant(outputs[name])
            outputs[shape_name(name)] = shape
        builder.output(list(outputs.values()), list(outputs))
    if defaults := module.defaults:
        defaults = replace(defaults, reimport=partial(_again, defaults.reimport, texts, padding))
    source = module.source and replace(module.source, read=texts, padding=padding)
    module = replace(module, functions=builder.module().functions, source=source, defaults=defaults)
    return replace(module, padding=padding, reading=reading)


def _again(
    reimport: Callable[[Mapping[str, Sequence[int]]], IRModule],
    read: Read,
    padding: str | None,
    shapes: Mapping[str, Sequence[int]],
) -> IRModule:
    return as_read(reimport(shapes), read, padding)


def _is_shape_of(shape: Value, x: Value) -> bool:
    return isinstance(shape, Constant) and tuple(shape.data.tolist()) == shape_of(x)


def _zeroed(emit: Emitter, x: Value, mask: Value, along: TokenAxis) -> Value:
    (rows, columns), shape = shape_of(mask), shape_of(x)
    batch, tokens = 1 if along.batch is None else shape[along.batch], shape[along.axis]
    is_token = emit.cast(mask, "bool")
    if (batch, along.start + tokens) == (rows, columns):
        is_token = is_token if along.start == 0 else emit.slice(is_token, 1, along.start, tokens)
    else:  # the sizes have other names, so only the run can tell that the mask covers this axis
        steps = ix.minimum(rows - 1, 1), 1
        window = partial(movement.window, starts=(0, along.start), shape=(batch, tokens))
        covers = emit(ew.equal(emit.number(along.start + tokens), emit.number(columns)))
        is_token = emit(ew.where(covers, emit(window(is_token, steps=steps)), like(1, is_token)))
    if along.batch is not None and along.batch > along.axis:
        is_token = emit.transpose(is_token, (1, 0))
    spread = [n if d in (along.batch, along.axis) else 1 for d, n in enumerate(shape)]
    return emit(ew.where(emit.reshape(is_token, spread), x, like(0, x)))


def _positions(
    params: Sequence[Var],
    padding: str,
    found: Sequence[tuple[str, Shape, TokenAxis]],
    cuts: Mapping[str, Cut],
    feed: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """Return booleans that broadcast to each zeroed output, and are true where it is read."""
    sizes, positions = sizes_in(params, feed), dict[str, np.ndarray]()
    for name, shape, along in found:
        start, tokens = (ix.substitute(n, sizes) for n in (along.start, shape[along.axis]))
        if not isinstance(start, int):
            continue
        is_read = feed[padding][:, start:] != 0
        if isinstance(tokens, int) and tokens != is_read.shape[1]:
            continue
        axes = [along.axis] if along.batch is None else [along.batch, along.axis]
        is_read = is_read.reshape(is_read.shape[-len(axes) :] + (1,) * (len(shape) - len(axes)))
        is_read = np.moveaxis(is_read, range(len(axes)), axes)
        if name in cuts:  # an axis along which it is broadcast keeps its one element, or is dropped
            items = cuts[name].by_axis(list(map(ix.upper, shape)))
            spread = [slice(None) if isinstance(item, slice) else 0 for item in items]
            is_read = is_read[tuple((items if d in axes else spread)[d] for d in range(len(shape)))]
        positions[name] = is_read & positions.get(name, True)
    return positions


def _cut(emit: Emitter, x: Value, cut: Cut) -> Value:
    items = cut.by_axis([ix.upper(n) for n in shape_of(x)])
    for axis, item in reversed(list(enumerate(items))):
        x = _indexed(emit, x, axis, item)
    return x


def _indexed(emit: Emitter, x: Value, axis: int, item: Item) -> Value:
    """Index one axis as NumPy does, which clips a backward slice's start otherwise than ONNX."""
    if isinstance(item, int):
        return emit.pick(x, axis, item)
    n, step = shape_of(x)[axis], item.step or 1
    low, high = (0, n) if step > 0 else (-1, n - 1)

    def clipped(bound: int | None, default: Dim) -> Dim:
        if bound is None:
            return default
        return ix.maximum(n + bound, low) if bound < 0 else ix.minimum(bound, high)

    first = clipped(item.start, low if step > 0 else high)
    last = clipped(item.stop, high if step > 0 else low)
    step = max(min(step, ix.upper(n) + 1), -ix.upper(n) - 1)
    size = ix.maximum(ix.ceil_div(last - first if step > 0 else first - last, abs(step)), 0)
    if (first, size, step) == (0, n, 1):
        return x
    return emit.slice(x, axis, first, size, step if ix.upper(size) > 1 else 1)
