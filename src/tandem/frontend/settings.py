"""The keyword arguments of `LLM` and `AsyncLLM`, shared out between the engine and the front."""

import difflib
import os
from dataclasses import dataclass, fields
from typing import Any

from tandem.errors import OptionError
from tandem.options import EngineOptions

# vLLM needs these to be told. Tandem always does it, or never runs a checkpoint's code.
_NO_EFFECT = ("enable_chunked_prefill", "trust_remote_code", "disable_log_stats")


@dataclass(frozen=True, kw_only=True)
class FrontOptions:
    tokenizer: str | None = None
    """Another model, whose tokenizer and chat template replace the checkpoint's."""
    skip_tokenizer_init: bool = False
    chat_template: str | None = None
    """A Jinja template, or a file that holds one."""
    tool_call_parser: str = "auto"
    reasoning_parser: str = "auto"
    seed: int | None = None
    """Seeds the seeds that are given to requests without one."""


def split_options(
    model: str | os.PathLike[str], given: dict[str, Any]
) -> tuple[EngineOptions, FrontOptions]:
    engine_names = [field.name for field in fields(EngineOptions)]
    front_names = [field.name for field in fields(FrontOptions)]
    engine: dict[str, Any] = {}
    front: dict[str, Any] = {}
    for name, value in {"model": model, **given}.items():
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if name in engine_names or name in front_names:
            if value is not None:
                (engine if name in engine_names else front)[name] = value
        elif name == "tensor_parallel_size":
            if value not in (1, None):
                raise OptionError("tensor_parallel_size must be 1: there is no tensor parallelism")
        elif name not in _NO_EFFECT:
            near = difflib.get_close_matches(name, engine_names + front_names, n=1, cutoff=0.75)
            hint = f"; did you mean {near[0]!r}?" if near else ""
            raise OptionError(f"Tandem has no option {name!r}{hint}")
    if not isinstance(engine.get("model"), str):
        raise OptionError(f"model must be a path or a name on the hub, not {model!r}")
    return EngineOptions(**engine), FrontOptions(**front)
