"""A GGUF vocabulary, restated as the tokenizer.json and tokenizer_config.json that it came from."""

from functools import cached_property
from typing import Any

import numpy as np

from tandem.checkpoints.files import brief
from tandem.checkpoints.gguf import encoder_vocabularies, endings
from tandem.checkpoints.gguf.codes import CONTROL, NORMAL, UNKNOWN, USER_DEFINED
from tandem.checkpoints.gguf.header import Strings
from tandem.checkpoints.gguf.metadata import Metadata
from tandem.checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer, byte_level

_PREFIX = "tokenizer.ggml."
_SPACE = "\u2581"
_NAMED_TOKENS = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_SENTENCEPIECE_IDS = {"unknown": 0, "bos": 1, "eos": 2}
_ADDED = (CONTROL, UNKNOWN, USER_DEFINED)


class Vocabulary:
    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._tokens = self._strings("tokens")
        self._types = self._per_token("token_type", NORMAL)

    def generation_config(self) -> dict[str, Any]:
        suppressed = self._metadata.values.get(f"{_PREFIX}suppress_tokens")
        return {
            "eos_token_id": self.ending_ids(),
            "suppress_tokens": suppressed if suppressed is None else np.ravel(suppressed).tolist(),
        }

    def ending_ids(self) -> list[int]:
        listed = np.ravel(self._metadata.values.get(f"{_PREFIX}eos_token_ids", [])).tolist()
        ollamas = {i for i in listed if type(i) is int and 0 <= i < len(self._tokens)}
        return sorted(endings.ending_ids(self._named_ids, self._id) | ollamas)

    @property
    def adds_bos(self) -> bool:
        kind, scheme = self._metadata.read(f"{_PREFIX}model", str), self._pre_tokenizer()[1]
        usually = kind != "gpt2" or bool(scheme and scheme.adds_bos)
        # Early Gemma 4 files wrongly say that there is no BOS.
        return self._metadata.read(f"{_PREFIX}add_bos_token", bool, usually) or kind == "gemma4"

    @cached_property
    def _named_ids(self) -> dict[str, int]:
        return self._tokens.find(endings.NAMES)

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

        kind = self._metadata.read(f"{_PREFIX}model", str)
        if kind in ("bert", "t5"):
            parts = self._encoder_pieces(kind, tokens, types)
        else:
            if kind == "gpt2":
                parts = self._byte_pairs()
            elif kind == "llama":
                parts = self._pieces(self._merges_by_score(tokens, types), True)
            elif kind == "gemma4":
                parts = self._pieces(self._strings("merges").all(), False)
            else:
                raise self._unsupported(f"tokenizer model {brief(kind)}")
            parts["model"] |= {"type": "BPE", "vocab": ids}
        encodes = self._metadata.read("general.architecture", str).endswith("bert")
        return parts | {
            "version": "1.0",
            "added_tokens": self._added_tokens(tokens, types),
            "post_processor": self._framing(kind) if encodes else self._surrounding(),
        }

    def _encoder_pieces(self, kind: str, tokens: list[str], types: list[int]) -> dict[str, Any]:
        """WordPiece or Unigram."""
        read, (_, unknown) = self._metadata.read, self._encoder_token("unknown", "[UNK] <unk>")
        if kind == "bert":
            lower = read(f"{_PREFIX}normalizer.lowercase", bool, True)
            plain = read(f"{_PREFIX}normalizer.strip_accents", bool, lower)
            return encoder_vocabularies.word_pieces(tokens, types, unknown, lower, plain)
        scores = self._per_token("scores", 0).tolist()
        charsmap = np.asarray(self._metadata.values.get(f"{_PREFIX}precompiled_charsmap", []))
        return encoder_vocabularies.unigram(tokens, scores, unknown, charsmap)

    def _framing(self, kind: str) -> dict[str, Any]:
        """What an encoder has around one text, or around two."""
        return {
            "type": "BertProcessing" if kind == "bert" else "RobertaProcessing",
            "cls": self._encoder_token("cls bos", "[CLS] <s>"),
            "sep": self._encoder_token("seperator eos", "[SEP] </s>"),
        } | ({} if kind == "bert" else {"trim_offsets": False, "add_prefix_space": False})

    def _encoder_token(self, roles: str, names: str) -> tuple[str, int]:
        """A file has a role's id only if the checkpoint's configs spelt it out."""
        ids = [*map(self._id, roles.split()), *self._tokens.find(names.split()).values()]
        if (token := next((i for i in ids if i is not None), None)) is None:
            raise self._unsupported(f"a vocabulary without {names.replace(' ', ' or ')}")
        return self._tokens[token], token

    def _added_tokens(self, tokens: list[str], types: list[int]) -> list[dict[str, Any]]:
        # Converters often mistype an ending. But Qwen's </s> really is an ordinary token.
        control = set(self.ending_ids()).intersection(
            i for name, i in self._named_ids.items() if name != "</s>" or types[i] in _ADDED
        )
        # No file records which tokens swallow the spaces after them, so llama.cpp goes by name.
        name = self._metadata.read("general.name", str, "").lower()
        swallow = "phi-3" in name or "phi3" in name
        return [
            {
                "id": i,
                "content": tokens[i],
                "special": i in control or types[i] != USER_DEFINED,
                "rstrip": swallow and tokens[i] not in ("<unk>", "<s>", "<|endoftext|>"),
                **dict.fromkeys(("single_word", "lstrip", "normalized"), False),
            }
            for i in range(len(tokens))
            if types[i] in _ADDED or i in control
        ]

    def _pre_tokenizer(self) -> tuple[str, PreTokenizer | None]:
        name = self._metadata.read(f"{_PREFIX}pre", str, "default")
        architecture = self._metadata.read("general.architecture", str)
        return name, PRE_TOKENIZERS.get(f"{name}@{architecture}") or PRE_TOKENIZERS.get(name)

    def _byte_pairs(self) -> dict[str, Any]:
        name, scheme = self._pre_tokenizer()
        if scheme is None:
            raise self._unsupported(f"pre-tokenizer {brief(name)}")
        if self._metadata.read(f"{_PREFIX}metaspace.prepend_scheme", str, "never") != "never":
            raise self._unsupported("metaspace.prepend_scheme in a byte-level tokenizer")
        composes = self._metadata.read(f"{_PREFIX}normalizer.nfc", bool, scheme.composes)
        merges = self._strings("merges").all()
        return {
            "normalizer": {"type": "NFC"} if composes else None,
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": scheme.steps},
            "model": {"merges": merges, "ignore_merges": scheme.whole_words_first},
            "decoder": byte_level(True),
        }

    def _merges_by_score(self, tokens: list[str], types: list[int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the piece with the best score."""
        scores = self._per_token("scores", 0)
        if np.all(scores == scores[0]):  # Converted from tokenizer.json, where ids give the order.
            scores = -np.arange(len(scores))
        pieces = {
            token: score
            for token, kind, score in zip(tokens, types, scores.tolist(), strict=False)
            if kind == NORMAL and len(token) <= 256
        }
        merges = [
            (piece[:cut], piece[cut:])
            for piece in pieces
            for cut in range(1, len(piece))
            if piece[:cut] in pieces and piece[cut:] in pieces
        ]
        # Among equal scores it joins the leftmost pair, so the longer left part goes first.
        merges.sort(key=lambda pair: (-pieces[pair[0] + pair[1]], -len(pair[0]), -len(pair[1])))
        return merges

    def _pieces(self, merges: list[Any], usually_spaced: bool) -> dict[str, Any]:
        """Pieces of text with a sign for each space, and bytes for whatever they cannot spell."""
        spaced = usually_spaced and self._metadata.read(f"{_PREFIX}add_space_prefix", bool, True)
        key = f"{_PREFIX}metaspace.prepend_scheme"
        scheme = self._metadata.read(key, str, "always" if spaced else "never")
        if scheme not in ("always", "first", "never"):
            raise self._metadata.error(f"{key} must be always, first or never, not {brief(scheme)}")
        # "always" puts a space at the start and after each added token, even before another space.
        normalizers = [{"type": "Prepend", "prepend": _SPACE}] if scheme == "always" else []
        if self._metadata.read(f"{_PREFIX}normalizer.nfc", bool, False):
            normalizers.append({"type": "NFC"})
        decoders = [
            {"type": "Replace", "pattern": {"String": _SPACE}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            {"type": "Strip", "content": " ", "start": int(scheme != "never"), "stop": 0},
        ]
        unknown = self._id("unknown")
        return {
            "normalizer": {"type": "Sequence", "normalizers": normalizers},
            "pre_tokenizer": {
                "type": "Metaspace",
                "replacement": _SPACE,
                "prepend_scheme": "first" if scheme == "first" else "never",
                "split": False,
            },
            "model": {
                "merges": merges,
                "byte_fallback": True,
                "fuse_unk": True,
                "unk_token": None if unknown is None else self._tokens[unknown],
            },
            "decoder": {"type": "Sequence", "decoders": decoders},
        }

    def _surrounding(self) -> dict[str, Any]:
        """What `add_special_tokens` puts around a text."""
        single: list[dict[str, Any]] = [{"Sequence": {"id": "A", "type_id": 0}}]
        special = {}
        adds_eos = self._metadata.read(f"{_PREFIX}add_eos_token", bool, False)
        for name, wanted, place in (("bos", self.adds_bos, 0), ("eos", adds_eos, 2)):
            if wanted and (token := self._id(name)) is not None:
                single.insert(place, {"SpecialToken": {"id": name, "type_id": 0}})
                special[name] = {"id": name, "ids": [token], "tokens": [self._tokens[token]]}
        pair = [*single, {"Sequence": {"id": "B", "type_id": 1}}]
        kind = "TemplateProcessing"
        return {"type": kind, "single": single, "pair": pair, "special_tokens": special}

    def _id(self, name: str) -> int | None:
        usual = (
            _SENTENCEPIECE_IDS if self._metadata.read(f"{_PREFIX}model", str, "") == "llama" else {}
        )
        token = self._metadata.values.get(f"{_PREFIX}{name}_token_id", usual.get(name))
        return token if type(token) is int and 0 <= token < len(self._tokens) else None

    def _strings(self, key: str) -> Strings:
        strings = self._metadata.values.get(_PREFIX + key)
        if not isinstance(strings, Strings) or (key == "tokens" and not strings):
            raise self._metadata.error(f"{_PREFIX}{key} is missing, or is not a list of strings")
        return strings

    def _per_token(self, key: str, default: int) -> np.ndarray:
        values = self._metadata.values.get(_PREFIX + key, np.full(len(self._tokens), default))
        if not isinstance(values, np.ndarray) or len(values) != len(self._tokens):
            raise self._metadata.error(f"{_PREFIX}{key} must hold one number for each token")
        return values

    def _unsupported(self, what: str) -> Exception:
        return self._metadata.error(
            f"{what} is not supported; name the original model with --tokenizer"
        )
