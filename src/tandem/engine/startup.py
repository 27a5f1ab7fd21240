"""From options to a running engine: the device, the limits, the weights and the KV pool."""

import logging
import sys
from collections.abc import Callable

from tandem.backends.backend import Backend, DeviceDrafts, Limits
from tandem.backends.choose import Device, choose_device
from tandem.backends.encoder import open_encoder
from tandem.backends.host_experts import HostExperts
from tandem.engine.adapters import AdapterEngine
from tandem.engine.engine import Engine
from tandem.engine.executor import ModelExecutor
from tandem.engine.head import HeadDrafter
from tandem.engine.host_tier import HostTier
from tandem.engine.images import ImageAdapterEngine, ImageEncoder, ImageEngine
from tandem.engine.memory import MemoryPlan, Resident
from tandem.engine.pooling import EncoderExecutor, LastTokenExecutor, PoolingEngine, PoolingExecutor
from tandem.engine.residents import Residents, Split, limits_for, plan_residents, resident_draft
from tandem.engine.speed import with_host
from tandem.engine.summary import summarise
from tandem.errors import OptionError
from tandem.graph.encoder_nodes import POOLED
from tandem.kvcache.cache import Cache
from tandem.kvcache.groups import CacheGroups
from tandem.messages import PAGE_SIZE, EngineInfo
from tandem.models.model import Model
from tandem.models.tower import Tower
from tandem.options import EngineOptions
from tandem.scheduling.policies import Policy, policy_named
from tandem.scheduling.scheduler import Scheduler
from tandem.scheduling.turns import turns_for
from tandem.speculation.drafter import Drafter
from tandem.speculation.model import ModelDrafter
from tandem.speculation.ngram import NgramDrafter
from tandem.speculation.speculator import Speculator

log = logging.getLogger(__name__)


def start_drafter(
    device: Device, model: Model, most: Limits, options: EngineOptions
) -> ModelDrafter:
    """For a draft model that has the device to itself."""
    resident = resident_draft(model, device.kind, most, options)
    plan = MemoryPlan.of([resident], device.kind, device.memory())
    plan.require_pages()
    backend = device.open([model.graph()], resident.limits, resident.options)
    pages = plan.after_loading(device.memory(), backend.page_bytes).require_pages()
    return _drafter(backend, pages, model, resident)


def start_engine(
    options: EngineOptions,
    tokenizer_size: int | None = None,
    *,
    model: Model | None = None,
    split: Split | None = None,
    remote_drafter: Callable[[Limits], Drafter] | None = None,
    serving: bool = False,
) -> Engine:
    """`remote_drafter` runs the draft model elsewhere. `model` spares opening it a second time.

    When `serving`, the clock decides who shares a step anyway, so timings may have a say too.
    """
    for name, given in ("enable_lora", options.enable_lora), ("gpu_experts", options.hosts_experts):
        if split and given:
            raise OptionError(f"{name} does not work with a model that is split over devices")
    named, options = options.device, split.options if split else options
    if split:
        options = options.without_head("the model is split over devices")
    if options.kv_offload_size and not options.enable_prefix_caching:
        raise OptionError("kv_offload_size extends the prefix cache, which is switched off")
    policy = policy_named(options.scheduling_policy)
    device, model = choose_device(options.device), model or Model.open(options)
    if model.pooling and (options.asks_for_drafts or options.kv_offload_size or split):
        raise OptionError(
            f"{options.model} does not generate, so draft_model, kv_offload_size and "
            "splits over devices do not apply"
        )
    limits = limits_for(model, device.kind, options, tokenizer_size)
    wanted = Resident(model.outline(), limits, options)
    residents = plan_residents(device, model, wanted, split, drafts_here=not remote_drafter)
    limits, options, headed = residents.whole.limits, residents.whole.options, residents.headed
    if model.pooling:
        return _start_pooling(device, model, residents.plan, policy)

    images = _image_encoder(device, model, *residents.tower) if residents.tower else None
    read_bytes = residents.whole.costs(device.kind).read_bytes
    # Now, since the probe takes memory that the KV pool will not leave.
    bandwidth = device.bandwidth(options.threads, read_bytes(1)) if options.hosts_experts else 0
    executor, drafter, host = _load(device, model, residents, split)
    executor.images, kv = images.batch_for if images else None, executor.kv
    pages, groups = executor.pages, kv.layout.groups(kv.kv_dtype)
    context = _fitting_context(groups, pages, residents)
    scheduler = Scheduler(
        pages=pages,
        rows=limits.rows,
        step_tokens=limits.step_tokens,
        context=context,
        policy=policy,
        prefix_caching=options.enable_prefix_caching,
        groups=groups,
    )
    placed = split.placed if split else []
    if host:
        placed = with_host(device, bandwidth, residents.whole, host)
    page_bytes = kv.layout.page_bytes(kv.kv_dtype)
    graph = headed.joined if headed else model.graph()
    info = EngineInfo(
        device=named if "+" in named else device.name,
        backend=device.kind.name,
        vocab_size=model.config.vocab_size,
        max_model_len=context,
        max_num_seqs=limits.rows,
        max_num_batched_tokens=limits.step_tokens,
        kv_pages=pages,
        host_pages=(options.kv_offload_size or 0) // page_bytes,
        page_bytes=page_bytes,
        more_pages=groups.more_pages(context),
        kv_layout=kv.layout.describe(kv.kv_dtype),
        summary=summarise(device, graph, options, pages, page_bytes, kv.kv_dtype, placed),
        weights=tuple((part.device, part.size) for part in placed),
        draft="mtp" if headed else options.draft_model or "none",
    )
    speculator = None
    if options.asks_for_drafts or headed:
        drafter = remote_drafter(limits) if remote_drafter else drafter
        drafter = drafter or NgramDrafter(executor.drafts)
        speculator = Speculator(drafter, limits.logit_rows, options.draft_tokens, read_bytes)
    elif serving:
        scheduler.turns = turns_for(executor.step_seconds())
    parts = scheduler, executor, info, limits.sampled_vocab, speculator
    plain, adapting = (ImageEngine, ImageAdapterEngine) if images else (Engine, AdapterEngine)
    engine = adapting(model, options, *parts) if options.enable_lora else plain(*parts)
    if images and isinstance(engine, ImageEngine):
        engine.images = images
    engine.residency = host.residency if host else None
    if options.kv_offload_size:
        engine.tier = HostTier(scheduler, kv, info, options.kv_offload_size)
    return engine


