"""The CUDA backend's memory and start-up."""

import contextvars
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache, partial

import numpy as np
import torch

from tandem.backends.backend import Limits
from tandem.backends.capabilities import CUDA
from tandem.backends.cuda.adapters import Adapters
from tandem.backends.cuda.attention import Attention
from tandem.backends.cuda.drafts import Drafts
from tandem.backends.cuda.experts import Experts
from tandem.backends.cuda.hosted import Hosted
from tandem.backends.cuda.images import Images
from tandem.backends.cuda.launch import Gpu, Launcher, capture_stream
from tandem.backends.cuda.lowering import Buffers, Kernels, Lowered
from tandem.backends.cuda.matmuls import Matmuls
from tandem.backends.cuda.memory import explain_no_memory
from tandem.backends.cuda.pages import PageCopier
from tandem.backends.cuda.pinning import pin
from tandem.backends.cuda.places import Places
from tandem.backends.cuda.pool import Pool
from tandem.backends.cuda.program import CudaProgram
from tandem.backends.cuda.recurrence import Recurrence
from tandem.backends.cuda.rows import Rows
from tandem.backends.cuda.sampler import Sampler
from tandem.backends.cuda.step import Step
from tandem.backends.cuda.weights import PackedWeights
from tandem.backends.cuda.workspace import Workspace
from tandem.backends.host_experts import HostExperts
from tandem.backends.pages import Copy, PageLayout
from tandem.graph import nodes
from tandem.graph.graph import Graph, vocab_size
from tandem.options import EngineOptions
from tandem.scheduling.plan import Joined, PageRun, TokenRun

_SMALLER_STEPS = "lower --max-num-batched-tokens, --max-num-seqs or --max-model-len"
_SMALLER_POOL = "lower --gpu-memory-utilization or --kv-cache-memory-bytes"


class CudaBackend:
    steps_in_flight = 2

    def __init__(
        self,
        device: str,
        graphs: Sequence[Graph],
        limits: Limits,
        options: EngineOptions,
        host: HostExperts | None = None,
    ) -> None:
        gpu = Gpu.open(device, hopper_features=os.environ.get("TANDEM_CUDA_HOPPER") != "0")
        self.launch = Launcher(gpu)
        self.layout, self.kv_dtype = PageLayout.of(*graphs), CUDA.kv_dtype(options)
        self.page_bytes = self.layout.page_bytes(self.kv_dtype)
        self._eager = options.enforce_eager
        self._is_drafted = options.asks_for_drafts or len(graphs) > 1
        self._copier: PageCopier | None = None
        with explain_no_memory("the experts' slots", "lower --gpu-experts"):
            self.host, hosted = host, Hosted(self.launch, host) if host else None
        with explain_no_memory("a step's buffers", _SMALLER_STEPS):
            pool = Pool(self.layout, self.kv_dtype, gpu.device)
            self.kernels = _open_kernels(self.launch, pool, graphs, limits, options, hosted)
        self.drafts = self.kernels.drafts
        with explain_no_memory("the weights", "try --quantization fp8, or a smaller model"):
            self._programs = [
                CudaProgram(self.kernels, Lowered(self.kernels, graph), limits) for graph in graphs
            ]

    def compile(self, pages: int) -> list[CudaProgram]:
        torch.cuda.set_device(self.launch.gpu.device)
        if self.page_bytes:
            with explain_no_memory("the KV cache", _SMALLER_POOL):
                self.kernels.pool.allocate(pages)
                self._copier = PageCopier(self.launch, self.kernels.pool)
        with explain_no_memory("the CUDA graphs", _SMALLER_POOL):
            # Interrupted, Triton leaves a context variable set that would refuse every later start.
            contextvars.copy_context().run(self._compile_kernels)
            stream = capture_stream(self.launch.gpu.device)
            for program in self._programs:
                if not self._eager:
                    program.capture(stream)
                program.warm_up()
        torch.cuda.synchronize()
        return self._programs

    def _compile_kernels(self) -> None:
        with self.launch.compile_only():
            self.kernels.rows.write([], [PageRun(0, 0, [0])])
            if self._copier:
                self._copier.compile()
            if self._is_drafted:
                self.drafts.compile()
            for program in self._programs:
                program.compile()

    def write_adapter(self, slot: int, factors: Mapping[nodes.LowRank, nodes.Factors]) -> None:
        torch.cuda.set_device(self.launch.gpu.device)
        self.kernels.adapters.write(slot, factors)

    def pin(self, memory: np.ndarray) -> None:
        torch.cuda.set_device(self.launch.gpu.device)
        pin(memory)

    def export_pages(self, pages: Sequence[int], out: np.ndarray, table: int = 0) -> Copy:
        assert self._copier
        return self._copier.export_pages(pages, out, table)

    def import_pages(
        self, pages: Sequence[int], data: np.ndarray, dtype: str, table: int = 0
    ) -> Copy:
        assert self._copier
        return self._copier.import_pages(pages, data, dtype, table)

    def write_rows(
        self, joined: Sequence[Joined], pages: Sequence[PageRun], tokens: Sequence[TokenRun] = ()
    ) -> None:
        torch.cuda.set_device(self.launch.gpu.device)
        if self._copier:
            self._copier.wait_for(pages)
        self.kernels.rows.write(joined, pages, tokens)


def _open_kernels(
    launch: Launcher,
    pool: Pool,
    graphs: Sequence[Graph],
    limits: Limits,
    options: EngineOptions,
    hosted: Hosted | None,
) -> Kernels:
    device, step = launch.gpu.device, Step(launch.gpu, limits)
    rows = Rows(launch, limits, pool.layout.table_lengths(pool.kv_dtype, limits.context))
    workspace = Workspace(device)
    shared = launch, step, rows, pool, workspace, limits, options.deterministic
    attention, recurrence = Attention(*shared), Recurrence(*shared)
    size = max(_scratch_size(graph, limits) for graph in graphs)
    [scratch] = workspace.take((torch.bfloat16, size))
    norms = max(sum(isinstance(node, nodes.Norm) for node in graph.nodes) for graph in graphs)
    matmuls = Matmuls(launch, scratch, options.deterministic)
    places = Places(pool.layout, rows, limits)
    sampler = Sampler(launch, workspace, vocab_size(graphs), limits, rows, step.tokens)
    most_rows = max(limits.step_tokens, limits.logit_rows)
    return Kernels(
        launch,
        step,
        rows,
        pool,
        places,
        Images(launch.gpu, rows, pool, places),
        attention,
        recurrence,
        matmuls,
        cache(partial(Experts, launch, matmuls, workspace, most_rows)),
        hosted,
        sampler,
        Drafts(launch, step, rows, sampler),
        PackedWeights(device, options.quantization),
        Adapters(launch, options.deterministic),
        Buffers(limits.step_tokens, norms, device),
        Buffers(limits.logit_rows, norms, device),
    )


def _scratch_size(graph: Graph, limits: Limits) -> int:
    """Room for any matmul's raw sums, where cuBLAS makes them."""
    head, widths, joined = 0, [0], Counter[nodes.Node]()
    for node in graph.nodes:
        match node:
            case nodes.Linear(role="vocabulary"):
                head = max(head, limits.logit_rows * node.width)
            case nodes.Linear():  # Those of one input may be joined.
                joined[node.x] += node.width
            case nodes.GatedLinear():
                widths.append(2 * node.width)
            case nodes.Attention():
                widths.append(sum(part.width for part in node.inputs.values()))
    return max(head, max(limits.step_tokens, limits.logit_rows) * max([*widths, *joined.values()]))
