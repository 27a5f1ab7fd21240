"""Memory and rows for the portable nodes. Every call returns when its work is done."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from tandem.backends.backend import NONE, Arrays, Batch, Limits, LogitPositions, Sampled, Scores
from tandem.backends.host_experts import HostExperts, experts_of
from tandem.backends.pages import DONE, Copy, PageLayout
from tandem.backends.portable import sampler
from tandem.backends.portable.nodes import Nodes, Step
from tandem.backends.portable.pool import Pool, Run
from tandem.backends.portable.rows import Row
from tandem.checkpoints.types import Tensor
from tandem.errors import OptionError
from tandem.graph.graph import HIDDEN, LOGITS, PREVIOUS, Graph
from tandem.graph.nodes import Embed, Factors, Input, LowRank, Node
from tandem.host import usable_cores
from tandem.options import EngineOptions
from tandem.scheduling.plan import Joined, PageRun, TokenRun


class PortableBackend:
    steps_in_flight = 1
    drafts = None

    def __init__(
        self,
        device: str,
        graphs: Sequence[Graph],
        limits: Limits,
        options: EngineOptions,
        host: HostExperts | None = None,
    ) -> None:
        self.device, self.limits, self._graphs = _usable_device(device), limits, graphs
        if self.device.type == "cpu":
            torch.set_num_threads(options.threads or usable_cores())
        dtype = getattr(torch, options.dtype, _best_dtype(self.device))
        self.kv_dtype = str(getattr(torch, options.kv_cache_dtype, dtype)).removeprefix("torch.")
        self.layout = PageLayout.of(*graphs)
        self.page_bytes = self.layout.page_bytes(self.kv_dtype)
        lengths = self.layout.table_lengths(self.kv_dtype, limits.context)
        self.rows = [Row.empty(limits, lengths) for _ in range(limits.rows)]
        roles = {tensor: role for graph in graphs for tensor, role in graph.weights.items()}
        self.host = host
        for node, layer in host.layers.items() if host else ():
            for stack in node.gate, node.up, node.down:
                for tensor in stack[layer.slots :]:
                    del roles[tensor]
        weights = {
            tensor: self._load(tensor, torch.float32 if role in ("vector", "router") else dtype)
            for tensor, role in roles.items()
        }
        ropes = {node.spec.rope for graph in graphs for node in graph.attention}
        tables = {rope: torch.from_numpy(rope.table(limits.context)) for rope in ropes}
        tables = {rope: table.to(self.device) for rope, table in tables.items()}
        self.nodes = Nodes(dtype, weights, tables, host=host)

    def move_experts(self) -> None:
        """From the checkpoint, since torch cannot read the host's copy."""
        for layer, expert, _, evicted in self.host.residency.moves() if self.host else ():
            node = experts_of(self._graphs)[layer]
            for stack in node.gate, node.up, node.down:
                del self.nodes.weights[stack[evicted]]
                self.nodes.weights[stack[expert]] = self._load(stack[expert], self.nodes.dtype)

    def _load(self, tensor: Tensor, dtype: torch.dtype) -> torch.Tensor:
        # torch knows nothing of NumPy's bfloat16, so go through float32, which holds every type.
        values = torch.from_numpy(tensor.floats().astype(np.float32))
        tensor.release()
        return values.to(dtype).to(self.device)

    def compile(self, pages: int) -> list["PortableProgram"]:
        self._pool = Pool(self.layout, self.kv_dtype, pages, self.device)
        return [PortableProgram(self, graph) for graph in self._graphs]

    def pin(self, memory: np.ndarray) -> None:
        pass

    def export_pages(self, pages: Sequence[int], out: np.ndarray, table: int = 0) -> Copy:
        self._pool.export_pages(pages, out)
        return DONE

    def import_pages(
        self, pages: Sequence[int], data: np.ndarray, dtype: str, table: int = 0
    ) -> Copy:
        self._pool.import_pages(pages, data, dtype, table)
        return DONE

    def write_rows(
        self, joined: Sequence[Joined], pages: Sequence[PageRun], tokens: Sequence[TokenRun] = ()
    ) -> None:
        for request in joined:
            self.rows[request.row].take_over(request)
        for run in pages:
            table = self.rows[run.row].tables[run.table]
            table[run.first : run.first + len(run.pages)] = run.pages
        for new in tokens:
            self.rows[new.row].token_ids[new.first : new.first + len(new.token_ids)] = new.token_ids

    def write_adapter(self, slot: int, factors: Mapping[LowRank, Factors]) -> None:
        self.nodes.adapters[slot] = factors

    def describe(self, batch: Batch) -> Step:
        token_ids, positions, runs = [], [], []
        drafts = np.zeros_like(batch.rows) if batch.drafts is None else batch.drafts
        columns = (column.tolist() for column in (batch.rows, batch.starts, batch.counts, drafts))
        offset = 0
        for index, start, count, guessed in zip(*columns, strict=True):
            row, end = self.rows[index], start + count
            token_ids.append(row.token_ids[start:end])
            positions.append(np.arange(start, end))
            tables = list(map(self.upload, row.tables))
            runs.append(Run(slice(offset, offset + count), start, guessed, tables))
            offset += count
        return Step(
            self.upload(*token_ids), self.upload(*positions), runs, self._pool, batch.images
        )

    def upload(self, *indices: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.concatenate(indices, dtype=np.int64)).to(self.device)


