"""Each operation of `backends/ops.py` as kernel launches, over buffers that are allocated once."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from tandem.backends.backend import Limits
from tandem.backends.cuda.attention import Attention, LayerCache, Mix
from tandem.backends.cuda.kernels.copies import pick_kernel
from tandem.backends.cuda.kernels.norm import embed_kernel, rms_norm_kernel
from tandem.backends.cuda.launch import Launcher
from tandem.backends.cuda.memory import explain_no_memory
from tandem.backends.cuda.pages import PageCopier
from tandem.backends.cuda.products import Ending, Products, store_in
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
from tandem.options import EngineOptions
from tandem.scheduling.plan import PageRun

_loads_weights = explain_no_memory("the weights", "try --quantization fp8, or a smaller model")


@dataclass(frozen=True)
class Stream:
    """Each norm of a step has its own sums of squares; see `kernels/norm.py`."""

    norm_index: int
    norm: torch.Tensor


@dataclass(frozen=True)
class QkvWeights:
    matrix: Matrix
    head_norms: torch.Tensor | None


class Buffers:
    def __init__(self, config: ModelConfig, rows: int, device: torch.device) -> None:
        def zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
            return torch.zeros(shape, dtype=dtype, device=device)

        rows, queries = triton.cdiv(rows, 16) * 16, config.heads * config.head_dim
        self.residual = zeros(rows, config.hidden_size)
        self.normed = zeros(rows, config.hidden_size)
        self.squares = zeros(2 * config.layers + 1, rows, dtype=torch.int64)
        self.attended = zeros(rows, queries)
        # These two are never alive at the same time.
        shared = zeros(rows * max(queries, config.ffn_size))
        self.queries = shared[: rows * queries].view(rows, -1)
        self.gated = shared[: rows * config.ffn_size].view(rows, -1)


class CudaOps:
    def __init__(
        self, launch: Launcher, config: ModelConfig, limits: Limits, options: EngineOptions
    ) -> None:
        self.launch, self.config, self.limits, self.options = launch, config, limits, options
        self.device = device = launch.gpu.device
        self.rows = Rows(launch, limits)
        self.copier: PageCopier | None = None
        self.attention = Attention(launch, config, limits, self.rows, options)
        self.sampler = Sampler(launch, config.vocab_size, limits, self.rows, self.attention.step)
        widest = max(3 * config.heads * config.head_dim, 2 * config.ffn_size, config.hidden_size)
        size = max(limits.step_tokens, limits.rows) * widest
        scratch = torch.zeros(size, dtype=torch.bfloat16, device=device)
        self.products = Products(launch, scratch, config.norm_eps, options.deterministic)

        self.of_tokens = self.buffers = Buffers(config, limits.step_tokens, device)
        self.of_picks = Buffers(config, limits.rows, device)
        self.rope = torch.from_numpy(config.rope.table(limits.context)).to(device)
        self._rotations = torch.zeros(limits.step_tokens, config.head_dim, device=device)
        self._slots = torch.zeros(limits.step_tokens, dtype=torch.int32, device=device)
        self._for_picks: list[tuple[torch.Tensor, Matrix, Ending]] = []

        self.tokens, self.mix, self.picks = 0, Mix.CHUNKS, 0
        """The sizes to launch for: the first two before the layers, the last before the head."""

    def compile_writes(self) -> None:
        """Under `compile_only`: the kernels that write rows and pages between steps."""
        self.rows.write([], [PageRun(0, 0, [0])])
        if self.copier:
            self.copier.compile()

    @_loads_weights
    def pack_norm(self, weight: Tensor) -> torch.Tensor:
        return load_floats(weight, self.device, torch.float32)

    @_loads_weights
    def pack_vocabulary(
        self, embedding: Tensor, head: Tensor | None
    ) -> tuple[torch.Tensor, Matrix]:
        table = load_floats(embedding, self.device, torch.bfloat16)
        return table, Matrix(load_floats(head, self.device, torch.bfloat16) if head else table)

    def pack_qkv(
        self, q: Linear, k: Linear, v: Linear, head_norms: tuple[Tensor, Tensor] | None = None
    ) -> QkvWeights:
        head_dim = self.config.head_dim

        def arrange(parts: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat([pair_rotated_dims(part, head_dim) for part in parts[:2]] + parts[2:])

        if head_norms and head_dim.bit_count() != 1:
            raise OptionError(f"on CUDA, QK norm needs a power of 2 as head size, not {head_dim}")
        norms = arrange([self.pack_norm(norm) for norm in head_norms]) if head_norms else None
        return QkvWeights(self._pack([q, k, v], arrange), norms)

    def pack_gated(self, gate: Linear, up: Linear) -> Matrix:
        return self._pack([gate, up], alternate)

    def pack_linear(self, linear: Linear) -> Matrix:
        return self._pack([linear], torch.cat)

    @_loads_weights
    def _pack(self, parts: list[Linear], arrange: Arrange) -> Matrix:
        quantize = bool(self.options.quantization)
        return self.products.prepare(load_matrix(parts, self.device, quantize, arrange))

    def embed(self, embedding: torch.Tensor, norm: torch.Tensor) -> Stream:
        self.buffers = buffers = self.of_tokens
        self._for_picks = []
        self.launch(
            embed_kernel,
            (self.tokens,),
            self.attention.step,
            self.rows.data,
            self.rows.stride,
            self.rows.tokens_at,
            embedding,
            norm,
            self.rope,
            buffers.residual,
            buffers.normed,
            buffers.squares,
            buffers.squares.stride(0),
            self._rotations,
            self._slots,
            HIDDEN=self.config.hidden_size,
            HEAD_DIM=self.config.head_dim,
            NORMS=len(buffers.squares),
            num_warps=8,
            first=True,
        )
        return Stream(0, norm)

    def qkv(self, stream: Stream, weights: QkvWeights) -> tuple[Stream, QkvWeights]:
        """Left to `attend`, where one kernel also rotates and writes to the cache."""
        return stream, weights

    def attend(self, qkv: tuple[Stream, QkvWeights], cache: LayerCache) -> torch.Tensor:
        (stream, weights), config, buffers = qkv, self.config, self.buffers
        heads = map(tl.constexpr, (config.heads, config.kv_heads, config.head_dim))
        args = weights.head_norms, self._rotations, self._slots, buffers.queries, cache.pages
        width = None if weights.head_norms is None else config.head_dim
        ending = Ending("rotate", (*args, *heads), buffers.squares[stream.norm_index], width)
        self._multiply(buffers.normed, weights.matrix, ending)
        self.attention.run(buffers.queries, cache, buffers.attended, self.tokens, self.mix)
        # Past the last attention only the picked tokens matter, so the rest waits for the head.
        if cache.last:
            self.buffers = self.of_picks
        return self.buffers.attended

    def gated(self, stream: Stream, weights: Matrix) -> torch.Tensor:
        buffers = self.buffers
        ending = Ending("gated", (buffers.gated,), buffers.squares[stream.norm_index])
        self._multiply(buffers.normed, weights, ending)
        return buffers.gated

    def add_linear(
        self, stream: Stream, x: torch.Tensor, weights: Matrix, norm: torch.Tensor
    ) -> Stream:
        buffers, index = self.buffers, stream.norm_index + 1
        args = buffers.residual, norm, buffers.normed, buffers.squares[index]
        self._multiply(x, weights, Ending("add", args))
        return Stream(index, norm)

    def head(self, stream: Stream, weights: Matrix) -> torch.Tensor:
        tokens, picked, hidden = self.of_tokens, self.of_picks, self.config.hidden_size
        self.launch(
            pick_kernel,
            (self.picks,),
            self.sampler.picks,
            (tokens.residual, picked.residual),
            (tokens.attended, picked.attended),
            picked.squares,
            picked.squares.stride(0),
            HIDDEN=hidden,
            ATTENDED=picked.attended.shape[1],
            NORMS=len(picked.squares),
            num_warps=8,
            first=True,
        )
        for x, matrix, ending in self._for_picks:
            self.products.run(x, self.picks, matrix, ending)
        self.launch(
            rms_norm_kernel,
            (self.picks,),
            picked.residual,
            picked.squares[stream.norm_index],
            stream.norm,
            self.config.norm_eps,
            picked.normed,
            HIDDEN=hidden,
            num_warps=8,
        )
        self.products.run(picked.normed, self.picks, weights, store_in(self.sampler.logits))
        return self.sampler.logits

    def _multiply(self, x: torch.Tensor, matrix: Matrix, ending: Ending) -> None:
        if self.buffers is self.of_picks:
            self._for_picks.append((x, matrix, ending))
        else:
            self.products.run(x, self.tokens, matrix, ending)
