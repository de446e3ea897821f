"""Defines `IOBinding`, by which a caller gives a session the memory of its inputs and outputs."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.errors import TilewrightError
from tilewright.runtime.native import addresses, overlapping
from tilewright.session.runner import CallerError, Runner
from tilewright.session.values import OrtValue, array_at, array_of, is_value, require_cpu


class IOBinding:
    """Holds the inputs and outputs of `run_with_iobinding`. It serves one run at a time.

    It copies nothing, so a run sees any change to bound memory. Memory that is bound by its address
    must outlive the runs.
    """

    def __init__(self, session: Any) -> None:
        if not isinstance(runner := getattr(session, "_runner", None), Runner):
            raise TilewrightError(
                f"The session is a {type(session).__name__}, which is not Tilewright's. Get its "
                "binding from session.io_binding()."
            )
        self._runner = runner
        self._inputs: dict[str, np.ndarray] = {}
        self._outputs: dict[str, np.ndarray | None] = {}  # None where a run allocates it
        self._results: dict[str, np.ndarray] = {}

    def bind_cpu_input(self, name: str, arr_on_cpu: np.ndarray) -> None:
        self._runner.require_input(name)
        self._inputs[name] = array_of(arr_on_cpu)

    def bind_input(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Sequence[int],
        buffer_ptr: int,
    ) -> None:
        require_cpu(device_type)
        self.bind_cpu_input(name, array_at(buffer_ptr, element_type, shape))

    def bind_ortvalue_input(self, name: str, ortvalue: Any) -> None:
        self.bind_cpu_input(name, ortvalue)

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Sequence[int] | None = None,
        buffer_ptr: int | None = None,
    ) -> None:
        """Bind an output to the memory at `buffer_ptr`. Without that, each run allocates it."""
        require_cpu(device_type)
        self._runner.require_output(name)
        is_given = buffer_ptr is not None
        self._outputs[name] = array_at(buffer_ptr or 0, element_type, shape) if is_given else None

    def bind_ortvalue_output(self, name: str, ortvalue: Any) -> None:
        self._runner.require_output(name)
        if not is_value(ortvalue) or not (array := array_of(ortvalue)).flags.writeable:
            raise TilewrightError(f"The output {name!r} needs an OrtValue that can be written to.")
        self._outputs[name] = array

    def get_outputs(self) -> list[OrtValue]:
        """Return the last run's outputs, in the order in which they were bound."""
        return list(map(OrtValue, self._arrays()))

    def copy_outputs_to_cpu(self) -> list[np.ndarray]:
        return [array.copy() for array in self._arrays()]

    def clear_binding_inputs(self) -> None:
        self._inputs = {}

    def clear_binding_outputs(self) -> None:
        self._outputs, self._results = {}, {}

    def synchronize_inputs(self) -> None:
        """Do nothing, since no device has work in progress."""

    synchronize_outputs = synchronize_inputs

    def _arrays(self) -> list[np.ndarray]:
        found = {n: self._results.get(n) if x is None else x for n, x in self._outputs.items()}
        for name in (name for name, array in found.items() if array is None):
            raise TilewrightError(f"The output {name!r} has no value yet. Run the binding first.")
        return [array for array in found.values() if array is not None]


def run_bound(runner: Runner, binding: IOBinding) -> None:
    """Run on a binding's inputs, and leave the outputs in it."""
    if not isinstance(binding, IOBinding) or binding._runner is not runner:
        raise CallerError("The binding is not this session's. Get one from session.io_binding().")
    if not binding._outputs:
        raise CallerError("The binding has no outputs. Bind at least one with bind_output.")
    bound = {name: array for name, array in binding._outputs.items() if array is not None}
    names, direct = list(binding._outputs), _apart(bound, binding._inputs.values())
    results = dict(zip(names, runner.run(names, binding._inputs, direct), strict=True))
    for name, array in bound.items():
        if (result := results[name]).shape != array.shape or result.dtype != array.dtype:
            raise CallerError(
                f"The output {name!r} is {result.dtype} {list(result.shape)}, but is bound to "
                f"{array.dtype} {list(array.shape)}. Bind memory of its type and shape, or bind it "
                "with no buffer_ptr."
            )
    for name, array in bound.items():
        if not np.may_share_memory(array, result := results.pop(name)):
            array[...] = result
    binding._results = results


def _apart(
    outputs: Mapping[str, np.ndarray], inputs: Iterable[np.ndarray]
) -> dict[str, np.ndarray]:
    """Return the outputs that kernels may write directly: the aligned ones that overlap nothing."""
    # A run reads an input that is not dense from a copy.
    arrays = [*outputs.values(), *(x for x in inputs if x.flags.c_contiguous)]
    shared = overlapping(zip(addresses(arrays), (x.nbytes for x in arrays), strict=True))
    apart = (pair for n, pair in enumerate(outputs.items()) if n not in shared)
    return {name: array for name, array in apart if array.flags.carray}
