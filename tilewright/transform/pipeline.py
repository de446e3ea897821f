"""The pipeline lists the passes, in order, from an imported model to a graph of fused kernels."""

from collections.abc import Callable, Mapping, Sequence

from tilewright.errors import TilewrightError
from tilewright.ir import IRModule, verify
from tilewright.options.settings import Settings
from tilewright.transform.demand.branches import sink_into_branches
from tilewright.transform.demand.unread import skip_unread
from tilewright.transform.devices.domains import Pin
from tilewright.transform.devices.placement import default_device, node_pins
from tilewright.transform.devices.plan_devices import Obstacle, mentions_devices, plan_devices
from tilewright.transform.graph.canonical import canonicalize
from tilewright.transform.graph.dead_code import remove_dead_code
from tilewright.transform.graph.fold_batch_norm import fold_batch_norm
from tilewright.transform.graph.fold_constants import fold_constants
from tilewright.transform.graph.inline_functions import inline_functions
from tilewright.transform.graph.merge_matmuls import merge_matmuls
from tilewright.transform.graph.parallel_scans import scan_in_parallel
from tilewright.transform.graph.phases import settle_phases
from tilewright.transform.graph.reciprocals import use_reciprocals
from tilewright.transform.graph.repeated_code import remove_repeated_code
from tilewright.transform.graph.simplify import simplify
from tilewright.transform.graph.updates import update_in_place
from tilewright.transform.kernels.channels_last import channels_last
from tilewright.transform.kernels.early_checks import check_sizes_early
from tilewright.transform.kernels.exact_logits import keep_logits_exact
from tilewright.transform.kernels.fuse import fuse
from tilewright.transform.kernels.late_kernels import delay_kernels
from tilewright.transform.kernels.late_updates import delay_updates
from tilewright.transform.kernels.legalize import legalize
from tilewright.transform.kernels.widen_rows import widen_rows
from tilewright.transform.quantization.exact_halves import store_exact_halves
from tilewright.transform.quantization.late_decoding import decode_late
from tilewright.transform.quantization.matching import read_codes
from tilewright.transform.quantization.scales import fold_scales, scales_as_data
from tilewright.transform.quantization.shared_tables import share_tables
from tilewright.transform.state.beams import share_among_beams
from tilewright.transform.state.in_place import write_in_place

Pass = Callable[[IRModule], IRModule]

ON_OPERATORS: tuple[Pass, ...] = (
    write_in_place,
    inline_functions,
    decode_late,
    read_codes,
    remove_dead_code,
    fold_constants,
    canonicalize,
    settle_phases,
    simplify,
    remove_repeated_code,
    remove_dead_code,
    fold_batch_norm,
    use_reciprocals,
    merge_matmuls,
    fold_scales,
    remove_repeated_code,
    remove_dead_code,
)
# Layers get their precision before these passes, and devices are planned after them.
TO_KERNELS: tuple[Pass, ...] = (
    scales_as_data,
    store_exact_halves,
    share_tables,
    legalize,
    delay_kernels,
    check_sizes_early,
)
# The analysis of demand follows these passes.
ON_KERNELS: tuple[Pass, ...] = (channels_last, fuse, remove_dead_code, widen_rows)
_MERGE_NODES = (decode_late, canonicalize, simplify, fold_batch_norm, merge_matmuls, fold_scales)


def optimize_operators(module: IRModule, settings: Settings) -> IRModule:
    if not isinstance(module, IRModule):
        raise TilewrightError(f"{module!r:.60} is not an IRModule. Import it with from_onnx first.")
    verify(module)
    # Nodes that are pinned to different devices must not become one.
    is_split = (
        len({pin.device for each in node_pins(module, settings).values() for pin in each}) > 1
    )
    for run in ON_OPERATORS:
        module = module if is_split and run in _MERGE_NODES else run(module)
    return module


def optimize_kernels(
    module: IRModule, pins: Mapping[str, Sequence[Pin]], settings: Settings, obstacle: Obstacle
) -> IRModule:
    if settings.accelerator and any(tie.axis is not None for tie in module.state):
        raise TilewrightError("A cache is kept in place only on a CPU. Leave out --state.")
    module = scan_in_parallel(module) if settings.accelerator else update_in_place(module)
    for run in TO_KERNELS:
        module = run(module)
    if settings.accelerator or mentions_devices(module):
        module = plan_devices(module, default_device(settings), pins, obstacle)
    for run in ON_KERNELS:
        module = run(module)
    module = share_among_beams(skip_unread(sink_into_branches(module), settings))
    return delay_updates(keep_logits_exact(module))
