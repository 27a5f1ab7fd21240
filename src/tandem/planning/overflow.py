"""A model that is too large for its GPU: where the rest would go, and what a step then costs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from tandem.backends.capabilities import CPU, CUDA
from tandem.backends.choose import Memory
from tandem.backends.host_experts import HOST_ROWS, PULL_SPEED
from tandem.distributed.splits.layer_shares import LayerShares, Site
from tandem.distributed.splits.micro_batches import count_for_layers
from tandem.planning.devices import DeviceProfile, ModelCosts
from tandem.planning.holdings import Setup
from tandem.timing.costs import StepShape

_MOST_GPUS = 8


class Overflow(NamedTuple):
    kind: Literal["host experts", "layers"]
    devices: tuple[DeviceProfile, ...]
    """Beside the first GPU."""
    shares: tuple[float, ...]
    """Of the experts, or of the weights that a token reads, on each of those."""
    pages: int

    def seconds(self, gpu: DeviceProfile, model: ModelCosts, shape: StepShape) -> float:
        if self.kind == "layers":
            return self._layers_seconds(gpu, model, shape)
        [cpu], [share], graph = self.devices, self.shares, model.graph
        whole, link = gpu.step_cost(model).seconds(shape), gpu.copy_bandwidth
        if shape.tokens > HOST_ROWS:
            return max(whole, share * sum(size for _, size in graph.expert_bytes) / link)
        read = graph.read_bytes(shape.tokens) - graph.dense_bytes
        flops = shape.tokens * graph.token_flops * (1 - graph.dense_bytes / graph.read_bytes(1))
        rate = min(cpu.bandwidth, cpu.flops * read / flops) + PULL_SPEED * link
        return whole + max(share * read / rate - read / gpu.bandwidth, 0)

    def _layers_seconds(self, gpu: DeviceProfile, model: ModelCosts, shape: StepShape) -> float:
        """Each micro-batch after the first adds the time of the slowest part."""
        devices, shares = (gpu, *self.devices), (1 - sum(self.shares), *self.shares)
        count = count_for_layers([device.kind.name for device in devices], int(shape.tokens))
        micro = StepShape(*(size / count for size in shape))
        times = [
            share * device.step_cost(model).seconds(micro) + device.split_overhead
            for device, share in zip(devices, shares, strict=True)
        ]
        return sum(times) + (count - 1) * max(times)


def overflows(setup: Setup, gpu: DeviceProfile, cpus: list[DeviceProfile]) -> Iterator[Overflow]:
    """Those that would start, if the GPU alone is too small."""
    if CUDA.refusal(setup.options, [setup.graph]):
        return
    plan = replace(setup.held(CUDA, "engine").memory, memory=Memory(*[int(gpu.memory)] * 2))
    if not (plan.is_cramped or setup.options.hosts_experts):
        return
    fitted = plan.fitted().with_workspaces
    first = fitted.residents[0]
    size = first.host_bytes(CUDA)
    hosts = [cpu for cpu in cpus if 0 < size <= cpu.memory and fitted.pages]
    for cpu in hosts:
        yield Overflow(
            "host experts", (cpu,), (1 - (first.options.gpu_experts or 0),), fitted.pages
        )
    if setup.options.hosts_experts or setup.options.enable_lora:
        return
    # Too few cannot hold the weights.
    for count in range(int(plan.fixed_bytes // gpu.memory) + 1, min(gpu.count, _MOST_GPUS) + 1):
        if count > 1 and (found := _layers(setup, gpu, (gpu,) * (count - 1))):
            yield found
            return
    others = (gpu,) * (min(gpu.count, _MOST_GPUS) - 1)
    for cpu in () if CPU.refusal(setup.options, [setup.graph]) else cpus:
        if cpu not in hosts and (found := _layers(setup, gpu, (*others, cpu))):
            yield found


def _layers(setup: Setup, gpu: DeviceProfile, others: tuple[DeviceProfile, ...]) -> Overflow | None:
    sites = [
        Site(d.kind, Memory(int(d.memory), None if d.kind is CPU else int(d.memory)), d.bandwidth)
        for d in (gpu, *others)
    ]
    whole = setup.held(others[-1].kind, "engine").memory.residents[0]
    plans = [plan for plan in LayerShares(whole, sites).plans if plan and not plan.is_cramped]
    if len(plans) < len(sites):
        return None
    reads = [plan.residents[0].costs(CUDA).read_bytes(1) for plan in plans]
    shares = tuple(read / sum(reads) for read in reads[1:])
    return Overflow("layers", others, shares, min(plan.pages for plan in plans))
