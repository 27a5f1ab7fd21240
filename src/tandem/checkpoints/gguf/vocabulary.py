"""A GGUF vocabulary, restated as the tokenizer.json and tokenizer_config.json that it came from."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf import TokenType

from tandem.checkpoints.fields import Fields
from tandem.checkpoints.files import brief
from tandem.checkpoints.gguf.header import Strings

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# A file holds one end-of-sequence id where the original may list several. The others go by name.
_ENDINGS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>"}


def _byte_level(split_words: bool) -> dict[str, Any]:
    options = {"add_prefix_space": False, "trim_offsets": True, "use_regex": split_words}
    return {"type": "ByteLevel", **options}


def _split(word: str, digits: str, symbol_tail: str = r"\r\n") -> list[dict[str, Any]]:
    rest = rf" ?[^\s\p{{L}}\p{{N}}]+[{symbol_tail}]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    pattern = {"Regex": f"{word}|{digits}|{rest}"}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return [split, _byte_level(False)]


@dataclass(frozen=True)
class _Scheme:
    """How text is cut before merging. A GGUF file records only the name of this."""

    steps: list[dict[str, Any]]
    whole_words_first: bool = False
    adds_bos: bool = False
    composes: bool = False


_LEAD = r"[^\r\n\p{L}\p{N}]?"
_WORD = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
_SCHEMES = {
    name: scheme
    for names, scheme in {
        "gpt-2": _Scheme([_byte_level(True)]),
        "smollm starcoder refact": _Scheme(
            [{"type": "Digits", "individual_digits": True}, _byte_level(True)]
        ),
        "llama-bpe llama3 llama-v3": _Scheme(
            _split(_WORD, r"\p{N}{1,3}"), whole_words_first=True, adds_bos=True
        ),
        "smaug-bpe dbrx": _Scheme(_split(_WORD, r"\p{N}{1,3}")),
        "qwen2 deepseek-r1-qwen": _Scheme(_split(_WORD, r"\p{N}"), composes=True),
        "tekken": _Scheme(
            _split(_CASED_WORD, r"\p{N}", r"\r\n/"), whole_words_first=True, adds_bos=True
        ),
    }.items()
    for name in names.split()
}


class Vocabulary:
    def __init__(self, metadata: Fields) -> None:
        self._metadata = metadata
        self._tokens = self._strings("tokens")
        self._types = self._per_token("token_type", TokenType.NORMAL)

    def ending_ids(self) -> list[int]:
        control = np.flatnonzero(self._types == TokenType.CONTROL).tolist()
        stated = [self._id(name) for name in ("eos", "eot", "eom")]
        named = [token for token in control if self._tokens[token] in _ENDINGS]
        return sorted({token for token in stated + named if token is not None})

    def tokenizer_config(self) -> dict[str, Any]:
        ids = {ours: self._id(name) for ours, name in _NAMED_TOKENS.items()}
        return {f"{name}_token": self._tokens[i] for name, i in ids.items() if i is not None}

    def tokenizer(self) -> dict[str, Any]:
        tokens, types = self._tokens.all(), self._types.tolist()
        # Converters name the embedding's spare rows, which the original tokenizer does not know.
        while tokens and tokens[-1] == f"[PAD{len(tokens) - 1}]":
            tokens.pop()
        ids = {token: index for index, token in enumerate(tokens)}
        if len(ids) != len(tokens):
            twin = next(token for index, token in enumerate(tokens) if ids[token] != index)
            raise self._metadata.error(f"the vocabulary holds {brief(twin)} twice")

        kind = self._metadata.text(f"{_PREFIX}model")
        if kind == "gpt2":
            parts, adds_bos = self._byte_pairs()
        elif kind == "llama":
            parts, adds_bos = self._sentence_pieces(tokens, types), True
        else:
            raise self._unsupported(f"tokenizer model {brief(kind)}")
        parts["model"] |= {"type": "BPE", "vocab": ids}
        added = (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        parts["added_tokens"] = [
            {"id": i, "content": tokens[i], "special": types[i] != TokenType.USER_DEFINED, **plain}
            for i in np.flatnonzero(np.isin(self._types[: len(tokens)], added)).tolist()
        ]
        return parts | {"version": "1.0", "post_processor": self._surrounding(adds_bos)}

    def _byte_pairs(self) -> tuple[dict[str, Any], bool]:
        name = self._metadata.text(f"{_PREFIX}pre", "default")
        scheme = _SCHEMES.get(name)
        if scheme is None:
            raise self._unsupported(f"pre-tokenizer {brief(name)}")
        merges = self._strings("merges").all()
        parts = {
            "normalizer": {"type": "NFC"} if scheme.composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": scheme.steps},
            "model": {"merges": merges, "ignore_merges": scheme.whole_words_first},
            "decoder": _byte_level(True),
        }
        return parts, scheme.adds_bos

    def _sentence_pieces(self, tokens: list[str], types: list[int]) -> dict[str, Any]:
        """SentencePiece joins the two neighbours that make the piece with the best score."""
        scores = self._per_token("scores", 0)
        if np.all(scores == scores[0]):  # Converted from tokenizer.json, where ids give the order.
            scores = -np.arange(len(scores))
        pieces = {
            token: score
            for token, kind, score in zip(tokens, types, scores.tolist(), strict=False)
            if kind == TokenType.NORMAL and len(token) <= 256
        }
        merges = [
            (piece[:cut], piece[cut:])
            for piece in pieces
            for cut in range(1, len(piece))
            if piece[:cut] in pieces and piece[cut:] in pieces
        ]
        # Among equal scores it joins the leftmost pair, so the longer left part goes first.
        merges.sort(key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
        unknown = next((t for i, t in enumerate(tokens) if types[i] == TokenType.UNKNOWN), None)
        spaced = self._metadata.flag(f"{_PREFIX}add_space_prefix", True)
        decoders = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": int(spaced), "stop": 0},
        ]
        return {
            "pre_tokenizer": {
                "type": "Metaspace",
                "replacement": _SPACE,
                # Not "always": a word that follows an added token gets no space of its own.
                "prepend_scheme": "first" if spaced else "never",
                "split": False,
            },
            "model": {
                "merges": merges,
                "byte_fallback": True,
                "fuse_unk": True,
                "unk_token": unknown,
            },
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _surrounding(self, adds_bos: bool) -> dict[str, Any]:
        """What `add_special_tokens` puts around a text."""
        single: list[dict[str, Any]] = [{"Sequence": {"id": "A", "type_id": 0}}]
        special = {}
        for name, usually, place in (("bos", adds_bos, 0), ("eos", False, 2)):
            token = self._id(name)
            if token is not None and self._metadata.flag(f"{_PREFIX}add_{name}_token", usually):
                single.insert(place, {"SpecialToken": {"id": name, "type_id": 0}})
                special[name] = {"id": name, "ids": [token], "tokens": [self._tokens[token]]}
        pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
        kind = "TemplateProcessing"
        return {"type": kind, "single": single, "pair": pair, "special_tokens": special}

    def _id(self, name: str) -> int | None:
        token = self._metadata.get(f"{_PREFIX}{name}_token_id")
        return token if type(token) is int and 0 <= token < len(self._tokens) else None

    def _strings(self, key: str) -> Strings:
        strings = self._metadata.get(_PREFIX + key)
        if not isinstance(strings, Strings) or (key == "tokens" and not strings):
            raise self._metadata.error(f"{_PREFIX}{key} is missing, or is not a list of strings")
        return strings

    def _per_token(self, key: str, default: int) -> np.ndarray:
        values = self._metadata.get(_PREFIX + key, np.full(len(self._tokens), default))
        if not isinstance(values, np.ndarray) or len(values) != len(self._tokens):
            raise self._metadata.error(f"{_PREFIX}{key} must hold one number for each token")
        return values

    def _unsupported(self, what: str) -> Exception:
        return self._metadata.error(
            f"{what} is not supported; name the original model with --tokenizer"
        )
