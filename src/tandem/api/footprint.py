"""What a model takes of a budget, by the memory plan, before anything loads."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace

from tandem.api.budget import HOST, Budget, Site
from tandem.backends.capabilities import CPU, CUDA
from tandem.backends.choose import Memory
from tandem.backends.host_experts import experts_of
from tandem.distributed.splits import layer_shares
from tandem.distributed.workers.layout import WorkerSpec, lay_out
from tandem.engine.head import find_head
from tandem.engine.memory import MemoryPlan, Resident
from tandem.engine.residents import limits_for, resident_draft, resident_tower
from tandem.errors import OptionError, TandemError
from tandem.models.model import Model
from tandem.models.tower import Tower, open_tower
from tandem.options import EngineOptions, Placement
from tandem.units import format_amount

_PROCESS_BYTES, _TORCH_BYTES = 96 << 20, 1 << 30
_BYTES_PER_WORD = 3072
"""Of the vocabulary, in the tokenizers of the front end, the worker and its grammars."""
_GPU_BYTES = 5 << 28
"""A worker's CUDA context, graphs, kernels and cuBLAS."""
_USUAL_REQUESTS, _USUAL_TOKENS, _MOST_CACHE_SHARE = 4, 8192, 0.25


@dataclass(frozen=True)
class Footprint:
    options: EngineOptions
    """With the size of the KV cache, which a model on its own would take from what is free."""
    sizes: Counter[str]
    """Bytes of each memory, once the cache is full."""
    context: int
    context_alone: int
    """If it were the only model of its server."""


def plan_footprint(
    model: Model, options: EngineOptions, placement: Placement, budget: Budget
) -> Footprint:
    """Raises OptionError if it would not fit even alone.

    Unless the options say, the cache holds one whole context or a few usual requests. That
    depends on no other model, so the context is the same at every load.
    """
    options = _with_experts_placed(model, options, placement, budget)
    try:
        return _footprint(model, options, placement, budget)
    except OptionError as error:
        if options.draft_model:
            raise
        return _footprint(model, options.without_head(str(error)), placement, budget)


def plan_layers(model: Model, options: EngineOptions, budget: Budget) -> tuple[str, int] | None:
    """The devices over which it would spread its layers when alone, and its context there.

    None if it would not. Raises OptionError if a part does not fit.
    """
    device, sites = options.device, budget.parts(options.device)
    if options.may_spread and (gpu := sites[0]).kind is CUDA:
        # Only the first GPU was measured, and the others are taken to be like it.
        memory = _memory(gpu, options, budget, sites)
        device = layer_shares.spread_over(model, options, memory, gpu.gpus, budget.limits[HOST])
        sites = [*sites * gpu.gpus, budget.site("cpu")]
    if "+" not in device or model.pooling:
        return None
    slowest = CPU if any(site.kind is CPU for site in sites) else sites[0].kind
    whole = Resident(model.outline(), limits_for(model, slowest, options), options)
    parts = [layer_shares.Site(site.kind, _memory(site, options, budget, sites)) for site in sites]
    plans = [plan for plan in layer_shares.LayerShares(whole, parts).plans if plan]
    for plan in plans:
        plan.require_pages()
    return device, min(plan.longest_context for plan in plans)


