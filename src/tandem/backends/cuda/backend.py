"""The CUDA backend's memory and start-up."""

import contextvars
import os
from collections.abc import Callable, Sequence

import numpy as np
import torch

from tandem.backends.backend import Limits
from tandem.backends.choose import CUDA
from tandem.backends.cuda.attention import LayerCache
from tandem.backends.cuda.launch import Gpu, Launcher
from tandem.backends.cuda.memory import explain_no_memory
from tandem.backends.cuda.ops import CudaOps, Stream
from tandem.backends.cuda.pages import PageCopier
from tandem.backends.cuda.pinning import pin
from tandem.backends.cuda.program import CudaProgram
from tandem.backends.cuda.split import CudaAttention, CudaSegments
from tandem.backends.ops import Stages
from tandem.backends.pages import Copy, exported_page_bytes
from tandem.checkpoints.types import ModelConfig
from tandem.errors import OptionError
from tandem.messages import PAGE_SIZE
from tandem.options import EngineOptions
from tandem.scheduling.plan import Joined, PageRun, TokenRun

_GRAPH_MEMORY = 2**29
"""Left free for graphs, kernels and cuBLAS, which come after the KV pool."""
_SMALLER_STEPS = "lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"
_SMALLER_POOL = "lower --gpu-memory-utilization or --kv-cache-memory-bytes"


class CudaBackend(CudaOps):
    steps_in_flight = 2

    @explain_no_memory("a step's buffers", _SMALLER_STEPS)
    def __init__(
        self, device: str, config: ModelConfig, limits: Limits, options: EngineOptions
    ) -> None:
        _check(config, options)
        gpu = Gpu.open(device, hopper_features=os.environ.get("TANDEM_CUDA_HOPPER") != "0")
        torch.cuda.empty_cache()
        self._free_at_start = torch.cuda.mem_get_info()[0]
        super().__init__(Launcher(gpu), config, limits, options)
        self.kv_dtype = "fp8" if options.kv_cache_dtype.startswith("fp8") else "bfloat16"
        self._kv_dtype = torch.uint8 if self.kv_dtype == "fp8" else torch.bfloat16
        self.page_bytes = exported_page_bytes(config, self.kv_dtype)

    def kv_budget(self) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        taken = max(self._free_at_start - free, 0)
        return min(int(total * self.options.gpu_memory_utilization) - taken, free) - _GRAPH_MEMORY

    @explain_no_memory("the KV cache", _SMALLER_POOL)
    def allocate_kv(self, pages: int) -> list[LayerCache]:
        config = self.config
        shape = config.layers, pages, config.kv_heads, 2, PAGE_SIZE, config.head_dim
        pool = torch.empty(shape, dtype=self._kv_dtype, device=self.device)
        self.copier = PageCopier(self.launch, pool)
        return [
            LayerCache(pool[layer], window, last=layer == config.layers - 1)
            for layer, window in enumerate(config.windows)
        ]

    def pin(self, memory: np.ndarray) -> None:
        torch.cuda.set_device(self.device)
        pin(memory)

    def export_pages(self, pages: Sequence[int], out: np.ndarray) -> Copy:
        assert self.copier
        return self.copier.export_pages(pages, out)

    def import_pages(self, pages: Sequence[int], data: np.ndarray, dtype: str) -> Copy:
        assert self.copier
        return self.copier.import_pages(pages, data, dtype)

    def write_rows(
        self, joined: Sequence[Joined], pages: Sequence[PageRun], tokens: Sequence[TokenRun] = ()
    ) -> None:
        torch.cuda.set_device(self.device)
        if self.copier:
            self.copier.wait_for(pages)
        self.rows.write(joined, pages, tokens)

    @explain_no_memory("the CUDA graphs", _SMALLER_POOL)
    def capture(
        self, forward: Callable[[], Stream], head: Callable[[Stream], torch.Tensor]
    ) -> CudaProgram:
        program = CudaProgram(self, forward, head)
        # Interrupted, Triton leaves a context variable set that would refuse every later start.
        contextvars.copy_context().run(program.compile)
        if not self.options.enforce_eager:
            program.capture()
        program.warm_up()
        torch.cuda.synchronize()
        return program

    @explain_no_memory("a micro-batch's buffers", _SMALLER_STEPS)
    def segments(self, model: Stages) -> CudaSegments:
        return CudaSegments(self, model)

    @explain_no_memory("a micro-batch's buffers", _SMALLER_POOL)
    def attention_alone(self, caches: Sequence[LayerCache]) -> CudaAttention:
        return CudaAttention(self, caches)


def _check(config: ModelConfig, options: EngineOptions) -> None:
    CUDA.check(options)
    if config.ffn_size % 8 or config.head_dim > 256:
        raise OptionError(
            "the CUDA kernels need an FFN size that is a multiple of 8 and a head size up to 256: "
            "use --device portable:cuda"
        )
