"""From options to a running engine: the device, the limits, the weights and the KV pool."""

import logging
from dataclasses import replace

from tandem.backends.backend import Limits
from tandem.backends.choose import choose_device
from tandem.checkpoints.checkpoint import open_checkpoint
from tandem.engine.engine import Engine
from tandem.engine.executor import ModelExecutor
from tandem.errors import OptionError
from tandem.messages import PAGE_SIZE, EngineInfo
from tandem.models import build_model
from tandem.options import EngineOptions
from tandem.scheduling.policies import policy_named
from tandem.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)


def start_engine(options: EngineOptions, tokenizer_size: int | None = None) -> Engine:
    policy = policy_named(options.scheduling_policy)
    device = choose_device(options.device)
    checkpoint = open_checkpoint(options.model, options.revision, options.load_format)
    config = checkpoint.config
    context = options.max_model_len or config.context_length
    if context > config.context_length:
        raise OptionError(
            f"max_model_len is {context}, but {options.model} has a context of "
            f"{config.context_length} tokens"
        )
    limits = Limits(
        rows=options.max_num_seqs or device.kind.default_rows,
        step_tokens=options.max_num_batched_tokens or device.kind.default_step_tokens,
        context=context,
        sampled_vocab=min(tokenizer_size or config.vocab_size, config.vocab_size),
    )

    backend = device.open(config, limits, options)
    model = build_model(config, checkpoint.weights(), backend)
    budget = options.kv_cache_memory_bytes or backend.kv_budget()
    pages = budget // backend.page_bytes
    if pages < 1:
        raise OptionError(
            f"no room for the KV cache: one page takes {backend.page_bytes:,} bytes and "
            f"{max(budget, 0):,} are left; raise kv_cache_memory_bytes or gpu_memory_utilization, "
            "or lower max_num_batched_tokens"
        )
    if pages * PAGE_SIZE < context:
        log.warning(
            "Lowering max_model_len from %d to %d: the KV cache's %.1f MiB hold no more",
            context,
            pages * PAGE_SIZE,
            budget / 2**20,
        )
        limits = replace(limits, context=pages * PAGE_SIZE)

    scheduler = Scheduler(
        pages=pages,
        rows=limits.rows,
        step_tokens=limits.step_tokens,
        context=limits.context,
        policy=policy,
        prefix_caching=options.enable_prefix_caching,
    )
    info = EngineInfo(
        device=device.name,
        backend=device.kind.name,
        vocab_size=config.vocab_size,
        max_model_len=limits.context,
        max_num_seqs=limits.rows,
        max_num_batched_tokens=limits.step_tokens,
        kv_pages=pages,
    )
    executor = ModelExecutor(backend, model, limits, pages)
    return Engine(scheduler, executor, info, limits.sampled_vocab)
