"""Each kind of node, alone and in arrangements that no family has, against the portable backend."""

from dataclasses import replace
from typing import get_args

import ml_dtypes
import numpy as np
import pytest

from tandem.backends.backend import Batch, ImageBatch
from tandem.checkpoints.types import ArrayTensor
from tandem.graph.graph import LOGITS, Graph
from tandem.graph.nodes import (
    Activation,
    Attention,
    AttentionSpec,
    Concat,
    DeltaRule,
    DeltaSpec,
    Elementwise,
    Embed,
    Experts,
    GatedLinear,
    Glu,
    Input,
    Linear,
    Matrix,
    Norm,
    Rope,
    Routing,
    ShortConv,
)
from tests.support.driver import Driver
from tests.support.oracle import rms

WIDTH, VOCAB = 72, 50
CHUNKS = [21, 1, 1, 70, 3]


def rounded(values):
    """To values that every backend holds exactly, so that all route alike."""
    return values.astype(ml_dtypes.bfloat16).astype(np.float32)


class Parts:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.x = Input("x", WIDTH)

    def tensor(self, *shape):
        return ArrayTensor("t", rounded(self.rng.normal(0, shape[-1] ** -0.5, shape)))

    def vector(self, size):
        return ArrayTensor("t", rounded(self.rng.normal(1, 0.3, size)))

    def matrix(self, outputs, inputs, bias=False):
        return Matrix(self.tensor(outputs, inputs), self.tensor(outputs) if bias else None)

    def embed(self):
        return Embed(self.tensor(VOCAB, WIDTH))

    def norm(self, x):
        return Norm(x, self.vector(x.width), 1e-3)

    def linear(self, x, outputs=WIDTH, bias=False):
        return Linear(x, self.matrix(outputs, x.width, bias))

    def gated(self, x, bias=False):
        return GatedLinear(x, self.matrix(40, x.width, bias), self.matrix(40, x.width, bias))

    def experts(self, x, renormalise=True, top_k=3):
        gate, up = (tuple(self.tensor(24, WIDTH) for _ in range(6)) for _ in range(2))
        down = tuple(self.tensor(WIDTH, 24) for _ in range(6))
        return Experts(x, Routing(self.tensor(6, WIDTH), top_k, renormalise), gate, up, down)

    def routed(self, x, **own):
        node = self.experts(x)
        return replace(node, routing=replace(node.routing, **own))

    def attention(self, q, k, v, head_norms=False, pairs=16, head_dim=32, **own):
        rope = Rope(tuple(100.0 ** -(np.arange(pairs) / 16)), 1.1)
        sizes = {"heads": q.width // head_dim, "kv_heads": k.width // head_dim}
        spec = AttentionSpec(**sizes, head_dim=head_dim, rope=rope, norm_eps=1e-2, **own)
        norms = (self.vector(head_dim), self.vector(head_dim)) if head_norms else ()
        return Attention(q, k, v, spec, norms)

    def conv(self, x, taps=4, **own):
        return ShortConv(x, self.tensor(x.width, taps), **own)

    def delta(self, make, key_heads=2, key_dim=32, value_dim=16, tiled=False):
        """`make(width)` gives each input."""
        sizes = {"key_heads": key_heads, "key_dim": key_dim, "value_dim": value_dim}
        spec = DeltaSpec(**sizes, value_heads=4, norm_eps=1e-4, tiled=tiled)
        widths = 2 * key_heads * key_dim + 4 * value_dim, 4 * value_dim, 4, 4
        decay = ArrayTensor("t", np.float32([-0.01, -0.2, -1, -16]))
        return DeltaRule(*map(make, widths), spec, decay, self.vector(4), self.vector(value_dim))

    def given(self, width):
        return Input(f"given {self.rng.integers(1 << 30)}", width)

    def projected(self, x, **own):
        return self.attention(*(self.linear(x, size, True) for size in (192, 64, 64)), **own)

    def head(self, x, bias=False):
        return Linear(x, self.matrix(VOCAB, x.width, bias), "vocabulary")


def norms_after_each_block(p):
    x = p.embed()
    x += p.norm(p.linear(p.projected(x)))
    x += p.norm(p.linear(p.gated(x)))
    return {LOGITS: p.head(x, bias=True)}


def blocks_side_by_side(p):
    x = p.embed()
    normed = p.norm(x)
    x = x + p.linear(p.projected(normed)) + p.linear(p.gated(normed))
    return {LOGITS: p.head(p.norm(x))}


def a_residual_that_is_read_again(p):
    normed = p.norm(p.x + p.linear(p.norm(p.x)))
    return {"y": p.linear(normed) + p.x}


def a_residual_whose_matmul_is_added_later(p):
    early = p.linear(p.x)
    normed = p.norm(p.x + p.linear(p.norm(p.x)))
    return {"y": p.norm(p.linear(normed) + early)}


def hidden_states_beside_logits(p):
    x = p.embed()
    x += p.linear(p.projected(p.norm(x)))
    hidden = p.norm(x + p.linear(p.gated(p.norm(x))))
    return {"hidden": hidden, LOGITS: p.head(hidden)}


def keys_as_values(p):
    keys = p.linear(p.x, 64)
    return {"y": p.attention(p.linear(p.x, 192), keys, keys)}


def raw_heads(p, **own):
    return {"y": p.attention(Input("q", 192), Input("k", 64), Input("v", 64), **own)}


def layers_that_differ(p):
    """In heads, head size, RoPE and window. The last reads the first's keys and values."""
    first = replace(p.attention(*map(p.given, (512, 256, 256)), True, 32, 256), shares="first")
    return {
        "first": first,
        "windowed": p.attention(*map(p.given, (192, 64, 64)), window=9),
        "wide": p.attention(*map(p.given, (1024, 512, 512)), False, 64, 512),
        "sharing": replace(first, q=p.given(512), k=None, v=None, head_norms=first.head_norms[:1]),
    }


def a_recurrent_hybrid(p):
    x = p.embed()
    normed = p.norm(x)
    rule = p.delta(lambda width: p.linear(normed, width))
    x += p.linear(replace(rule, qkv=p.conv(rule.qkv, activation="silu")))
    normed = p.norm(x)
    q, k, v, gate = (p.linear(normed, width) for width in (192, 64, 64, 192))
    x += p.linear(Elementwise(gate, "sigmoid", p.attention(q, k, v, True, 4)))
    return {LOGITS: p.head(p.norm(x))}


def experts_of_gpt_oss(p):
    biases = p.tensor(6, 24), p.tensor(6, 24), p.tensor(6, WIDTH)
    node = p.routed(p.x, bias=p.tensor(6))
    return {"y": replace(node, glu=Glu(limit=1.0, alpha=1.702), biases=biases)}


def experts_of_gemma(p):
    other, node = p.given(WIDTH), p.routed(p.x, expert_scales=p.vector(6))
    return {"y": replace(node, glu=Glu("gelu_tanh"), router_input=other)}


def a_huge_residual(p):
    """Gemma's reaches 700,000 in a few columns, far past what float16 holds."""
    table = p.tensor(VOCAB, WIDTH).floats().copy()
    table[:, 5], table[::2, 40] = 700_000, -300_000
    x = Embed(ArrayTensor("t", rounded(table)))
    for block in (p.projected, p.gated, lambda x: p.delta(lambda width: p.linear(x, width))):
        x += p.norm(p.linear(block(p.norm(x)))) * 30_000
    x += p.linear(replace(p.gated(x), glu=Glu("gelu_tanh"))) * 1e-5
    return {"x": x, LOGITS: replace(p.head(p.norm(x)), softcap=30.0)}


GRAPHS = {
    "embed": lambda p: {"y": p.embed() * 12},
    "norm": lambda p: {"y": p.norm(p.x) * 0.5},
    "add": lambda p: {"y": p.x + Input("other", WIDTH)},
    "linear": lambda p: {"y": p.linear(p.x, 100, bias=True) * 0.3},
    "gated linear": lambda p: {"y": p.gated(p.x, bias=True)},
    "experts": lambda p: {"y": p.experts(p.x) * 0.3},
    "experts, not renormalised": lambda p: {"y": p.experts(p.x, False, 1)},
    "experts, added": lambda p: {"y": p.norm(Input("other", WIDTH) + p.experts(p.x, top_k=6) * 2)},
    "attention": raw_heads,
    "attention, with all it has": lambda p: raw_heads(p, head_norms=True, window=9, scale=0.3),
    "attention, projected": lambda p: {"y": p.projected(p.norm(p.x), head_norms=True, scale=0.1)},
    "attention, partly turned": lambda p: raw_heads(p, pairs=4, query_growth=(0.3, 20)),
    "attention, not turned": lambda p: raw_heads(p, pairs=0, value_norm=True, softcap=1.5),
    "attention, with sinks": lambda p: {"y": replace(raw_heads(p)["y"], sinks=p.vector(6))},
    "attention, past the first": lambda p: {"y": replace(raw_heads(p)["y"], skips_first=True)},
    "concatenation": lambda p: {"y": p.linear(Concat(p.norm(p.embed()), p.given(40)))},
    "norm, by stretches": lambda p: {"y": Norm(p.x, p.vector(24), 1e-3)},
    "add, scaled": lambda p: {"y": (p.x + p.given(WIDTH)) * 0.7},
    "linear, capped": lambda p: {LOGITS: replace(p.head(p.embed()) * 20, softcap=3.0)},
    "gated linear, GELU": lambda p: {"y": replace(p.gated(p.x), glu=Glu("gelu_tanh"))},
    "gated linear, clamped": lambda p: {"y": replace(p.gated(p.x), glu=Glu(limit=1.0, alpha=1.7))},
    "experts, by sigmoids": lambda p: {
        "y": p.routed(p.x, scoring="sigmoid", choice_bias=p.tensor(6))
    },
    "activations": lambda p: {name: Elementwise(p.x, name) for name in get_args(Activation)},
    "product": lambda p: {"y": Elementwise(p.x, "gelu_tanh", p.given(3 * WIDTH), WIDTH)},
    "product, by one factor": lambda p: {"y": Elementwise(p.linear(p.x, 1), "sigmoid", p.x)},
    "short convolution": lambda p: {"y": p.conv(p.given(600), activation="silu")},
    "short convolution, biased": lambda p: {"y": p.conv(p.x, 3, bias=p.vector(WIDTH))},
    "delta rule": lambda p: {"y": p.delta(p.given)},
    "delta rule, tiled": lambda p: {"y": p.delta(p.given, 2, 128, 128, tiled=True)},
    **{
        make.__name__: make
        for make in (
            norms_after_each_block,
            blocks_side_by_side,
            a_residual_that_is_read_again,
            a_residual_whose_matmul_is_added_later,
            hidden_states_beside_logits,
            keys_as_values,
            layers_that_differ,
            a_recurrent_hybrid,
            experts_of_gpt_oss,
            experts_of_gemma,
            a_huge_residual,
        )
    },
}


def compute(graph, device):
    driver, rng, start = Driver(graph, device, step_tokens=80), np.random.default_rng(1), 0
    driver.join(3, rng.integers(driver.vocab_size, size=sum(CHUNKS)).tolist())
    found = {name: [] for name in graph.outputs}
    for count in CHUNKS:
        inputs = {n: rounded(rng.normal(size=(count, x.width))) for n, x in graph.inputs.items()}
        wanted = {name: x for name, x in graph.outputs.items() if name != LOGITS}
        outputs = {n: np.full((count, x.width), np.nan, np.float32) for n, x in wanted.items()}
        places = driver.forward([(3, start, count)], inputs, outputs)
        if LOGITS in found:
            outputs[LOGITS] = driver.logits(places)
        for name, values in outputs.items():
            found[name].append(values)
        start += count
    return found


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
@pytest.mark.parametrize("name", GRAPHS)
def test_against_the_portable_backend(device, name):
    graph = Graph(GRAPHS[name](Parts()))
    # The CPU's only rounding is that of its KV cache. CUDA rounds every value to 8 bits.
    most = 2e-2 if device == "cuda" else 2e-3 if graph.attention else 1e-5
    ours, exact = compute(graph, device), compute(graph, "portable")
    for output in graph.outputs:
        for found, right in zip(ours[output], exact[output], strict=True):
            assert rms(found - right) < most * rms(right)


@pytest.mark.parametrize("device", ["cpu", "cuda"], indirect=True)
def test_images_turn_a_piece_that_has_no_embedding(device):
    """An image, then text that lags behind its positions, and then a step with neither."""
    p = Parts()
    graph = Graph({"y": p.attention(*map(p.given, (64, 32, 32)))})
    apart = np.random.default_rng(0).integers(9, size=(20, 16), dtype=np.int32)
    steps = [(0, 20, apart), (20, 2, np.int32([[9] * 16, [10] * 16])), (22, 1, None)]

    def run(device):
        driver, rng = Driver(graph, device, step_tokens=32), np.random.default_rng(1)
        driver.join(3, [0] * 23)
        for start, count, rotary in steps:
            given = {n: rounded(rng.normal(size=(count, x.width))) for n, x in graph.inputs.items()}
            no_rows = np.empty(0, np.int32), np.empty((0, 0), np.float32)
            images = None if rotary is None else ImageBatch(*no_rows, rotary=rotary)
            found = {"y": np.empty((count, 64), np.float32)}
            driver.run(Batch(*np.int32([[3], [start], [count]]), None, images), given, found)
            yield found["y"]

    for found, right in zip(run(device), run("portable"), strict=True):
        assert rms(found - right) < 2e-2 * rms(right)
