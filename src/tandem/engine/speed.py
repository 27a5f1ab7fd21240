"""Where a spread model's weights are, and the speed that measured bandwidths predict for it."""

from collections.abc import Sequence
from typing import NamedTuple

from tandem.backends.capabilities import BackendKind
from tandem.backends.choose import Device
from tandem.backends.host_experts import PULL_SPEED, HostExperts
from tandem.engine.memory import Resident
from tandem.units import format_amount, format_number

_NODE_SECONDS = 4e-6


class Placed(NamedTuple):
    device: str
    size: int
    seconds: float
    """That it adds to each token of one request, at a short context."""

    @classmethod
    def of(cls, name: str, resident: Resident, kind: BackendKind, bandwidth: float) -> "Placed":
        reading = resident.costs(kind).read_bytes(1) / bandwidth
        seconds = reading + _NODE_SECONDS * len(resident.graph.nodes)
        return cls(name, int(resident.weight_bytes(kind)), seconds)


def with_host(
    device: Device, bandwidth: float, resident: Resident, host: HostExperts
) -> list[Placed]:
    """As if experts were picked evenly, which is the worst case."""
    missing, node = float((host.residency.slots < 0).mean()), next(iter(host.layers))
    read = host.memory.size * node.routing.top_k / len(node.up)
    seconds = missing * read / (host.bandwidth + PULL_SPEED * host.link_bandwidth)
    beyond = max(seconds - read / bandwidth, 0)  # The two work at the same time.
    own = Placed.of(device.name, resident, device.kind, bandwidth)
    return [own, Placed("host", host.memory.size, beyond)]


def describe(placed: Sequence[Placed]) -> list[str]:
    sizes = ", ".join(f"{format_amount(size, 'B')} on {device}" for device, size, _ in placed)
    seconds = sum(part.seconds for part in placed)
    return (
        [sizes, f"predicted: {format_number(1 / seconds)} tokens a second for one request"]
        if placed
        else []
    )
