"""How one engine is set up. Names follow vLLM's, so that its scripts and flags carry over."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """None leaves a value to the checkpoint or the device."""

    model: str
    revision: str | None = None
    load_format: str = "auto"
    dtype: str = "auto"
    quantization: str | None = None

    device: str = "auto"
    threads: int | None = None
    enforce_eager: bool = False
    deterministic: bool = False

    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    scheduling_policy: str = "fcfs"

    gpu_memory_utilization: float = 0.9
    kv_cache_memory_bytes: int | None = None
    kv_cache_dtype: str = "auto"
    enable_prefix_caching: bool = True
