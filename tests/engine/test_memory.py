"""What fits is known before anything loads."""

import gc
import json
from dataclasses import replace

import pytest
import torch

from tandem import LLM, host
from tandem.backends.capabilities import CPU, CUDA
from tandem.backends.choose import Device, Memory
from tandem.engine.memory import MemoryPlan, Resident
from tandem.engine.residents import limits_for
from tandem.engine.startup import start_engine
from tandem.errors import OptionError
from tandem.models.model import Model
from tandem.options import EngineOptions

GIB = 2**30
LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}


@pytest.fixture
def folder(tmp_path):
    """It has no weights, as a model on the hub has none before its download."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    return str(tmp_path)


def plan_for(folder, kind, memory, **options):
    options = EngineOptions(model=folder, **options)
    model = Model.open(options)
    resident = Resident(model.outline(), limits_for(model, kind, options), options)
    return MemoryPlan.of([resident], kind, memory)


def test_a_share_of_the_gpu_includes_cudas_own_context_but_no_other_program(folder):
    def allowed(used):
        card = Memory(80 * GIB - used, 80 * GIB)
        return plan_for(folder, CUDA, card, gpu_memory_utilization=0.5).allowed_bytes

    assert allowed(0) - allowed(GIB // 2) == GIB // 2
    assert allowed(10 * GIB) == allowed(20 * GIB) > allowed(0) - GIB


def test_a_deep_model_leaves_more_room_for_its_graphs(tmp_path):
    def left(layers):
        (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"num_hidden_layers": layers}))
        card = Memory(80 * GIB, 80 * GIB)
        return (
            40 * GIB - plan_for(str(tmp_path), CUDA, card, gpu_memory_utilization=0.5).allowed_bytes
        )

    assert [left(layers) for layers in (16, 64, 128)] == [GIB // 2, GIB // 2, GIB]


def test_the_longest_context_that_fits(folder):
    card = Memory(24 * GIB, 24 * GIB)
    whole = plan_for(folder, CUDA, card)
    # 21.6 GiB may be used. The weights take 15.0, and a token 128 KiB.
    assert 36_000 < whole.longest_context < 50_000
    halved = plan_for(folder, CUDA, card, kv_cache_dtype="fp8")
    assert halved.longest_context == pytest.approx(2 * whole.longest_context, abs=16)
    assert plan_for(folder, CUDA, Memory(80 * GIB, 80 * GIB)).longest_context == 131072


@pytest.mark.parametrize(
    ("kind", "memory", "options", "remedies"),
    [
        (CPU, Memory(12 * GIB), {}, "--quantization q8_0, or --quantization q4_0, or a smaller"),
        (CPU, Memory(6 * GIB), {}, "--quantization q4_0, or a smaller"),
        (CPU, Memory(2 * GIB), {}, "a smaller model"),
        (CUDA, Memory(12 * GIB, 12 * GIB), {}, "--quantization fp8, or .*q8_0, or .*q4_0, or"),
        (CUDA, Memory(9 * GIB, 80 * GIB), {}, "--quantization q4_0, or a smaller model"),
        (CUDA, Memory(80 * GIB, 80 * GIB), {"gpu_memory_utilization": 0.1}, "a higher --gpu-mem"),
        (CUDA, Memory(24 * GIB, 24 * GIB), {"kv_cache_memory_bytes": 20 * GIB}, "a smaller --kv"),
    ],
)
def test_a_refusal_names_the_changes_after_which_it_fits(folder, kind, memory, options, remedies):
    with pytest.raises(OptionError, match=rf"does not fit: it needs 1\d\.\d\d GiB.*Try {remedies}"):
        plan_for(folder, kind, memory, **options).require_pages()


def test_a_refusal_names_the_context_if_its_tables_are_what_does_not_fit(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | {"max_position_embeddings": 2**21}))
    card = Memory(20 * GIB, 20 * GIB)
    with pytest.raises(OptionError, match="a lower --max-model-len"):
        plan_for(str(tmp_path), CUDA, card).require_pages()
    assert plan_for(str(tmp_path), CUDA, card, max_model_len=8192).longest_context == 8192


def test_an_fp8_checkpoint_is_known_to_fit_before_its_download(tmp_path):
    scheme = {"quantization_config": {"quant_method": "compressed-tensors"}}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | scheme))
    assert plan_for(str(tmp_path), CUDA, Memory(12 * GIB, 12 * GIB)).longest_context > 1000


def test_a_start_is_refused_before_the_weights_are_looked_for(folder, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 6 * GIB)
    with pytest.raises(OptionError, match=r"6\.00 GiB for it\. Try --quantization q4_0") as caught:
        LLM(folder, device="cpu", skip_tokenizer_init=True)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("name", ["qwen3", "granite-moe"])
@pytest.mark.parametrize("options", [{}, {"quantization": "q4_0"}, {"dtype": "float32"}], ids=str)
def test_the_plan_knows_what_the_cpu_will_hold(tiny_model, name, options):
    plan = plan_for(str(tiny_model(name)), CPU, Memory(8 * GIB), **options)
    [resident] = plan.residents
    backend = Device(CPU, "cpu").open([resident.graph], resident.limits, resident.options)
    matrices = [tensor for tensor, role in resident.graph.weights.items() if role != "vector"]
    held = sum(backend._weights.matrix(tensor).bytes for tensor in matrices)
    assert resident.costs(CPU).stored_bytes == pytest.approx(held, rel=0.05)
    assert plan.page_bytes == backend.page_bytes


def tensor_bytes():
    gc.collect()
    storages = (x.untyped_storage() for x in gc.get_objects() if type(x) is torch.Tensor)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@pytest.mark.parametrize(
    "sizes",
    [{"max_position_embeddings": 2**17}, {"intermediate_size": 4096}],
    ids=["long", "wide"],
)
def test_the_plan_knows_what_cuda_will_hold(gpu, tmp_path, sizes):
    small = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256}
    small |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = LLAMA_8B | small | {"max_position_embeddings": 256} | sizes
    (tmp_path / "config.json").write_text(json.dumps(config))
    plan = plan_for(str(tmp_path), CUDA, Memory(GIB, GIB), load_format="dummy")
    [resident], before = plan.residents, tensor_bytes()
    backend = Device(CUDA, gpu).open([resident.graph], resident.limits, resident.options)
    assert plan.fixed_bytes == pytest.approx(tensor_bytes() - before, rel=0.05)
    assert plan.page_bytes == backend.page_bytes


def test_a_draft_on_the_same_device_counts(tiny_model, monkeypatch):
    options = EngineOptions(model=str(tiny_model("llama-15to5")), device="cpu", threads=1)
    alone = plan_for(options.model, CPU, Memory(GIB)).fixed_bytes
    monkeypatch.setattr(host, "available_memory", lambda: int(1.3 * alone))
    assert start_engine(options).info.kv_pages
    with pytest.raises(OptionError, match="does not fit"):
        start_engine(replace(options, draft_model=options.model))


def test_the_device_is_probed_before_the_pool_takes_its_memory(tiny_model, monkeypatch):
    calls = []
    monkeypatch.setattr(Device, "bandwidth", lambda *_: calls.append("probe") or 1e9)
    monkeypatch.setattr(Device, "memory", lambda _: calls.append("plan") or Memory(GIB))
    options = EngineOptions(model=str(tiny_model("qwen3-moe")), device="portable", gpu_experts=0.5)
    start_engine(options)
    assert calls[-2:] == ["probe", "plan"]


def mixture_in(folder):
    """It takes 21 GiB, of which its experts are 18."""
    sizes = {"num_hidden_layers": 12, "num_experts": 16, "moe_intermediate_size": 4096}
    config = LLAMA_8B | sizes | {"model_type": "qwen3_moe", "num_experts_per_tok": 2}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


@pytest.mark.parametrize("size", [16 * GIB, 33 * GIB // 2, 17 * GIB])
@pytest.mark.parametrize("options", [{}, {"max_model_len": 65536}, {"deterministic": True}])
def test_a_mixture_keeps_as_many_experts_as_leave_a_useful_context(tmp_path, options, size):
    """A context that was asked for outlasts the most that loading has been seen to take."""
    folder, card = mixture_in(tmp_path), Memory(size, size)
    unseen = (522 if "max_model_len" in options else 400) * 2**20
    plan = plan_for(folder, CUDA, card, **options).fitted()
    share, useful = plan.residents[0].options.gpu_experts, options.get("max_model_len", 16384)

    def context_after_loading(share):
        plan = plan_for(folder, CUDA, card, gpu_experts=share, **options)
        return replace(plan, fixed_bytes=plan.fixed_bytes + unseen).longest_context

    assert 0.2 < share < 0.6 and context_after_loading(share) >= useful
    assert context_after_loading(share + 0.01) < useful


@pytest.mark.parametrize("options", [{}, {"kv_cache_memory_bytes": GIB // 4}])
def test_a_mixture_that_would_only_just_fit_still_has_a_context_after_loading(tmp_path, options):
    folder, shares = mixture_in(tmp_path), set()
    for size in range(22 * GIB, 27 * GIB, GIB // 8):
        plan = plan_for(folder, CUDA, Memory(size, size), **options).fitted()
        shares.add(plan.residents[0].options.gpu_experts)
        assert replace(plan, fixed_bytes=plan.fixed_bytes + 400 * 2**20).longest_context >= 4096
    assert None in shares and len(shares) > 1


@pytest.mark.parametrize(("size", "given"), [(32, None), (16, 0.1), (16, 1)])
def test_a_share_is_chosen_only_where_one_is_needed(tmp_path, size, given):
    plan = plan_for(mixture_in(tmp_path), CUDA, Memory(size * GIB, size * GIB), gpu_experts=given)
    assert plan.fitted() is plan


def test_a_mixture_that_fits_nowhere_is_refused_with_the_sizes(tmp_path):
    folder, card = mixture_in(tmp_path), Memory(16 * GIB, 16 * GIB)
    with pytest.raises(OptionError, match=r"need 18.00 GiB of the host's memory, which has 8.00"):
        plan_for(folder, CUDA, card).fitted().require_host(8 * GIB)
    with pytest.raises(OptionError, match=r"needs \d+.\d+ GiB .* Try .*a lower --gpu-experts"):
        plan_for(folder, CUDA, card, gpu_experts=0.9).require_pages()
    with pytest.raises(OptionError, match=r"needs [5-8].\d+ GiB .* has 3.10 GiB"):
        plan_for(folder, CUDA, Memory(4 * GIB, 4 * GIB)).fitted().require_pages()
