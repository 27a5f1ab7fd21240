"""What a model is planned to take, also on a GPU that is only described."""

import json
import re

import pytest

from tandem.api import budget as budgets
from tandem.api.budget import HOST, Budget
from tandem.api.footprint import plan_footprint
from tandem.api.front_model import open_to_run
from tandem.api.settings import split_options
from tandem.backends.capabilities import CUDA
from tandem.backends.choose import Memory
from tandem.cli import main
from tandem.engine.memory import MemoryPlan, Resident
from tandem.engine.residents import limits_for
from tandem.errors import OptionError
from tandem.models.model import Model
from tests.engine.test_memory import GIB, LLAMA_8B


@pytest.fixture
def plan(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))
    monkeypatch.setattr(budgets, "available_memory", lambda: 100 * GIB)

    def plan(total=80, free=None, **options):
        def measure(name):
            return "cuda", name, (free or total) * GIB, total * GIB, 1

        monkeypatch.setattr(budgets, "_measure_elsewhere", measure)
        options = {"device": "cuda", "load_format": "dummy", **options}
        engine, front = split_options(tmp_path, options)
        model, budget = Model.open(engine), Budget()
        return plan_footprint(model, engine, front.placement, budget), budget, model

    return plan


@pytest.mark.parametrize(("total", "free"), [(24, 24), (48, 48), (80, 80), (80, 30)])
def test_a_worker_starts_in_no_more_than_was_set_aside(plan, total, free):
    footprint, budget, model = plan(total, free)
    assert (
        16e9 < footprint.sizes["cuda"] <= budget.limits["cuda"] == int(min(total * 0.9, free) * GIB)
    )
    assert GIB < footprint.sizes[HOST] < 2 * GIB

    # Other models hold all the rest, and its own CUDA context takes 0.6 GiB.
    options, left = footprint.options, Memory(footprint.sizes["cuda"] - int(0.6 * GIB), total * GIB)
    resident = Resident(model.outline(), limits_for(model, CUDA, options), options)
    assert MemoryPlan.of([resident], CUDA, left).longest_context == footprint.context > 4096


def test_a_cache_leaves_room_for_others_unless_a_context_is_asked_for(plan):
    assert plan(48)[0].options.kv_cache_memory_bytes == int(48 * 0.9 * GIB) // 4
    assert plan(48)[0].context < plan(48)[0].context_alone == 131072
    assert plan(48, max_model_len=131072)[0].context == 131072
    assert plan(48, max_model_len=1024)[0].options.kv_cache_memory_bytes == 4 * 1024 * 131072


def test_each_worker_counts_on_its_own_device(plan):
    one = plan(max_model_len=1024)[0].sizes
    two = plan(max_model_len=1024, device=["cuda:0", "cuda:1"], kv_offload_size="4GiB")[0].sizes
    assert two == {"cuda": one["cuda"], "cuda:1": one["cuda"], HOST: 2 * (one[HOST] + 4 * GIB)}
    apart = plan(max_model_len=1024, attention_device="cpu")[0].sizes
    assert apart["cuda"] == one["cuda"] - GIB // 2 and apart[HOST] > one[HOST] + GIB // 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"total": 16}, "does not fit.*--quantization fp8"),
        ({"kv_cache_memory_bytes": "60GiB"}, "does not fit.*of cuda memory"),
        ({"gpu_memory_utilization": 0.1}, "does not fit"),
        ({"kv_offload_size": "95GiB"}, "of host memory"),
    ],
)
def test_what_cannot_fit_even_alone(plan, options, words):
    with pytest.raises(OptionError, match=words):
        plan(**options)


def test_a_device_is_measured_in_another_process():
    with pytest.raises(OptionError, match="unknown device 'tpu'"):
        Budget().site("tpu")


