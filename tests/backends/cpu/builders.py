"""Random weights of every type, in memory, and small models made of them. Needs no torch."""

import zlib

import gguf
import ml_dtypes
import numpy as np

from tandem.backends.backend import Batch, Limits, LogitPositions
from tandem.backends.choose import choose_device
from tandem.backends.cpu.device import native
from tandem.checkpoints.gguf.blocks import TYPES as FORMATS
from tandem.checkpoints.types import Tensor
from tandem.graph.graph import LOGITS, Graph
from tandem.kvcache.groups import blocks_for
from tandem.messages import PAGE_SIZE, Sampling
from tandem.models.families.mistral import Mistral
from tandem.models.weights import Scope
from tandem.options import EngineOptions
from tandem.scheduling.plan import Joined, PageRun

FLOATS = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}
TYPES = native.weight_types()
SILU = native.Activation(native.Function.silu)
NOTHING = np.empty(0, np.float32)
# Where a block keeps its float16 factors. Any bits are valid in the rest.
_FACTOR_OFFSETS = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2)}
_FACTOR_OFFSETS |= {"Q6_K": (208,), "Q2_K": (80, 82), "Q3_K": (108,)}


def ints(*values):
    return np.array(values, np.int32)


def block_inputs(dtype):
    return gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]][0]


class ArrayTensor(Tensor):
    def __init__(self, values, dtype, shape, name="tensor"):
        self.values, self.dtype, self.shape, self.name = values, dtype, shape, name
        self.format = None if dtype in FLOATS else FORMATS[dtype][0]

    def read(self):
        return self.values

    def floats(self):
        if self.dtype in FLOATS:
            return self.values
        return gguf.dequantize(self.values, gguf.GGMLQuantizationType[self.dtype])

    def bytes(self):
        return self.values.reshape(-1).view(np.uint8)


def random_tensor(dtype, outputs, inputs, seed=0):
    """Its rows have a length near 1."""
    rng, shape = np.random.default_rng(seed), (outputs, inputs)
    if dtype in FLOATS:
        values = rng.standard_normal(shape, np.float32) / np.float32(inputs**0.5)
        return ArrayTensor(values.astype(FLOATS[dtype]), dtype, shape)
    per_block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[dtype]]
    blocks = rng.integers(0, 256, (outputs * inputs // per_block, block_bytes), np.uint8)
    tensor = ArrayTensor(blocks.reshape(outputs, -1), dtype, shape)
    if dtype == "MXFP4":  # Its scale is a power of two, and its values spread by about 6.
        blocks[:, 0] = 128 - round(np.log2(6 * inputs**0.5)) - rng.integers(0, 2, len(blocks))
        return tensor
    offsets = [offset // 2 for offset in _FACTOR_OFFSETS.get(dtype, (0,))]
    factors = rng.uniform(0.5, 1, (len(blocks), len(offsets)))
    factors *= rng.choice([-1, 1], factors.shape)
    blocks.view(np.float16)[:, offsets] = factors
    spread = ArrayTensor(tensor.values[:8], dtype, shape).floats().std()
    blocks.view(np.float16)[:, offsets] = factors / spread / inputs**0.5
    return tensor


def pack(device, tensor, bias=NOTHING, packed=None):
    dtype = tensor.dtype
    return native.Matrix(device, dtype, packed or dtype, *tensor.shape, tensor.bytes(), bias)


def buffer_of(values):
    buffer = native.Buffer(*values.shape)
    buffer.array()[:] = values
    return buffer


def run_on_rows(program, count):
    program.run_gathered(np.arange(count, dtype=np.int32), count)


def multiply(device, x, weights, gate=None, onto=None):
    out = native.Buffer(len(x), weights.outputs) if onto is None else buffer_of(onto)
    program = native.Program(device)
    matmul = native.Matmul(weights, gate, out, *[SILU] * bool(gate))
    program.matmul(buffer_of(x), [matmul], onto is not None, 1)
    run_on_rows(program, len(x))
    return out.array()


def small_config(**changes):
    fields = {
        "vocab_size": 203,
        "hidden_size": 256,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 32,
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 1024,
        "sliding_window": 150,
        "layer_types": ("sliding_attention", "full_attention"),
        "tie_word_embeddings": True,
    }
    return Mistral(**fields | changes)


class RandomWeights:
    """Stands in for a checkpoint's, and makes up whatever it is asked for."""

    def __init__(self, dtype):
        self.dtype, self.tensors = dtype, {}

    def take(self, name, shape):
        if len(shape) == 1:
            return ArrayTensor(np.ones(shape, np.float32), "F32", shape, name)
        return random_tensor(self.dtype, *shape, seed=zlib.crc32(name.encode()))


class Runner:
    """A model on the CPU backend. Row r owns pages r, r + rows and so on, in each table's part."""

    def __init__(self, weights, config=None, rows=8, step_tokens=512, **options):
        config = config or small_config()
        self.limits = Limits(
            rows=rows,
            logit_rows=rows,
            step_tokens=step_tokens,
            context=config.context_length,
            sampled_vocab=config.vocab_size,
        )
        graph = Graph({LOGITS: config.forward(Scope(weights, ()))})
        options = EngineOptions(model="", **options)
        self.backend = choose_device("cpu").open([graph], self.limits, options)
        self.tables, self.part = (
            self.backend.layout.kv_tables,
            rows * blocks_for(self.limits.context),
        )
        [self.program] = self.backend.compile(self.tables * self.part)

    def join(self, row, token_ids, sampling=None, shared_pages=()):
        pages = [row + self.limits.rows * i for i in range(len(token_ids) // PAGE_SIZE + 1)]
        pages[: len(shared_pages)] = shared_pages
        joined = Joined(row, token_ids, len(token_ids), sampling or Sampling())
        tables = [[page + table * self.part for page in pages] for table in range(self.tables)]
        self.backend.write_rows([joined], [PageRun(row, 0, t, n) for n, t in enumerate(tables)])
        return pages

    def forward(self, *runs):
        """Each run is (row, start, count). Returns their last tokens' logit positions."""
        rows, starts, counts = np.array(runs, np.int32).T.copy()
        self.program.forward(Batch(rows, starts, counts))
        return LogitPositions(counts.cumsum(dtype=np.int32) - 1, rows, starts + counts - 1)

    def last_logits(self, *runs):
        return self.program.logits(self.forward(*runs))
