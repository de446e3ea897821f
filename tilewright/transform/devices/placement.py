"""This module turns a user's placements, by node name or operator type, into pins."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilewright.errors import TilewrightError, nearest
from tilewright.ir import IRModule
from tilewright.ir.traverse import bindings, graph_functions
from tilewright.ir.types import HOST, VirtualDevice
from tilewright.options.settings import EVERYTHING_ELSE, Settings
from tilewright.transform.devices.domains import Pin


def device_named(name: str, settings: Settings) -> VirtualDevice:
    own = settings.accelerator
    return VirtualDevice(own.device, 0, own.cpu) if own and name != HOST.kind else HOST


def default_device(settings: Settings) -> VirtualDevice:
    return device_named(dict(settings.place).get(EVERYTHING_ELSE, "accelerator"), settings)


def node_pins(module: IRModule, settings: Settings) -> Mapping[str, Sequence[Pin]]:
    """Return the pins of each node. They do not spread, so copies are made around the node."""
    wanted = [(key, name) for key, name in settings.place if key != EVERYTHING_ELSE]
    bodies = [function.body for function in graph_functions(module).values()] if wanted else []
    nodes = {name: "" for body in bodies for b in bindings(body) for name in b.origin}
    nodes |= module.operators
    pins: defaultdict[str, list[Pin]] = defaultdict(list)
    for key, device in wanted:
        named = [n for n, operator in nodes.items() if key == n or key.lower() == operator.lower()]
        if not named:
            raise TilewrightError(
                f"The model has no node or operator type {key!r} to place."
                f"{nearest(key, {*nodes, *nodes.values()})} `tilewright tasks` lists its nodes."
            )
        for name in named:
            reason = f"{key}={device}, at {name!r}"
            pins[name].append(Pin(device_named(device, settings), reason, spreads=False))
    return pins
