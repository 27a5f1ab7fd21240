import pytest
from tokenizers import Tokenizer

from tandem.bench.workloads import Span, Turn, make_up, read_jsonl
from tandem.errors import OptionError


def words(turn):
    return turn.messages[0]["content"].split()


def test_a_word_is_a_token(real_model):
    [[turn]] = make_up(1, Span(2000, 2000), Span(1, 1))
    tokenizer = Tokenizer.from_file(f"{real_model}/tokenizer.json")
    assert len(tokenizer.encode(" " + turn.messages[0]["content"]).ids) == 2000


def test_a_seed_repeats_the_lengths_but_not_the_words():
    first, second = (make_up(20, Span(30, 90), Span(1, 50), seed=3) for _ in range(2))
    lengths = [[(len(words(turn)), turn.max_tokens) for [turn] in run] for run in (first, second)]
    assert lengths[0] == lengths[1] and len(set(lengths[0])) > 10
    assert words(first[0][0])[:16] != words(second[0][0])[:16]


def test_the_prefix_opens_each_conversation_once():
    a, b = make_up(2, Span(16, 16), Span(1, 1), prefix=40, turns=2)
    assert words(a[0])[:40] == words(b[0])[:40] and words(a[0])[40:] != words(b[0])[40:]
    assert [len(words(turn)) for turn in a] == [56, 16]


@pytest.mark.parametrize("text", ["", "0", "-1", "9:3", "1:2:3", "1.5", "9" * 30])
def test_a_bad_length(text):
    with pytest.raises(OptionError, match="--input-len must be"):
        Span.parse(text, "--input-len")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_jsonl(tmp_path, encoding):
    chat = '{"messages": [{"role": "system", "content": "é"}], "max_tokens": 9}'
    path = tmp_path / "requests.jsonl"
    path.write_bytes(f'{{"prompt": "a\u2028b", "id": 1}}\r\n\r\n{chat}'.encode(encoding))
    assert read_jsonl(path, Span(4, 4)) == [
        [Turn([{"role": "user", "content": "a\u2028b"}], 4)],
        [Turn([{"role": "system", "content": "é"}], 9)],
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no requests"),
        (b'{"prompt": "a"}\n{"prompt"', "line 2: not JSON"),
        (b'{"text": "a"}', 'line 1: expected an object with a "prompt"'),
        (b'{"messages": []}', "line 1: expected"),
        (b'{"prompt": "a", "max_tokens": "9"}', "max_tokens must be a positive integer"),
        (b'{"prompt": "\\ud83d"}', "line 1: not JSON"),
        (b'{"prompt": "\xe9"}', "not UTF-8"),
    ],
)
def test_a_bad_jsonl_file(tmp_path, content, cause):
    (tmp_path / "requests.jsonl").write_bytes(content)
    with pytest.raises(OptionError, match=cause):
        read_jsonl(tmp_path / "requests.jsonl", Span(4, 4))
