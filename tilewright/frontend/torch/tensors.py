"""Translates the ATen operators that build, view and cut tensors."""

from collections.abc import Callable, Sequence

import torch

from tilewright.frontend import ranks, selecting
from tilewright.frontend.emitter import dtype_of, rank_of, shape_of
from tilewright.frontend.torch.node import Node, Scalar, array_of, axes_of, dtype_name, translates
from tilewright.ir import index as ix
from tilewright.ir.graph import Constant, Value, Var
from tilewright.ops import elementwise as ew
from tilewright.ops import movement
from tilewright.ops.shapes import require

# Every result is cast to its traced type afterwards, so a conversion has nothing left to do.
translates("alias clone detach lift_fresh_copy _to_copy _local_scalar_dense")(lambda emit, x: x)
translates("prims::convert_element_type")(lambda emit, x, dtype: x)


@translates("copy")
def _copy(emit: Node, x: Value, source: Value, non_blocking: bool = False) -> Value:
    return emit.expand(source, shape_of(x))


@translates("full")
def _full(emit: Node, size: Sequence[Scalar], fill_value: Scalar = 0) -> Value:
    return emit.expand(emit.tensor(fill_value), emit.shape(size))


translates("full_like fill")(lambda emit, x, fill_value: _full(emit, shape_of(x), fill_value))
translates("empty empty_strided empty_permuted")(lambda emit, size, *_: _full(emit, size))
translates("scalar_tensor")(lambda emit, value: emit.tensor(value))
translates("sym_size")(lambda emit, x, dim: shape_of(x)[dim])
translates("sym_numel")(lambda emit, x: ix.product(shape_of(x)))
translates("permute")(lambda emit, x, dims: emit.transpose(x, dims))
translates("unsqueeze")(lambda emit, x, dim: emit.unsqueeze(x, dim))


@translates("arange")
def _arange(emit: Node, start: Scalar, end: Scalar, step: Scalar = 1) -> Value:
    is_real = any(isinstance(emit.example(n), float) for n in range(len(emit.fx.args)))
    kind = "float64" if is_real and emit.dtype != "int64" else "int64"
    values = selecting.progression(emit, *(emit.tensor(x, kind) for x in (start, end, step)))
    if kind == "int64" or "float" in emit.dtype:
        return values
    # For narrower integers, PyTorch takes the length from the real bounds, but truncates the rest.
    first, stride = (emit.tensor(x, "int64") for x in (start, step))
    return emit.map(lambda i, a, k: a + i * k, emit.arange(shape_of(values)[0]), first, stride)


@translates("linspace")
def _linspace(emit: Node, start: float, end: float, steps: int) -> Value:
    dtype = emit.fx.meta["val"].dtype
    return Constant(array_of(torch.linspace(start, end, steps, dtype=dtype, device="cpu")))


@translates("view _unsafe_view")
def _view(emit: Node, x: Value, size: Sequence[Scalar] | torch.dtype) -> Value:
    if isinstance(size, Sequence):
        return emit.reshape(x, emit.shape(size))
    require(size.itemsize == emit.example(0).itemsize, "A view must keep the size of its elements.")
    return emit(ew.reinterpret(x, dtype=dtype_name(size)))


@translates("expand")
def _expand(emit: Node, x: Value, size: Sequence[Scalar], *, implicit: bool = False) -> Value:
    return emit.expand(x, [1 if n == -1 else n for n in emit.shape(size)])


@translates("squeeze")
def _squeeze(emit: Node, x: Value, dim: int | Sequence[int] | None = None) -> Value:
    return ranks.squeezed(emit, x, () if dim == [] else axes_of(x, dim))


@translates("repeat")
def _repeat(emit: Node, x: Value, repeats: Sequence[Scalar]) -> Value:
    x = emit.unsqueeze(x, *range(len(repeats) - rank_of(x)))
    return emit(movement.tile(x, repeats=tuple(emit.shape(repeats))))


@translates("cat")
def _cat(emit: Node, tensors: Sequence[Value], dim: int = 0) -> Value:
    dtype = dtype_name(emit.fx.meta["val"].dtype)
    parts = [x for x in tensors if shape_of(x) != (0,)] or tensors[:1]  # PyTorch skips shape [0]
    return emit.concat([emit.cast(x, dtype) for x in parts], dim)


