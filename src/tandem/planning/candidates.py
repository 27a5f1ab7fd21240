"""The ways to lay a model out on some hardware that are worth simulating."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tandem.errors import OptionError
from tandem.planning.devices import DeviceProfile
from tandem.planning.hardware import Hardware
from tandem.planning.holdings import Setup
from tandem.planning.overflow import overflows
from tandem.planning.servers import ServerLayout
from tandem.planning.workload import Workload
from tandem.timing.costs import StepShape

_GPUS_IN_SERVER = 8
_NEGLIGIBLE = 0.01
"""A pool with less than this share of its partner's speed cannot help several devices."""


def list_candidates(setup: Setup, hardware: Hardware, workload: Workload) -> list[ServerLayout]:
    """Some may not fit in memory."""
    refusals = {server: server.refusal(setup) for server in _layouts(setup, hardware, workload)}
    if setup.options.hosts_experts:
        refusals = {server: cause for server, cause in refusals.items() if server.overflow}
    if all(refusals.values()):
        cause = next(
            iter(refusals.values()), "gpu_experts needs a mixture, a GPU and a CPU, with room"
        )
        raise OptionError(f"no device of this hardware can serve that: {cause}")
    servers = [server for server, refusal in refusals.items() if not refusal]
    if any(server.overflow for server in servers):
        return [server for server in servers if not _only_just_fits(setup, server)]
    return servers


def _only_just_fits(setup: Setup, server: ServerLayout) -> bool:
    """Then its command would put experts on the host, which is another candidate."""
    plans = server.memory_plans(setup).items()
    whole = (plan for (_, role), plan in plans if role in ("engine", "drafting engine", "prefill"))
    return not server.overflow and any(plan.pages and plan.fitted() is not plan for plan in whole)


def _layouts(setup: Setup, hardware: Hardware, workload: Workload) -> Iterator[ServerLayout]:
    cpus = [device for device in hardware.devices if device.backend == "cpu"]
    gpus = [device for device in hardware.devices if device not in cpus]

    def replicas(*kinds: DeviceProfile) -> ServerLayout:
        """All of them, shared out among equal servers that have one CPU at most."""
        most = sum(kind.count for kind in kinds if kind in gpus) // _GPUS_IN_SERVER
        fewest = min(kind.count for kind in kinds)
        copies = max(min(most, fewest), 1) if set(kinds) & set(gpus) else fewest
        counts = [1 if k in cpus else min(k.count // copies, 2 * _GPUS_IN_SERVER) for k in kinds]
        engines = [kind for kind, n in zip(kinds, counts, strict=True) for _ in range(n)]
        return ServerLayout(engines=tuple(engines), link=hardware.link, copies=copies)

    for device in hardware.devices:
        yield replace(alike := replicas(device), engines=(device,), copies=1)
        yield alike
        if setup.draft:
            yield replace(alike, drafts_locally=True)
        if device in cpus and device.cores > 1:
            yield replace(alike, engines=(device, device))
        for overflow in overflows(setup, device, cpus) if device.backend == "cuda" else ():
            each = len(overflow.devices) + 1 if overflow.devices[-1] == device else device.count
            copies = device.count // each
            yield ServerLayout(
                engines=(device,), link=hardware.link, overflow=overflow, copies=copies
            )
    if len(gpus) > 2:
        yield replicas(*gpus)

    for first, second in itertools.product(hardware.devices, repeat=2):
        both = replicas(*dict.fromkeys((first, second)))
        firsts, seconds = both.engines.count(first), both.engines.count(second)
        helped = replace(both, engines=(first,) * firsts)
        if second in cpus and (first in gpus or first == second):
            # A quarter of the host's memory, since a CPU's own pool may take half.
            size = setup.options.kv_offload_size or int(second.memory / 4 / firsts) >> 20 << 20
            if size >= setup.page_bytes:
                yield replace(helped, offload_bytes=size)
        elif second in cpus:
            continue
        else:
            pairs = first.count // 2 if first == second else min(first.count, second.count)
            helped = replace(both, engines=(first,), copies=pairs)
        if not helped.copies or (first == second in cpus and first.cores < 2):
            continue
        yield replace(helped, attention=second)
        if setup.draft:
            yield replace(helped, draft=second)

        speeds = sorted((first.flops * firsts, second.flops * seconds))
        if max(firsts, seconds) > 1 and speeds[0] < _NEGLIGIBLE * speeds[1]:
            continue
        share = _prefill_share(setup, replace(both, engines=(second,), prefills=(first,)), workload)
        if first == second:
            total, wide = max(firsts, 2), both.copies > 1
            near = range(int(share * total) - wide, int(share * total) + 2 + wide)
            splits = {(n, total - n) for n in (min(max(n, 1), total - 1) for n in near)}
        else:
            yield replicas(*sorted((first, second), key=hardware.devices.index))
            balanced = math.ceil(seconds * share / max(1 - share, 1e-9))
            splits = {(firsts, seconds), (min(max(balanced, 1), firsts), seconds)}
        for prefills, decoders in sorted(splits):
            yield replace(both, prefills=(first,) * prefills, engines=(second,) * decoders)


def _prefill_share(setup: Setup, pair: ServerLayout, workload: Workload) -> float:
    """Of a request's device time, if prompts fill their steps and decoding fills its batch."""
    if pair.refusal(setup):
        return 0.5
    [prefill], [decode], prompt = pair.prefills, pair.engines, workload.mean_prompt
    there, here = setup.held(prefill.kind, "prefill"), setup.held(decode.kind, "engine")
    cost, length = prefill.step_cost(*there.models), prompt + workload.mean_output / 2
    first = cost.prefill_seconds(workload.mean_shared, prompt, there.limits.step_tokens)
    fitting = pair.kv_pages(setup, decode, "engine") / setup.groups.usual_pages(length)
    batch = max(min(here.limits.rows, fitting), 1)
    step = decode.step_cost(*here.models).seconds(StepShape(batch, batch, batch * length))
    return first / (first + workload.mean_output * step / batch)
