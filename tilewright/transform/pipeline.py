"""The passes, in order, from an imported model to a graph of fused kernels."""

from collections.abc import Callable

from tilewright.errors import TilewrightError
from tilewright.ir import IRModule, verify
from tilewright.settings import Settings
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
from tilewright.transform.placement import default_device, node_pins
from tilewright.transform.plan_devices import mentions_devices, plan_devices
from tilewright.transform.reciprocals import use_reciprocals
from tilewright.transform.repeated_code import remove_repeated_code
from tilewright.transform.simplify import simplify

Pass = Callable[[IRModule], IRModule]

ON_OPERATORS: tuple[Pass, ...] = (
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
)
# Devices are planned between these two.
ON_KERNELS: tuple[Pass, ...] = (channels_last, fuse, remove_dead_code, keep_logits_exact)
_MERGE_NODES = (canonicalize, simplify, fold_batch_norm, merge_matmuls)


def optimize(module: IRModule, settings: Settings | None = None) -> IRModule:
    if not isinstance(module, IRModule):
        raise TilewrightError(f"{module!r:.60} is not an IRModule. Import it with from_onnx first.")
    verify(module)
    settings = settings or Settings.of()
    pins = node_pins(module, settings)
    # Nodes that are pinned to different devices must not become one.
    is_split = len({pin.device for each in pins.values() for pin in each}) > 1
    for run in ON_OPERATORS:
        module = module if is_split and run in _MERGE_NODES else run(module)
    if settings.gpu or mentions_devices(module):
        module = plan_devices(module, default_device(settings), pins)
    for run in ON_KERNELS:
        module = run(module)
    return module
