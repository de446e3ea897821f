"""A domain is a set of values that must share a device, with the pins that say which device."""

from __future__ import annotations

from dataclasses import dataclass, field

from tilewright.errors import TilewrightError
from tilewright.ir.types import ANY_DEVICE, VirtualDevice


@dataclass(frozen=True)
class Pin:
    device: VirtualDevice
    reason: str  # for error messages
    spreads: bool = True  # whether the pin also draws in this value's producers and readers


@dataclass(eq=False)
class Domain:
    """A domain is a node of a union-find forest. Only a root's fields count."""

    fallback: VirtualDevice = ANY_DEVICE  # the enclosing scope's device, used where no pin decides
    _pins: dict[VirtualDevice, str] = field(default_factory=dict)
    _device: VirtualDevice = ANY_DEVICE
    _spreads: bool = True
    _parent: Domain | None = None

    @property
    def device(self) -> VirtualDevice:
        return self._root()._device

    def settled(self, default: VirtualDevice) -> VirtualDevice:
        root = self._root()
        return root._device.filled(root.fallback).filled(default)

    def pin(self, pin: Pin) -> None:
        root = self._root()
        for device, reason in root._pins.items():
            if not device.admits(pin.device):
                raise TilewrightError(
                    f"A value cannot be on both {device} ({reason}) and {pin.device} "
                    f"({pin.reason}). Drop one of these pins, or move the value with device_copy."
                )
        root._pins.setdefault(pin.device, pin.reason)
        root._device = root._device.unify(pin.device)
        root._spreads &= pin.spreads

    def join(self, other: Domain) -> None:
        """Merge two domains that must share a device. Raise an error if their pins conflict."""
        ours, theirs = self._root(), other._root()
        if ours is not theirs:
            for device, reason in theirs._pins.items():
                ours.pin(Pin(device, reason, theirs._spreads))
            ours.fallback, theirs._parent = ours.fallback.filled(theirs.fallback), ours

    def attract(self, other: Domain) -> None:
        """Merge a value's domain with its reader's if their pins allow. Else it gets copied."""
        ours, theirs = self._root(), other._root()
        agree = ours.settled(ANY_DEVICE).admits(theirs.settled(ANY_DEVICE))
        if ours._spreads and theirs._spreads and agree:
            ours.join(theirs)

    def _root(self) -> Domain:
        node = self
        while node._parent:
            node._parent = node._parent._parent or node._parent
            node = node._parent
        return node