@translates("slice")
def sliced(
    emit: Node,
    x: Value,
    dim: int = 0,
    start: Scalar | None = None,
    end: Scalar | None = None,
    step: Scalar = 1,
) -> Value:
    first, last = 0 if start is None else start, shape_of(x)[dim] if end is None else end
    bounds = (n if isinstance(n, Var) else emit.dim(n) for n in (first, last, step))
    return selecting.sliced(emit, x, dim, *bounds)


@translates("select")
def _select(emit: Node, x: Value, dim: int, index: Scalar) -> Value:
    if isinstance(index, Value):
        return emit(movement.gather(x, index, axis=dim))
    return emit.pick(x, dim, emit.dim(index))


@translates("split_with_sizes")
def _split(emit: Node, x: Value, split_sizes: Sequence[Scalar], dim: int = 0) -> list[Value]:
    # Bounds alone cannot tell that the last of `chunk`'s sizes is not negative.
    return selecting.parts(emit, x, dim, [ix.maximum(n, 0) for n in emit.shape(split_sizes)])


@translates("flip")
def _flip(emit: Node, x: Value, dims: Sequence[int]) -> Value:
    for d in axes_of(x, dims) if dims else ():
        x = selecting.flipped(emit, x, d)
    return x


@translates("diagonal")
def _diagonal(emit: Node, x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    pair = axes_of(x, (dim1, dim2))
    x = emit.transpose(x, [*(d for d in range(rank_of(x)) if d not in pair), *pair])
    *outer, rows, columns = shape_of(x)
    down, across = max(-offset, 0), max(offset, 0)
    size = ix.maximum(ix.minimum(rows - down, columns - across), 0)
    flat = emit.reshape(x, [*outer, rows * columns])
    steps = (*[1] * len(outer), columns + 1)
    starts = (*[0] * len(outer), down * columns + across)
    return emit(movement.window(flat, starts=starts, shape=(*outer, size), steps=steps))


@translates("unfold")
def _unfold(emit: Node, x: Value, dimension: int, size: int, step: int) -> Value:
    (d,) = axes_of(x, dimension)
    starts = emit.arange((shape_of(x)[d] - size) // step + 1, 0, 2)
    places = emit.map(lambda i, k: i * step + k, starts, emit.arange(size))
    return emit.move_axis(emit(movement.gather(x, places, axis=d)), d + 1, -1)


@translates("as_strided")
def _as_strided(
    emit: Node,
    x: Value,
    size: Sequence[Scalar],
    stride: Sequence[Scalar],
    storage_offset: Scalar | None = None,
) -> Value:
    stored = emit.example(0)
    order = sorted(range(stored.dim()), key=lambda d: -int(stored.stride(d)))
    is_whole = stored.permute(order).is_contiguous() and stored.storage_offset() == 0
    require(is_whole, "Its input is a part of another tensor. Call contiguous() on it first.")
    places = emit.tensor(storage_offset or 0, "int64")
    for d, (n, gap) in enumerate(zip(emit.shape(size), stride, strict=True)):
        args = places, emit.arange(n, d, len(size)), emit.tensor(gap, "int64")
        places = emit.map(lambda place, i, gap: place + i * gap, *args)
    return emit(movement.gather(emit.reshape(emit.transpose(x, order), [-1]), places, axis=0))


def _padding(mode: str) -> Callable[..., Value]:
    def translate(emit: Node, x: Value, pad: Sequence[Scalar], value: Scalar = 0) -> Value:
        amounts = [*emit.shape(pad), *[0] * (2 * rank_of(x) - len(pad))]  # the last axis first
        fill = emit.tensor(value, dtype_of(x))
        return selecting.padded(emit, x, amounts[-2::-2], amounts[::-2], mode, fill)

    return translate


translates("constant_pad_nd")(_padding("constant"))
translates("reflection_pad1d reflection_pad2d reflection_pad3d")(_padding("reflect"))
translates("replication_pad1d replication_pad2d replication_pad3d")(_padding("edge"))
