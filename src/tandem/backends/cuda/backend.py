"""The CUDA backend: its memory, and each operation as kernel launches."""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import torch
import triton
import triton.language as tl

from tandem.backends.backend import Limits
from tandem.backends.cuda.attention import Attention, LayerCache, Mix
from tandem.backends.cuda.kernels.norm import embed_kernel, gather_normed_kernel
from tandem.backends.cuda.launch import Gpu, Launcher
from tandem.backends.cuda.products import Ending, Products, store_in
from tandem.backends.cuda.program import CudaProgram
from tandem.backends.cuda.rows import Rows
from tandem.backends.cuda.sampler import Sampler
from tandem.backends.cuda.weights import (
    Arrange,
    Matrix,
    alternate,
    load_floats,
    load_matrix,
    pair_rotated_dims,
)
from tandem.backends.ops import Linear
from tandem.checkpoints.types import ModelConfig, Tensor
from tandem.errors import OptionError
from tandem.messages import PAGE_SIZE
from tandem.options import EngineOptions
from tandem.scheduling.plan import Joined, PageRun

_GRAPH_MEMORY = 2**29
"""Left free for graphs, kernels and cuBLAS, which come after the KV pool."""
Method = TypeVar("Method", bound=Callable[..., Any])


def _explain_no_memory(what: str, remedy: str) -> Callable[[Method], Method]:
    def decorate(method: Method) -> Method:
        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return method(*args, **kwargs)
            except torch.OutOfMemoryError:
                free, total = (size / 2**30 for size in torch.cuda.mem_get_info())
                raise OptionError(
                    f"{what} did not fit in GPU memory ({free:.1f} of {total:.1f} GiB are free): "
                    f"{remedy}"
                ) from None

        return cast(Method, guarded)

    return decorate


_loads_weights = _explain_no_memory("the weights", "try --quantization fp8, or a smaller model")
_SMALLER_POOL = "lower --gpu-memory-utilization or --kv-cache-memory-bytes"


@dataclass(frozen=True)
class _Stream:
    """The values are in the backend's buffers. Each norm of a step has its own sums of squares."""

    norm_index: int
    norm: torch.Tensor


@dataclass(frozen=True)
class _Qkv:
    matrix: Matrix
    head_norms: torch.Tensor | None


