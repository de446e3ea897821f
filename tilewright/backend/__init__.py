"""A back end holds what differs by device: rules, code generation and timing."""

from tilewright.backend.cpu import CpuBackend
from tilewright.backend.cuda import CudaBackend
from tilewright.backend.interface import Backend
from tilewright.options.settings import Settings

__all__ = ["Backend", "backends_for"]

_BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "cuda": CudaBackend}


def backends_for(settings: Settings) -> dict[str, Backend]:
    """Return the back end of each kind of device that the settings name, the host's first."""
    return {own.target.device: _BACKENDS[own.target.device](own) for own in settings.by_device}
