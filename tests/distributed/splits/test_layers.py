"""Layers over devices: how they are shared out, and that the answer is one device's."""

import json
import os
import signal
from contextlib import closing
from dataclasses import replace

import psutil
import pytest

from tandem import LLM, SamplingParams
from tandem.backends.capabilities import CPU, CUDA
from tandem.backends.choose import Device, Memory
from tandem.distributed.cluster.pools import ClusterNode, fit_to, parse_pool
from tandem.distributed.splits import layers
from tandem.distributed.splits.layer_shares import LayerShares, Site
from tandem.distributed.splits.micro_batches import MICRO_BATCHES_VARIABLE
from tandem.distributed.workers.layout import lay_out
from tandem.engine.host_tier import RestoreCosts
from tandem.engine.memory import Resident
from tandem.engine.residents import limits_for
from tandem.engine.startup import start_engine
from tandem.errors import OptionError
from tandem.models.model import Model
from tandem.options import EngineOptions, Placement
from tests.distributed.splits.test_attention import answers
from tests.engine.test_memory import LLAMA_8B, mixture_in

GIB, USEFUL_CONTEXT = 2**30, 16384
HOST = Site(CPU, Memory(64 * GIB))


def gpu(size, speed=1):
    return Site(CUDA, Memory(size * GIB, size * GIB), speed)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Llama 3.1 8B's shape: 15 GiB of weights."""
    folder = tmp_path_factory.mktemp("large")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))
    return EngineOptions(model=str(folder), load_format="dummy")


def plans(options, *sites):
    model = Model.open(options)
    whole = Resident(model.graph(), limits_for(model, CPU, options), options)
    return LayerShares(whole, sites).plans


def layers_of(found):
    return [len(plan.residents[0].graph.attention) if plan else None for plan in found]


@pytest.mark.parametrize(
    ("sites", "expected"),
    [
        ((gpu(24), gpu(24)), [13, 19]),
        ((gpu(24, 2), gpu(12), gpu(12)), [13, 10, 9]),
        ((gpu(24), gpu(24, 3)), [4, 28]),
        ((gpu(24), gpu(8, 3)), [20, 12]),
        ((HOST, HOST), [13, 19]),
        ((gpu(24), HOST), [32, None]),
        ((gpu(12), gpu(12), HOST), [13, 19, None]),
    ],
)
def test_like_devices_share_by_speed_as_memory_lets_and_a_cpu_gets_only_the_rest(
    large, sites, expected
):
    assert layers_of(plans(large, *sites)) == expected


@pytest.mark.parametrize("sites", [(gpu(12), HOST), (HOST, gpu(12)), (gpu(6), gpu(6), HOST)])
def test_gpus_are_filled_but_for_a_useful_context(large, sites):
    found = plans(large, *sites)
    assert sum(layers_of(found)) == 32
    gpus = [plan for plan in found if plan.kind is CUDA]
    # Loading takes more than a graph shows.
    contexts = [replace(p, fixed_bytes=p.fixed_bytes + 400 * 2**20).longest_context for p in gpus]
    assert USEFUL_CONTEXT <= min(contexts) < 2 * USEFUL_CONTEXT


@pytest.mark.parametrize(("size", "names"), [(12, "cuda:0+cpu"), (24, None)])
def test_a_model_that_is_too_large_for_the_gpu_spreads_by_itself(large, monkeypatch, size, names):
    monkeypatch.setattr(layers, "uses_host_cores", lambda name: False)
    monkeypatch.setattr(layers, "choose_device", lambda name: Device(CUDA, "cuda"))
    monkeypatch.setattr(layers, "gpu_names", lambda: ["cuda:0"])
    monkeypatch.setattr(layers, "LayerSplit", lambda options: options.device)
    monkeypatch.setattr(Device, "memory", lambda self: gpu(size).memory)
    assert layers.layer_split(large, Model.open(large)) == names


