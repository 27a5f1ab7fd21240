import functools
import shutil

import numpy as np
import pytest
import safetensors.torch

from tandem import LLM, CheckpointError, OptionError, PoolingParams, RequestError
from tests.support.tiny_pooled import LIMIT, RECIPES, Pooled, text

pytestmark = pytest.mark.slow

EMBEDDERS = [name for name, (_, mode, _) in RECIPES.items() if mode]
RERANKERS = [name for name in RECIPES if name not in EMBEDDERS]
TEXTS = [text(count, seed=count) for count in (1, 14, 15, 47, 130, 0, LIMIT - 2)]
TOLERANCE = {"portable": 2e-5, "cpu": 1e-3, "cuda": 2e-2}


@pytest.fixture(scope="module")
def pooled(tmp_path_factory):
    return functools.cache(lambda name: Pooled(name, tmp_path_factory.mktemp(name)))


def start(model, device="cpu", **options):
    small = {"threads": 1, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": 1 << 22}
    return LLM(model.folder, device=device, **small | options)


def vectors(llm, inputs, **params):
    outputs = llm.embed(inputs, pooling_params=PoolingParams(**params), use_tqdm=False)
    return np.array([output.outputs.embedding for output in outputs])


def scores(llm, queries, documents, **options):
    return [out.outputs.score for out in llm.score(queries, documents, use_tqdm=False, **options)]


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_match_transformers(pooled, name, device):
    model = pooled(name)
    expected = list(map(model.embed, TEXTS))
    found = vectors(start(model, device), TEXTS)
    np.testing.assert_allclose(found, expected, atol=TOLERANCE[device])


@pytest.mark.parametrize("name", RERANKERS)
def test_scores_match_transformers(pooled, name, device):
    model, query, documents = pooled(name), text(20), TEXTS[:5]
    expected = [model.score(query, document) for document in documents]
    found = scores(start(model, device), query, documents)
    np.testing.assert_allclose(found, expected, atol=TOLERANCE[device])


@pytest.mark.parametrize("name", ["bert", "nomic", "qwen3-embedding"])
def test_a_vector_has_the_same_bits_in_any_batch(pooled, name):
    llm, wide = start(pooled(name)), start(pooled(name), max_num_batched_tokens=999, threads=2)
    alone = [vectors(llm, one)[0] for one in TEXTS]
    np.testing.assert_array_equal(vectors(llm, TEXTS * 3), alone * 3)
    np.testing.assert_array_equal(vectors(wide, TEXTS[::-1]), alone[::-1])


def test_what_a_caller_may_ask_for(pooled):
    model, words = pooled("bert"), text(9)
    llm = start(model)
    [whole] = vectors(llm, words)
    assert np.array_equal(vectors(llm, [model.tokenizer.encode(words).ids])[0], whole)
    assert np.array_equal(vectors(llm, words, prompt_name="query"), vectors(llm, f"w7 w8 {words}"))
    cut = whole[:8] / np.linalg.norm(whole[:8])
    np.testing.assert_allclose(vectors(llm, words, dimensions=8)[0], cut, atol=1e-6)
    [raw] = vectors(llm, words, use_activation=False)
    assert np.linalg.norm(raw) > 2 and np.allclose(raw / np.linalg.norm(raw), whole, atol=1e-6)


@pytest.mark.parametrize("padding", ["", " " * 9000], ids=["dense", "sparse"])
def test_a_long_text_is_refused_or_loses_its_end(pooled, padding):
    llm, words = start(pooled("bert")), text(3000).split()
    long = padding + " ".join(words)
    with pytest.raises(RequestError, match=f"{LIMIT} tokens, and input 1 has more"):
        vectors(llm, ["w1", long])
    for asked, kept in (-1, LIMIT - 2), (10, 8), (10**6, LIMIT - 2):
        cut = vectors(llm, long, truncate_prompt_tokens=asked)
        assert np.array_equal(cut, vectors(llm, " ".join(words[:kept])))


@pytest.mark.parametrize("lengths", [(5, 90), (90, 5), (60, 90), (90, 60), (40, 40)])
def test_a_pair_is_cut_as_the_tokenizer_would(pooled, lengths):
    model, pair = pooled("bert-reranker"), list(map(text, lengths))
    [output] = start(model).score(*pair, truncate_prompt_tokens=50, use_tqdm=False)
    model.tokenizer.enable_truncation(50)
    expected = model.tokenizer.encode(*pair).ids
    model.tokenizer.no_truncation()
    assert output.prompt_token_ids == expected


def test_a_template_keeps_its_ending_and_a_documents_markers_stay_text(pooled):
    llm = start(pooled("qwen3-reranker"))
    [long, marked] = llm.score(
        "w5", [text(300), "[SEP]"], truncate_prompt_tokens=30, use_tqdm=False
    )
    assert len(long.prompt_token_ids) == 30 and long.prompt_token_ids[-1] == 2
    assert marked.prompt_token_ids.count(2) == 1


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda llm: llm.generate("w1"), "is an embedding model"),
        (lambda llm: llm.chat([{"role": "user", "content": "w1"}]), "is an embedding model"),
        (lambda llm: llm.score("w1", "w2"), "is an embedding model"),
        (lambda llm: vectors(llm, "w1", dimensions=97), "above the model's 96"),
        (lambda llm: vectors(llm, "w1", dimensions=0), "dimensions"),
        (lambda llm: vectors(llm, "w1", prompt_name="other"), "it has query"),
        (lambda llm: vectors(llm, "w1", truncate_prompt_tokens=2), "leaves no room"),
        (lambda llm: vectors(llm, [[64]]), "from 0 to 63"),
        (lambda llm: vectors(llm, [[]]), "no tokens"),
    ],
)
def test_refused_calls(pooled, call, cause):
    with pytest.raises(RequestError, match=cause):
        call(start(pooled("bert")))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.modules("Pooling", "Dense"), "module 'Dense' is not supported"),
        (lambda m: m.edit("1_Pooling/config.json", pooling_mode="weightedmean"), "weightedmean"),
        (lambda m: m.edit("1_Pooling/config.json", include_prompt=False), "include_prompt"),
        (lambda m: shutil.rmtree(m.folder / "1_Pooling"), "missing"),
        (lambda m: (m.folder / "modules.json").write_text("{"), "modules.json"),
        (lambda m: (m.folder / "modules.json").write_text(""), "modules.json"),
        (lambda m: m.edit("config.json", position_embedding_type="relative_key"), "relative_key"),
        (lambda m: m.edit("config.json", num_hidden_layers=1), "has no place"),
    ],
)
def test_refused_files(tmp_path, change, cause):
    change(model := Pooled("bert", tmp_path))
    with pytest.raises(CheckpointError, match=cause):
        start(model)


@pytest.mark.parametrize("options", [{"draft_model": "ngram"}, {"max_model_len": 257}])
def test_refused_options(pooled, options):
    with pytest.raises(OptionError, match=next(iter(options))):
        start(pooled("bert"), **options)


def test_an_encoder_is_not_split(pooled):
    with pytest.raises(Exception, match="splits over devices do not apply"):
        start(pooled("bert"), "cpu+cpu")


def test_a_damaged_weight_fails_the_call(tmp_path):
    model, path = Pooled("bert", tmp_path), tmp_path / "model.safetensors"
    weights = {name: w.clone() for name, w in safetensors.torch.load_file(path).items()}
    weights["embeddings.word_embeddings.weight"][5] = float("nan")
    safetensors.torch.save_file(weights, path)
    llm = start(model)
    with pytest.raises(Exception, match="not finite"):
        vectors(llm, ["w2", "w1"])
    assert np.isfinite(vectors(llm, "w2")).all()