def _memory(site: Site, options: EngineOptions, budget: Budget, sharers: list[Site]) -> Memory:
    if site.total:
        return Memory(budget.room(site, options) - _GPU_BYTES, site.total)
    return Memory(budget.limits[HOST] // sum(other.memory == HOST for other in sharers))


def _with_experts_placed(
    model: Model, options: EngineOptions, placement: Placement, budget: Budget
) -> EngineOptions:
    """If a mixture is too large for a GPU, with the share that start-up would choose."""
    settled = placement.attention_device or model.pooling or options.gpu_experts is not None
    if settled or not experts_of([model.outline()]):
        return options
    shares = []
    for spec in lay_out(options, placement):
        if spec.role == "engine" and (site := budget.site(spec.options.device)).kind is CUDA:
            plan = _plan(model, spec, site, placement, headed=False)
            plan = replace(plan, memory=_memory(site, options, budget, [site])).fitted()
            shares.append(plan.residents[0].options.gpu_experts)
    return replace(options, gpu_experts=min((s for s in shares if s is not None), default=None))


def _footprint(
    model: Model, options: EngineOptions, placement: Placement, budget: Budget
) -> Footprint:
    sizes, caches = Counter[str](), list[tuple[Site, MemoryPlan]]()
    for spec in lay_out(options, placement):
        site = budget.site(spec.options.device)
        plan = _plan(model, spec, site, placement)
        sizes[HOST] += _PROCESS_BYTES + model.config.vocab_size * _BYTES_PER_WORD
        sizes[HOST] += _TORCH_BYTES * (site.kind is not CPU)
        sizes[HOST] += (options.kv_offload_size or 0) * (not spec.serves)
        sizes[HOST] += int(plan.residents[0].host_bytes(site.kind))
        sizes[site.memory] += int(plan.fixed_bytes) + _GPU_BYTES * (site.memory != HOST)
        if plan.page_bytes:
            caches.append((site, plan))

    sharers, offers, alone = Counter(site.memory for site, _ in caches), [], []
    for site, plan in caches:
        limit = budget.room(site, options)
        spare = (limit - sizes[site.memory]) // sharers[site.memory]
        whole = replace(plan, memory=Memory(max(int(plan.fixed_bytes) + spare, 0)))
        whole.require_pages()
        alone.append(whole.longest_context)
        offers.append(min(_wanted_cache(plan, int(limit * _MOST_CACHE_SHARE)), spare))
    cache = options.kv_cache_memory_bytes or min(offers, default=0)
    options = replace(options, kv_cache_memory_bytes=cache or None)
    sizes += Counter({memory: cache * count for memory, count in sharers.items()})
    for memory, size in sizes.items():
        if size > budget.limits[memory]:
            raise OptionError(
                f"{options.model} does not fit: it needs {format_amount(size, 'B')} of {memory} "
                f"memory, and the limit for models is {format_amount(budget.limits[memory], 'B')}"
            )
    longest = plan.residents[0].limits.context  # All that holds an encoder, which has no cache.
    context = min((_context(plan, cache) for _, plan in caches), default=longest)
    return Footprint(options, sizes, context, min(alone, default=longest))


def _plan(
    model: Model, spec: WorkerSpec, site: Site, placement: Placement, headed: bool = True
) -> MemoryPlan:
    options, kind, role = spec.options, site.kind, spec.role
    limits, residents = limits_for(model, kind, options), []
    if role == "attention":
        options = replace(options, dtype="auto", quantization=None)
    if role != "draft":
        caches = role != "engine" or not placement.attention_device
        own = options if caches else replace(options, kv_cache_dtype="auto")
        residents.append(Resident(model.outline(), limits, own, caches))
    drafts = role == ("draft" if placement.draft_device else "engine")
    if role == "engine" and headed and not placement.attention_device:
        with suppress(TandemError):  # The engine says why it has no head.
            _, residents[0] = find_head(model, residents[0])
    if drafts and options.draft_checkpoint:
        draft = Model.open(options.for_model(options.draft_checkpoint))
        residents.append(resident_draft(draft, kind, limits, options))
    if role == "engine" and isinstance(tower := open_tower(model, options), Tower):
        residents.append(resident_tower(tower, limits, options))
    plan = MemoryPlan.of(residents, kind, Memory(0))
    return replace(plan, fixed_bytes=0) if role == "attention" else plan


def _wanted_cache(plan: MemoryPlan, most: int) -> int:
    """`most` gives way to one request: a usual one, or one of the length that was asked for."""

    def size(tokens: int) -> int:
        return plan.groups.pages_to_run(min(tokens, first.limits.context)) * plan.page_bytes

    first = plan.residents[0]
    wanted = max(size(first.limits.context), _USUAL_REQUESTS * size(_USUAL_TOKENS))
    return max(min(wanted, most), size(first.options.max_model_len or _USUAL_TOKENS))


def _context(plan: MemoryPlan, cache: int) -> int:
    first, *rest = plan.residents
    first = replace(first, options=replace(first.options, kv_cache_memory_bytes=cache))
    room = Memory(int(plan.fixed_bytes) + cache + 1)
    return replace(plan, residents=[first, *rest], memory=room).longest_context
