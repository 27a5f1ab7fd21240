"""The parts of a tokenizer.json for the vocabularies of BERT and XLM-RoBERTa."""

import base64
from typing import Any

import numpy as np

from tandem.checkpoints.gguf.codes import NORMAL

_SPACE = "\u2581"


def word_pieces(
    tokens: list[str], types: list[int], unknown: int, lower_case: bool, strip_accents: bool
) -> dict[str, Any]:
    """The converter marks the pieces that start a word, where WordPiece marks the others."""

    def original(token: str, kind: int) -> str:
        if token.startswith(_SPACE):
            return token[1:]
        # Older converters left whatever is in brackets alone.
        bracketed = token.startswith("[") and token.endswith("]")
        return token if kind != NORMAL or bracketed else f"##{token}"

    return {
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "lowercase": lower_case,
            "strip_accents": strip_accents,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": {piece: i for i, piece in enumerate(map(original, tokens, types))},
            "unk_token": tokens[unknown],
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
    }


def unigram(
    tokens: list[str], scores: list[float], unknown: int, charsmap: np.ndarray
) -> dict[str, Any]:
    spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always"}
    compiled = base64.b64encode(charsmap.astype(np.uint8).tobytes()).decode()
    return {
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": compiled}
        if compiled
        else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, spaces],
        },
        "model": {
            "type": "Unigram",
            "unk_id": unknown,
            "vocab": list(zip(tokens, scores, strict=False)),
        },
        "decoder": spaces,
    }
