"""The IR has two levels: graphs of whole tensors, and the kernels that they call.

The names listed here are public. The modules beneath them are private.
"""

from tilewright.ir import te
from tilewright.ir.builder import BlockBuilder
from tilewright.ir.evaluator import evaluate
from tilewright.ir.graph import Constant, IRModule, Var, call_tir, device_copy, on_device
from tilewright.ir.index import Symbol
from tilewright.ir.prim import PrimFunc
from tilewright.ir.printer import structural_hash
from tilewright.ir.traverse import device_map
from tilewright.ir.types import TensorType, VirtualDevice
from tilewright.ir.verifier import verify

__all__ = [
    "BlockBuilder",
    "Constant",
    "IRModule",
    "PrimFunc",
    "Symbol",
    "TensorType",
    "Var",
    "VirtualDevice",
    "call_tir",
    "device_copy",
    "device_map",
    "evaluate",
    "on_device",
    "structural_hash",
    "te",
    "verify",
]