def test_a_prediction_head_is_counted_unless_it_is_what_does_not_fit(plan, tmp_path):
    qwen = {"model_type": "qwen3_5_text", "mtp_num_hidden_layers": 1, "intermediate_size": 65536}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | qwen | {"num_hidden_layers": 4}))
    sizes = {"kv_cache_memory_bytes": GIB, "max_num_batched_tokens": 256}
    plain, headed = (plan(**sizes, draft_model=draft)[0] for draft in ("none", None))
    assert headed.sizes["cuda"] > plain.sizes["cuda"] + 3 * 2 * 4096 * 65536
    free = -(-plain.sizes["cuda"] // GIB)
    assert plan(80, free, **sizes)[0] == plain
    with pytest.raises(OptionError, match="does not fit"):
        plan(80, free, **sizes, draft_model="mtp")


MIXTURE = LLAMA_8B | {"model_type": "mixtral", "num_local_experts": 8, "num_hidden_layers": 16}


def test_a_mixture_that_is_larger_than_the_gpu_leaves_experts_on_the_host(plan, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MIXTURE))
    assert plan(80)[0].options.gpu_experts is None
    footprint, _, model = plan(24)
    assert 0.1 < footprint.options.gpu_experts < 0.5 and footprint.context_alone >= 16384
    assert footprint.sizes[HOST] > 16 * 8 * 3 * 4096 * 14336 * 2
    options, left = footprint.options, Memory(footprint.sizes["cuda"] - int(0.6 * GIB), 24 * GIB)
    resident = Resident(model.outline(), limits_for(model, CUDA, options), options)
    assert MemoryPlan.of([resident], CUDA, left).longest_context == footprint.context > 4096
    assert plan(24, gpu_experts=0.05)[0].options.gpu_experts == 0.05


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    """Gives the machine some GPUs of 12 GiB, and that many GiB of its own."""
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B))

    def install(count, host):
        found = "cuda", "cuda", 12 * GIB, 12 * GIB, count
        monkeypatch.setattr(budgets, "_measure_elsewhere", lambda name: found)
        monkeypatch.setattr(budgets, "available_memory", lambda: host * GIB)
        monkeypatch.setattr("tandem.backends.choose._sees_nvidia_gpu", lambda: True)

    return install


@pytest.mark.parametrize(
    ("count", "host", "flags", "verdict"),
    [
        (1, 64, [], r"yes.*only model, over cuda:0\+cpu, with a context of (1[6-9]|2\d),"),
        (2, 4, [], r"yes.*only model, over cuda:0\+cuda:1\+cpu"),
        (1, 64, ["--device", "cuda+cpu"], r"yes.*only model, over cuda\+cpu"),
        (1, 64, ["--device", "cpu+cpu"], r"yes.*only model, over cpu\+cpu"),
        (1, 64, ["--device", "cuda"], "no: does not fit"),
        (1, 4, [], "no: does not fit"),
    ],
)
def test_show_knows_where_layers_would_go(gpus, tmp_path, capsys, count, host, flags, verdict):
    gpus(count, host)
    with pytest.raises(SystemExit):
        main(["show", str(tmp_path), "--load-format", "dummy", "--skip-tokenizer-init", *flags])
    assert re.search(verdict, capsys.readouterr().out)


@pytest.mark.parametrize(("count", "verdict"), [(1, "yes.*keeping"), (2, "yes.*over cuda:0")])
def test_show_places_a_mixture_as_start_up_would(gpus, tmp_path, capsys, count, verdict):
    gpus(count, 100)
    (tmp_path / "config.json").write_text(json.dumps(MIXTURE | {"intermediate_size": 4096}))
    with pytest.raises(SystemExit):
        main(["show", str(tmp_path), "--load-format", "dummy", "--skip-tokenizer-init"])
    assert re.search(f"{verdict}.*\nAmong others", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("count", "device", "most"),
    [(1, "auto", 39), (2, "auto", 50), (2, "cuda", 39), (1, "cuda+cpu", 39), (1, "cpu+cpu", 28)],
)
def test_a_download_is_refused_only_if_it_fits_nowhere(gpus, monkeypatch, count, device, most):
    gpus(count, 32)
    monkeypatch.setattr(Model, "open", lambda engine, downloads: downloads.check_size)
    check_size = open_to_run(*split_options("a/b", {"device": device}))
    check_size(most * GIB)
    with pytest.raises(OptionError, match="was not downloaded"):
        check_size((most + 1) * GIB)