@pytest.mark.parametrize(
    ("gpus", "free", "names"), [(1, 64, None), (1, 8, "cuda:0+cpu"), (2, 64, "cuda:0+cuda:1+cpu")]
)
def test_a_mixture_is_cut_if_that_spares_the_host(tmp_path, monkeypatch, gpus, free, names):
    monkeypatch.setattr(layers, "uses_host_cores", lambda name: False)
    monkeypatch.setattr(layers, "choose_device", lambda name: Device(CUDA, "cuda"))
    monkeypatch.setattr(layers, "gpu_names", lambda: ["cuda:0", "cuda:1"][:gpus])
    monkeypatch.setattr(layers, "LayerSplit", lambda options: options.device)
    monkeypatch.setattr(layers.host, "available_memory", lambda: free * GIB)
    monkeypatch.setattr(Device, "memory", lambda self: gpu(16).memory)
    options = EngineOptions(model=mixture_in(tmp_path))
    assert layers.layer_split(options, Model.open(options)) == names


def test_a_pools_worker_gets_gpus_and_cores_for_its_parts():
    named = [parse_pool(f"replicas@{name}=1") for name in ("cuda+cuda", "cuda+cpu")]
    pools = fit_to([ClusterNode(cpus=9, gpus=3)], named, None)
    found = [(pool.worker_device, pool.gpus, pool.cpus) for pool in pools]
    assert found == [("cuda:0+cuda:1", 2, 1), ("cuda+cpu", 1, 8)]


@pytest.mark.parametrize(
    ("placement", "words"),
    [
        (Placement(devices=("cpu+cpu",), attention_device="cpu"), "attention_device does not work"),
        (Placement(attention_device="cpu+cpu"), "attention_device must be one device"),
        (Placement(devices=("cpu+cpu:x",)), "must list cores"),
        (Placement(devices=("cuda+cuda:0",)), "share cuda:0"),
    ],
)
def test_what_cannot_work_is_refused(placement, words):
    with pytest.raises(OptionError, match=words):
        lay_out(EngineOptions(model="none"), placement)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "device", "more"),
    [
        ("qwen3-moe", "cpu+cpu", {"draft_model": "ngram", "draft_tokens": 3}),
        ("qwen3.5", "cpu+cpu+cpu", {"draft_model": "ngram", "draft_tokens": 3}),
        ("gemma3", "cpu+cpu", {"kv_offload_size": 1 << 23}),
        ("gemma4-small", "cpu+cpu", {}),
    ],
)
def test_every_feature_gives_the_single_engines_bits(tiny_model, monkeypatch, name, device, more):
    monkeypatch.setenv(MICRO_BATCHES_VARIABLE, "2")
    common = {"model": str(tiny_model(name)), "threads": 1, "max_num_batched_tokens": 72}
    split = layers.LayerSplit(EngineOptions(device=device, **common, **more))
    engine = start_engine(split.options, split=split)
    assert len(engine.store.remotes) == device.count("+")
    expected = answers(start_engine(EngineOptions(device="cpu", **common)))
    assert answers(engine) == expected
    if engine.tier:
        engine.tier.costs = RestoreCosts(fixed=0, per_page=0)
    assert answers(engine) == expected
    assert engine.stats().prefix_hit_tokens and not engine.stats().pages_in_use


@pytest.mark.slow
def test_a_part_says_why_it_cannot_start(tiny_model):
    with pytest.raises(OptionError, match="unknown device 'abacus'"):
        LLM(tiny_model("llama"), device="cpu+abacus", skip_tokenizer_init=True)


@pytest.mark.slow
def test_real_text_is_unchanged_even_if_a_part_is_killed(real_model, monkeypatch):
    prompts = ["The capital of France is", "1, 2, 3,"]
    params = SamplingParams(max_tokens=24, seed=1, ignore_eos=True)

    def texts(llm):
        return [out.outputs[0].text for out in llm.generate(prompts, params, use_tqdm=False)]

    llm = LLM(real_model, device="cpu+cpu")
    with closing(llm._engine) as engine:
        [worker], step, killed = engine.dispatcher.fleet.workers, engine.step, []

        def step_then_kill():
            if (updates := step()) and not killed:
                killed.extend(psutil.Process(worker.connection.pid).children())
                os.kill(killed[0].pid, signal.SIGKILL)
            return updates

        monkeypatch.setattr(engine, "step", step_then_kill)
        found = texts(llm)
        llm.generate([5], SamplingParams(max_tokens=1), use_tqdm=False)  # Had it finished first.
        assert worker.restarts == 1
    assert found == texts(LLM(real_model, device="cpu"))