def _image_encoder(device: Device, model: Model, tower: Tower, resident: Resident) -> ImageEncoder:
    patches, rope = resident.limits.step_tokens, model.graph().attention[0].spec.rope
    encoder = open_encoder(device, tower.graph(), patches, resident.options)
    return ImageEncoder(encoder, tower.vision, patches, len(rope.inverse_frequencies))


def _load(
    device: Device, model: Model, residents: Residents, split: Split | None
) -> tuple[ModelExecutor, Drafter | None, HostExperts | None]:
    """The weights come first. The KV pool then takes what they have really left."""
    limits, options, headed = residents.whole.limits, residents.whole.options, residents.headed
    page_bytes = 0
    if residents.draft:
        draft, resident = residents.draft
        draft_backend = device.open([draft.graph()], resident.limits, resident.options)
        page_bytes = draft_backend.page_bytes
    if split:
        backend, pages = split.open(device, model.graph(), limits)
    else:
        backend, pages = device.open(headed or [model.graph()], limits, options), sys.maxsize
    plan = residents.plan.after_loading(device.memory(), page_bytes + backend.page_bytes)
    pages_here = min(pages, plan.require_pages())
    executor = ModelExecutor(
        backend, limits, pages if split and not backend.page_bytes else pages_here
    )
    drafter: Drafter | None = HeadDrafter(executor) if headed else None
    if residents.draft:
        drafter = _drafter(draft_backend, pages_here, draft, resident, backend.drafts)
    return executor, drafter, backend.host if options.hosts_experts else None


def _fitting_context(groups: CacheGroups, pages: int, residents: Residents) -> int:
    # A window must also have room for a whole tile ahead of it.
    ahead = -(-residents.tower[0].vision.whole_tokens // PAGE_SIZE) if residents.tower else 0
    ahead *= sum(len(group.tables) for group in groups.kv if group.window)
    wanted = residents.whole.limits.context
    if not (context := groups.longest_context(pages - ahead, wanted)):
        raise OptionError(f"no room for the KV cache: its {pages} pages hold no request")
    if context < wanted:
        said = "Lowering max_model_len from %d to %d: the KV cache's %d pages hold no more"
        log.warning(said, wanted, context, pages)
    return context


def _start_pooling(device: Device, model: Model, plan: MemoryPlan, policy: Policy) -> Engine:
    graph, limits, options = model.graph(), plan.residents[0].limits, plan.residents[0].options
    executor: PoolingExecutor
    if graph.attention:
        backend = device.open([graph], limits, options)
        pages = plan.after_loading(device.memory(), backend.page_bytes).require_pages()
        executor = LastTokenExecutor(backend, limits, pages, graph.outputs[POOLED].width)
        summary = summarise(device, graph, options, pages, backend.page_bytes, backend.kv_dtype)
    else:
        pages, rows = 0, limits.step_tokens + limits.context
        executor = EncoderExecutor(open_encoder(device, graph, rows, options), rows)
        summary = summarise(device, graph, options, 0, 0, "")
    info = EngineInfo(
        device=device.name,
        backend=device.kind.name,
        vocab_size=model.config.vocab_size,
        max_model_len=plan.groups.longest_context(pages, limits.context),
        max_num_seqs=limits.rows,
        max_num_batched_tokens=limits.step_tokens,
        kv_pages=max(pages, 1),
        summary=summary,
    )
    scheduler = Scheduler(
        pages=pages,
        rows=limits.rows,
        step_tokens=limits.step_tokens,
        context=info.max_model_len + 1,
        policy=policy,
        prefix_caching=options.enable_prefix_caching and bool(graph.attention),
        groups=plan.groups,
    )
    return PoolingEngine(scheduler, executor, info, limits.sampled_vocab)


def _drafter(
    backend: Backend,
    pages: int,
    model: Model,
    resident: Resident,
    target: DeviceDrafts | None = None,
) -> ModelDrafter:
    executor = ModelExecutor(backend, resident.limits, pages)
    groups = executor.kv.layout.groups(executor.kv.kv_dtype)
    cache = Cache(executor.pages, groups, resident.options.enable_prefix_caching)
    devices = (backend.drafts, target) if backend.drafts and target else None
    return ModelDrafter(executor, cache, resident.limits, model.config.vocab_size, devices)
