"""Packs a model's experts into one block of host memory, for a backend that holds only some."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from tandem import host
from tandem.backends.backend import Limits
from tandem.backends.capabilities import CPU
from tandem.backends.cpu.device import native, open_device
from tandem.backends.cpu.lowering import glu_activation
from tandem.backends.cpu.packing import PackedWeights, read_for_packing
from tandem.backends.host_experts import HostExperts, HostLayer, Panels, Residency, slot_counts
from tandem.checkpoints.types import Tensor
from tandem.errors import OptionError
from tandem.graph.nodes import Experts
from tandem.options import EngineOptions


def host_threads(options: EngineOptions) -> int:
    """The thread that drives the GPU spins too, and the front end needs a core."""
    cores = host.usable_cores()
    return options.threads or max(cores - 2, cores // 2, 1)


def open_host_experts(
    nodes: Sequence[Experts], share: float, limits: Limits, options: EngineOptions
) -> HostExperts:
    device, tensors = open_device(host_threads(options)), [t for n in nodes for t in n.matrices]
    # Only what is written takes memory, so padding gets ample room.
    room = sum(2 * int(CPU.packed_bytes(t, "matrix", options)) + 2**17 for t in tensors)
    memory, natives, layers = device.start_chunk(room), [], dict[Experts, HostLayer]()
    slots, vector = slot_counts(nodes, share), PackedWeights.vector
    for number, node in enumerate(nodes):
        first, experts, layouts = device.used, [], set[tuple[Panels, ...]]()
        biases = list(map(vector, node.biases)) or [np.empty((len(node.up), 0), np.float32)] * 3
        for expert, parts in enumerate(_read_experts(node, options)):
            origin = memory.ctypes.data + device.used
            matrices = [
                finish(device, bias[expert]) for finish, bias in zip(parts, biases, strict=True)
            ]
            layouts.add(tuple(Panels(*matrix.describe(origin)) for matrix in matrices))
            experts.append(matrices)
        if len(layouts) > 1 or device.used <= first:
            raise OptionError(f"{node.up[0].name}: experts on the host must be of one type a layer")
        weights = memory[first : device.used].reshape(len(experts), -1)
        layers[node] = HostLayer(number, weights, layouts.pop(), slots[number])
        natives.append(
            native.Experts(device, *zip(*experts, strict=True), glu_activation(node.glu))
        )
    runner = native.Runner(natives, max(limits.step_tokens, limits.logit_rows))
    residency = Residency(slots, len(nodes[0].up), nodes[0].routing.top_k, options.deterministic)
    return HostExperts(runner, memory[: device.used], layers, residency)


def _read_experts(node: Experts, options: EngineOptions) -> Iterator[list[Callable]]:
    """On all cores, since a large model has over ten thousand matrices."""

    def read(*parts: Tensor) -> list[Callable]:
        return [read_for_packing(t, CPU.packed_type(t, "matrix", options)) for t in parts]

    cores, stacks = host.usable_cores(), (node.gate, node.up, node.down)
    with ThreadPoolExecutor(cores) as pool:
        for first in range(0, len(node.up), cores):  # So that few wait unpacked.
            yield from pool.map(read, *(stack[first : first + cores] for stack in stacks))
