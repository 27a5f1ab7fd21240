"""An `LLM`'s engine, which a training loop may end and start again with other weights.

A new engine answers as a fresh one because it is one: no cache or captured step outlives it.
"""

import gc
import os
import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from tandem.api.front_model import FrontModel
from tandem.api.settings import FrontOptions
from tandem.backends.choose import uses_host_cores
from tandem.checkpoints.adapter import Adapter, text_name
from tandem.checkpoints.given import SOURCE, copy_tensor
from tandem.checkpoints.weights import MappedTensor
from tandem.distributed.workers.identity import model_files
from tandem.distributed.workers.layout import lay_out, runs_in_process
from tandem.engine.engine import Engine
from tandem.engine.masks import Grammars
from tandem.engine.startup import start_engine
from tandem.errors import CheckpointError, EngineError, OptionError
from tandem.models.adapters import VOCABULARY
from tandem.models.model import Model
from tandem.options import EngineOptions

if TYPE_CHECKING:
    from tandem.api.placed import PlacedEngine

Weights = str | os.PathLike[str] | Mapping[str, Any] | Iterable[tuple[str, Any]]
_TAGS = frozenset({"weights", "kv_cache"})
_WRAPPERS = re.compile(r"\b(module|_orig_mod|_\w+_wrapped_module)\.")
"""What DDP, torch.compile, FSDP and checkpointing put in a parameter's name."""


class Runtime:
    def __init__(self, options: EngineOptions, front: FrontOptions) -> None:
        self._options, self._front = options, front
        self._in_process = not front.cluster and runs_in_process(lay_out(options, front.placement))
        self._engine: Engine | PlacedEngine | None = None
        self._given: dict[str, MappedTensor] = {}
        self._stamps: dict[str, tuple[int, int, int]] = {}
        self.asleep: frozenset[str] = frozenset()
        if self._in_process:
            self.model = FrontModel(options, front)
            self._weights = self.model.opened
            self._grammars = cache(partial(_grammar_pool, self.model))
            self._engine = self._start_here()
        else:
            self._engine = engine = self._start_workers()
            self.model, self._weights = engine.model, engine.model.opened
        self._stamps = _stamps(model_files(self._weights.checkpoint))

    @property
    def engine(self) -> "Engine | PlacedEngine":
        if self.asleep:
            raise EngineError("the LLM is asleep: call wake_up first")
        if self._engine is None:
            self._check_files()
            self._engine = self._start_here() if self._in_process else self._start_workers()
        return self._engine

    def sleep(self) -> None:
        self._stop()
        self.asleep = _TAGS

    def wake_up(self, tags: Iterable[str] | None) -> None:
        if not (woken := _TAGS if tags is None else set(tags)) <= _TAGS:
            raise OptionError(f"tags must be among {sorted(_TAGS)}, not {tags!r:.60}")
        self.asleep -= woken

    def load_weights(self, weights: Weights) -> None:
        """Whatever is refused leaves the old weights as they were."""
        if isinstance(weights, str | os.PathLike):
            self._load_checkpoint(os.fspath(weights))
        elif self._in_process:
            self._load_tensors(weights.items() if isinstance(weights, Mapping) else weights)
        else:
            raise OptionError("workers load weights from files: save them, and give the folder")
        self._stop()

    def _load_checkpoint(self, name: str) -> None:
        options = replace(self._options, model=name, revision=None, lora=None, load_format="auto")
        model, sizes = Model.open(options), ("vocab_size", "hidden_size", "num_hidden_layers")
        for size in ("model_type", *sizes):
            if (new := getattr(model.config, size)) != (old := getattr(self._weights.config, size)):
                raise CheckpointError(f"{name} is another model: its {size} is {new}, not {old}")
        model.graph()
        if not self._front.tokenizer:  # Trainers often save the weights alone.
            self._front = replace(self._front, tokenizer=self._options.model)
        self._options, self._weights, self._given = options, model, {}
        self._stamps = _stamps(model_files(model.checkpoint))

    def _load_tensors(self, named: Iterable[tuple[str, Any]]) -> None:
        renamed = ((text_name(_WRAPPERS.sub("", name)), values) for name, values in named)
        new = {name: copy_tensor(name, values) for name, values in renamed}
        tied = getattr(self._weights.config, "tie_word_embeddings", 0) and new.keys() & VOCABULARY
        given = {n: t for n, t in self._given.items() if not (tied and n in VOCABULARY)} | new
        model = self._weights.with_weights(Adapter(SOURCE, None, saved=given, frozen=set(given)))
        model.graph()
        self._weights, self._given = model, given

    def _start_here(self) -> Engine:
        options, model, split = self._options, self._weights, None
        # Other processes would read the checkpoint's weights, not those that were given.
        if not uses_host_cores(options.device) and not self._given:
            from tandem.distributed.splits.layers import layer_split

            split = layer_split(options, model)
        engine = start_engine(options, self.model.tokenizer_size, model=model, split=split)
        engine.masks.start_grammars = self._grammars
        return engine

    def _start_workers(self) -> "PlacedEngine":
        from tandem.api.placed import PlacedEngine

        return PlacedEngine(self._options, self._front)

    def _stop(self) -> None:
        if self._engine is None:
            return
        if not isinstance(self._engine, Engine):
            self._engine.close()
        self._engine = None
        gc.collect()
        if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
            torch.cuda.empty_cache()

    def _check_files(self) -> None:
        """This process still maps a file that was removed or replaced, but a worker does not."""
        now = _stamps(self._stamps)
        for path, stamp in self._stamps.items():
            same_file = path in now and now[path][0] == stamp[0] and not path.endswith(".json")
            if now.get(path) != stamp and (same_file or not self._in_process):
                raise CheckpointError(f"{path} has changed since it was loaded: call load_weights")


def _grammar_pool(model: FrontModel) -> Grammars:
    from tandem.distributed.workers.grammars import GrammarPool

    tokenizer = partial(model.require_tokenizer, "structured_outputs")
    return GrammarPool(tokenizer, model.tokenizer_size or 0, model.eos_token_ids)


def _stamps(paths: Iterable[str]) -> dict[str, tuple[int, int, int]]:
    found = {path: os.stat(path) for path in paths if os.path.exists(path)}
    return {path: (each.st_ino, each.st_size, each.st_mtime_ns) for path, each in found.items()}
