"""What an engine puts on its device: the model, and perhaps a drafter and an encoder of images."""

import logging
from dataclasses import dataclass, replace
from typing import Any, Protocol

from tandem.backends.backend import Limits
from tandem.backends.capabilities import CPU, CUDA, BackendKind, quantized_tensor
from tandem.backends.choose import Device
from tandem.engine.head import fit_head
from tandem.engine.memory import MemoryPlan, Resident
from tandem.engine.speed import Placed
from tandem.errors import OptionError
from tandem.graph.graph import Graph
from tandem.host import available_memory
from tandem.models.head import Headed
from tandem.models.model import Model
from tandem.models.tower import Tower, open_tower
from tandem.options import EngineOptions
from tandem.speculation.speculator import LOGIT_ROWS

log = logging.getLogger(__name__)


class Split(Protocol):
    """Puts some of a model's nodes on other devices."""

    options: EngineOptions
    """For the engine's own device."""
    placed: list[Placed]
    """After `staying`, if it spreads the weights."""

    def staying(self, device: Device, residents: list[Resident]) -> Resident:
        """What is left here of the first. The others stay whole."""

    def open(self, device: Device, graph: Graph, limits: Limits) -> tuple[Any, int]:
        """A backend for the whole graph, and the most pages that the other devices can hold."""


@dataclass(frozen=True)
class Residents:
    """They are known to fit, and none of their weights has been read."""

    plan: MemoryPlan
    whole: Resident
    """The model, with the limits and options that the plan has settled on."""
    headed: Headed | None
    draft: tuple[Model, Resident] | None
    tower: tuple[Tower, Resident] | None


def plan_residents(
    device: Device, model: Model, whole: Resident, split: Split | None, drafts_here: bool
) -> Residents:
    limits, options = whole.limits, whole.options
    draft, seeing = None, None
    if options.draft_checkpoint and drafts_here:
        small = Model.open(options.for_model(options.draft_checkpoint))
        draft = small, resident_draft(small, device.kind, limits, options)
    tower = open_tower(model, options)
    if isinstance(tower, Tower):
        seeing = tower, resident_tower(tower, limits, options)
    others = [each[1] for each in (draft, seeing) if each]
    first = split.staying(device, [whole, *others]) if split else whole
    headed, plan = fit_head(model, MemoryPlan.of([first, *others], device.kind, device.memory()))
    if headed:
        whole = replace(whole, limits=plan.residents[0].limits)
    elif not (split or model.pooling):
        plan = plan.fitted()
        whole = plan.residents[0]
    plan.require_pages()
    plan.require_host(available_memory())
    if (share := whole.options.gpu_experts) != options.gpu_experts:
        said = "%s does not fit the GPU, which gets %.0f%% of its experts: the host has the rest"
        log.warning(said, options.model, 100 * (share or 0))
    return Residents(plan, whole, headed, draft, seeing)


def limits_for(
    model: Model, kind: BackendKind, options: EngineOptions, tokenizer_size: int | None = None
) -> Limits:
    # A GPU finishes an encoder's usual step sooner than the host launches it.
    larger = 4 if kind is CUDA and model.pooling and not model.outline().attention else 1
    config, rows = model.config, options.max_num_seqs or larger * kind.default_rows
    context = options.max_model_len or model.tuned_context
    if context > config.context_length:
        raise OptionError(
            f"max_model_len is {context}, but {options.model} has a context of "
            f"{config.context_length} tokens"
        )
    return Limits(
        rows=rows,
        logit_rows=max(rows, LOGIT_ROWS) if options.asks_for_drafts else rows,
        step_tokens=options.max_num_batched_tokens or larger * kind.default_step_tokens,
        context=context,
        sampled_vocab=min(tokenizer_size or config.vocab_size, config.vocab_size),
    )


def resident_draft(
    model: Model, kind: BackendKind, most: Limits, options: EngineOptions
) -> Resident:
    """On a CPU, eight bits halve a draft's cost and change few of its guesses."""
    limits = replace(
        most,
        context=min(most.context, model.config.context_length),
        sampled_vocab=min(most.sampled_vocab, model.config.vocab_size),
    )
    options = replace(options, gpu_experts=None)
    graph, unset = model.outline(), options.dtype == "auto" and not options.quantization
    if kind is CPU and unset and not quantized_tensor([graph]):
        options = replace(options, quantization="q8_0")
    return Resident(graph, limits, options)


def resident_tower(tower: Tower, limits: Limits, options: EngineOptions) -> Resident:
    """The encoder of images. Its weights stay as they are stored."""
    vision = tower.vision
    if vision.whole_tokens and (least := vision.whole_tokens + limits.rows) > limits.step_tokens:
        raise OptionError(
            f"{options.model} computes an image's {vision.whole_tokens} tokens in one step, so "
            f"with {limits.rows} sequences max_num_batched_tokens must be at least {least}; or "
            "set language_model_only"
        )
    patches = max(min(vision.most_patches, limits.context * vision.merge**2), limits.step_tokens)
    own = replace(limits, step_tokens=patches, rows=0, logit_rows=0)
    options = replace(options, quantization=None, gpu_experts=None)
    return Resident(tower.graph(outline=True), own, options, False)