class CudaBackend:
    steps_in_flight = 2

    @_explain_no_memory(
        "a step's buffers", "lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"
    )
    def __init__(
        self, device: str, config: ModelConfig, limits: Limits, options: EngineOptions
    ) -> None:
        _check(config, options)
        self._config, self._limits, self._options = config, limits, options
        gpu = Gpu.open(device, hopper_features=os.environ.get("TANDEM_CUDA_HOPPER") != "0")
        self._device = gpu.device
        torch.cuda.empty_cache()
        self._free_at_start = torch.cuda.mem_get_info()[0]
        self._kv_dtype = torch.uint8 if options.kv_cache_dtype.startswith("fp8") else torch.bfloat16
        self._page_shape = config.kv_heads, 2, PAGE_SIZE, config.head_dim
        page_values = config.layers * 2 * config.kv_heads * PAGE_SIZE * config.head_dim
        self.page_bytes = page_values * self._kv_dtype.itemsize

        def buffer(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=gpu.device)

        tokens = triton.cdiv(max(limits.step_tokens, limits.rows), 16) * 16
        queries = config.heads * config.head_dim
        self._residual = buffer(tokens, config.hidden_size)
        self._normed = buffer(tokens, config.hidden_size)
        self._squares = buffer(2 * config.layers + 1, tokens, dtype=torch.int64)
        self._rotations = buffer(tokens, config.head_dim, dtype=torch.float32)
        self._slots = buffer(tokens, dtype=torch.int32)
        self._attended = buffer(tokens, queries)
        # These three are never alive at the same time.
        shared = buffer(tokens * max(queries, config.ffn_size, config.hidden_size))
        self._queries, self._gated, self._picked = (
            shared[: tokens * width].view(tokens, width)
            for width in (queries, config.ffn_size, config.hidden_size)
        )
        widest = max(3 * queries, 2 * config.ffn_size, config.hidden_size)
        self._rope = torch.from_numpy(config.rope.table(limits.context)).to(gpu.device)

        self.launch = Launcher(gpu)
        self.products = Products(
            self.launch, buffer(tokens * widest), config.norm_eps, options.deterministic
        )
        self._rows = Rows(self.launch, limits)
        self._attention = Attention(self.launch, config, limits, self._rows, options)
        step = self._attention.step
        self._sampler = Sampler(self.launch, config.vocab_size, limits, self._rows, step)
        self._tokens, self._mix, self._picks = 0, Mix.CHUNKS, 0

    def kv_budget(self) -> int:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        taken = max(self._free_at_start - free, 0)
        return min(int(total * self._options.gpu_memory_utilization) - taken, free) - _GRAPH_MEMORY

    @_explain_no_memory("the KV cache", _SMALLER_POOL)
    def allocate_kv(self, pages: int) -> list[LayerCache]:
        shape = self._config.layers, pages, *self._page_shape
        pool = torch.empty(shape, dtype=self._kv_dtype, device=self._device)
        return [LayerCache(*layer) for layer in zip(pool, self._config.windows, strict=True)]

    def write_rows(self, joined: Sequence[Joined], pages: Sequence[PageRun]) -> None:
        torch.cuda.set_device(self._device)
        self._rows.write(joined, pages)

    @_explain_no_memory("the CUDA graphs", _SMALLER_POOL)
    def capture(
        self, forward: Callable[[], _Stream], head: Callable[[_Stream], Any]
    ) -> CudaProgram:
        def run_layers(tokens: int, mix: Mix) -> None:
            self._tokens, self._mix = tokens, mix
            self._final_stream = forward()

        def run_head(picks: int) -> None:
            self._picks = picks
            head(self._final_stream)

        parts = self.launch, self._limits, self._attention, self._sampler, self._config.vocab_size
        program = CudaProgram(*parts, run_layers, run_head)
        with self.launch.compile_only():
            self._rows.write([], [PageRun(0, 0, [0])])
            program.compile()
        if not self._options.enforce_eager:
            program.capture()
        program.warm_up()
        torch.cuda.synchronize()
        return program

    @_loads_weights
    def pack_norm(self, weight: Tensor) -> torch.Tensor:
        return load_floats(weight, self._device, torch.float32)

    @_loads_weights
    def pack_vocabulary(
        self, embedding: Tensor, head: Tensor | None
    ) -> tuple[torch.Tensor, Matrix]:
        table = load_floats(embedding, self._device, torch.bfloat16)
        return table, Matrix(load_floats(head, self._device, torch.bfloat16) if head else table)

    def pack_qkv(
        self, q: Linear, k: Linear, v: Linear, head_norms: tuple[Tensor, Tensor] | None = None
    ) -> _Qkv:
        head_dim = self._config.head_dim

        def arrange(parts: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat([pair_rotated_dims(part, head_dim) for part in parts[:2]] + parts[2:])

        if head_norms and head_dim != triton.next_power_of_2(head_dim):
            raise OptionError(
                f"on CUDA, QK norm needs a head size that is a power of 2: {head_dim}"
            )
        norms = arrange([self.pack_norm(norm) for norm in head_norms]) if head_norms else None
        return _Qkv(self._pack([q, k, v], arrange), norms)

    def pack_gated(self, gate: Linear, up: Linear) -> Matrix:
        return self._pack([gate, up], alternate)

    def pack_linear(self, linear: Linear) -> Matrix:
        return self._pack([linear], torch.cat)

    @_loads_weights
    def _pack(self, parts: list[Linear], arrange: Arrange) -> Matrix:
        matrix = load_matrix(parts, self._device, self._options.quantization == "fp8", arrange)
        return self.products.prepare(matrix)

    def embed(self, embedding: torch.Tensor, norm: torch.Tensor) -> _Stream:
        self.launch(
            embed_kernel,
            (self._tokens,),
            self._attention.step,
            self._rows.data,
            self._rows.stride,
            self._rows.tokens_at,
            embedding,
            norm,
            self._rope,
            self._residual,
            self._normed,
            self._squares,
            self._squares.stride(0),
            self._rotations,
            self._slots,
            HIDDEN=self._config.hidden_size,
            HEAD_DIM=self._config.head_dim,
            NORMS=len(self._squares),
            num_warps=8,
            first=True,
        )
        return _Stream(0, norm)

    def qkv(self, stream: _Stream, weights: _Qkv) -> tuple[_Stream, _Qkv]:
        """Left to `attend`, where one kernel also rotates and writes to the cache."""
        return stream, weights

    def attend(self, qkv: tuple[_Stream, _Qkv], cache: LayerCache) -> torch.Tensor:
        (stream, weights), config = qkv, self._config
        heads = map(tl.constexpr, (config.heads, config.kv_heads, config.head_dim))
        args = weights.head_norms, self._rotations, self._slots, self._queries, cache.pages, *heads
        width = None if weights.head_norms is None else config.head_dim
        ending = Ending("rotate", args, self._squares[stream.norm_index], width)
        self.products.run(self._normed, self._tokens, weights.matrix, ending)
        self._attention.run(self._queries, cache, self._attended, self._tokens, self._mix)
        return self._attended

    def gated(self, stream: _Stream, weights: Matrix) -> torch.Tensor:
        ending = Ending("gated", (self._gated,), self._squares[stream.norm_index])
        self.products.run(self._normed, self._tokens, weights, ending)
        return self._gated

    def add_linear(
        self, stream: _Stream, x: torch.Tensor, weights: Matrix, norm: torch.Tensor
    ) -> _Stream:
        index = stream.norm_index + 1
        ending = Ending("add", (self._residual, norm, self._normed, self._squares[index]))
        self.products.run(x, self._tokens, weights, ending)
        return _Stream(index, norm)

    def head(self, stream: _Stream, weights: Matrix) -> torch.Tensor:
        self.launch(
            gather_normed_kernel,
            (self._picks,),
            self._sampler.picks,
            self._residual,
            self._squares[stream.norm_index],
            stream.norm,
            self._config.norm_eps,
            self._picked,
            HIDDEN=self._config.hidden_size,
            num_warps=8,
            first=True,
        )
        self.products.run(self._picked, self._picks, weights, store_in(self._sampler.logits))
        return self._sampler.logits


def _check(config: ModelConfig, options: EngineOptions) -> None:
    for name, allowed in (
        ("dtype", ("auto", "bfloat16")),
        ("quantization", (None, "fp8")),
        ("kv_cache_dtype", ("auto", "bfloat16", "fp8", "fp8_e4m3")),
    ):
        if (value := getattr(options, name)) not in allowed:
            choices = " or ".join(filter(None, allowed))
            raise OptionError(f"{name} {value!r} is not available on CUDA: use {choices}")
    if config.ffn_size % 8 or config.head_dim > 256:
        raise OptionError(
            "the CUDA kernels need an FFN size that is a multiple of 8 and a head size up to 256: "
            "use --device portable:cuda"
        )
