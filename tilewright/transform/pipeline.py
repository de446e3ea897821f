"""The passes, in order, from an imported model to a graph of fused kernels."""

from collections.abc import Callable

from tilewright.errors import TilewrightError
from tilewright.ir import IRModule, verify
from tilewright.transform.canonical import canonicalize
from tilewright.transform.channels_last import channels_last
from tilewright.transform.dead_code import remove_dead_code
from tilewright.transform.exact_logits import keep_logits_exact
from tilewright.transform.fold_batch_norm import fold_batch_norm
from tilewright.transform.fold_constants import fold_constants
from tilewright.transform.fuse import fuse
from tilewright.transform.inline_functions import inline_functions
from tilewright.transform.legalize import legalize
from tilewright.transform.merge_matmuls import merge_matmuls
from tilewright.transform.pair_integers import pair_integers
from tilewright.transform.reciprocals import use_reciprocals
from tilewright.transform.repeated_code import remove_repeated_code
from tilewright.transform.simplify import simplify

PASSES: tuple[Callable[[IRModule], IRModule], ...] = (
    inline_functions,
    fold_constants,
    canonicalize,
    simplify,
    remove_repeated_code,
    remove_dead_code,
    fold_batch_norm,
    use_reciprocals,
    merge_matmuls,
    pair_integers,
    remove_repeated_code,
    remove_dead_code,
    legalize,
    channels_last,
    fuse,
    remove_dead_code,
    keep_logits_exact,
)


def optimize(module: IRModule) -> IRModule:
    if not isinstance(module, IRModule):
        raise TilewrightError(f"{module!r:.60} is not an IRModule. Import it with from_onnx first.")
    verify(module)
    for run in PASSES:
        module = run(module)
    return module
