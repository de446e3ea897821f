"""Gives gradients to a graph without side effects. The backward pass runs it again in PyTorch.

The forward pass thus uses the kernels of inference, and costs no more if `backward` is not called.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.torch_backend.packing import is_weight, may_pack


def with_gradients(
    run: Callable[[], Sequence[Any]],
    graph: Callable[..., Sequence[Any]],
    args: Sequence[Any],
    differentiable: Sequence[bool],
) -> Sequence[Any]:
    """Return what `run` gives, with the gradients that `graph(*args)` would have."""
    tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
    others = {n: x for n, x in enumerate(args) if n not in tensors}
    places, grad_mode = list(tensors), torch.is_grad_enabled()
    kind = "cuda" if any(x.is_cuda for x in tensors.values()) else "cpu"
    autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def again(saved: Sequence[torch.Tensor]) -> Sequence[Any]:
        given = others | dict(zip(places, saved, strict=True))
        with torch.set_grad_enabled(grad_mode), torch.autocast(kind, *autocast, False):
            return graph(*map(given.get, sorted(given)))

    with torch.enable_grad():
        # Copies, because eager mode lets the caller overwrite what no gradient depends on.
        kept = [x if is_weight(x) and may_pack(x) else x.clone() for x in tensors.values()]
        results: Sequence[Any] = _Recomputed.apply(run, again, differentiable, *kept)
    return results


class _Recomputed(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, run: Any, again: Any, differentiable: Sequence[bool], *tensors: torch.Tensor
    ) -> tuple[Any, ...]:
        ctx.again = again
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        results = tuple(run())
        pairs = zip(results, differentiable, strict=True)
        ctx.mark_non_differentiable(*(y for y, has in pairs if torch.is_tensor(y) and not has))
        return results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[Any, ...]:
        with torch.enable_grad():  # views, so that the tensors' own hooks are not called twice
            tensors = [x.view_as(x) for x in ctx.saved_tensors]
        pairs = zip(ctx.again(tensors), gradients, strict=True)
        given = [(y, g) for y, g in pairs if g is not None and y.requires_grad]
        found = torch.autograd.grad(
            [y for y, _ in given],
            [x for x in tensors if x.requires_grad],
            [g for _, g in given],
            allow_unused=True,
            create_graph=torch.is_grad_enabled(),
        )
        each = iter(found)
        return None, None, None, *(next(each) if x.requires_grad else None for x in tensors)