class PortableProgram:
    """Nothing is fused or recorded: each step computes the nodes one by one."""

    def __init__(self, backend: PortableBackend, graph: Graph) -> None:
        self._backend, self._graph = backend, graph
        self._rows = backend.rows
        self._sampled_vocab = backend.limits.sampled_vocab
        self._embed = next((node for node in graph.nodes if isinstance(node, Embed)), None)
        self._last_reader = {x: node for node in graph.nodes for x in node.inputs.values()}
        self._fed: dict[str, torch.Tensor] = {}

    def feed(self, source: "PortableProgram", indices: np.ndarray) -> None:
        hidden = source._values[source._graph.outputs[HIDDEN]]
        self._fed[PREVIOUS] = hidden[self._backend.upload(indices)]

    def forward(self, batch: Batch, inputs: Arrays = NONE, outputs: Arrays = NONE) -> None:
        backend, graph = self._backend, self._graph
        backend.move_experts()
        self._step = backend.describe(batch)
        self._values = values = dict[Node, torch.Tensor]()
        given = self._fed | {n: torch.tensor(x, device=backend.device) for n, x in inputs.items()}
        for node in graph.nodes:
            if isinstance(node, Input):
                values[node] = given[node.name]
            elif node is not graph.outputs.get(LOGITS):
                read = node.inputs.values()
                values[node] = backend.nodes.compute(
                    node, self._step, *map(values.__getitem__, read)
                )
                if node is self._embed and (images := batch.images) and len(images.places):
                    rows = torch.from_numpy(images.rows).to(backend.device)
                    values[node][backend.upload(images.places)] = rows
                for x in set(read) - set(graph.outputs.values()):
                    if self._last_reader[x] is node:
                        del values[x]
        for name, out in outputs.items():
            torch.from_numpy(out).copy_(values[graph.outputs[name]])

    def sample(
        self,
        wanted: LogitPositions,
        masks: Mapping[int, np.ndarray],
        top: int | None,
        processed: Sequence[int] = (),
    ) -> Callable[[], Sampled]:
        self._scored = logits = self.logits(wanted)
        token_ids = np.zeros(len(logits), np.int32)
        for number, (index, position) in enumerate(zip(wanted.rows, wanted.positions, strict=True)):
            row, following = self._rows[index], int(position) + 1
            draw = logits[number], row, following, masks.get(number), self._sampled_vocab
            token_ids[number] = sampler.draw(*draw)
            if number in processed:
                sampler.process(*draw)
            row.token_ids[following] = max(token_ids[number], 0)
        scores = None if top is None else sampler.score(logits, token_ids, top, self._sampled_vocab)
        return lambda: Sampled(token_ids, scores)

    def score(self, wanted: LogitPositions, top: int) -> Callable[[], Scores]:
        places = zip(wanted.rows, wanted.positions, strict=True)
        following = np.array([self._rows[row].token_ids[at + 1] for row, at in places], np.int64)
        self._scored = self.logits(wanted)
        scores = sampler.score(self._scored, following, top, self._sampled_vocab)
        return lambda: scores

    def step_seconds(self) -> dict[int, float]:
        return {}

    def scored_logits(self, numbers: list[int]) -> Callable[[], np.ndarray]:
        logits = self._scored[numbers]
        return lambda: logits

    def logits(self, wanted: LogitPositions) -> np.ndarray:
        head, indices = self._graph.outputs[LOGITS], self._backend.upload(wanted.indices)
        inputs = (self._values[x][indices] for x in head.inputs.values())
        return self._backend.nodes.compute(head, self._step, *inputs).cpu().numpy()


def _usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).cpu()
    # torch raises all of these, depending on which devices it was built for.
    except (AssertionError, ImportError, RuntimeError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise OptionError(f"torch cannot use device {name!r}: {reason}") from None
    return device


def _best_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    if device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.float16
    return torch.bfloat16
