"""Pieces of grammars, in llguidance's Lark syntax. Writing them needs no llguidance."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from tandem.errors import RequestError
from tandem.text.nesting import nests_deeper
from tandem.text.tokenizer import well_formed

MAX_SCHEMA_DEPTH = 64

ANY_TEXT = r"/(.|\n)*/"
# One space or one indented line: enough to pretty-print, and a model cannot get lost in it.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,40}", "coerce_one_of": True}


def literal(text: str) -> str:
    return json.dumps(well_formed(text), ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(texts: Iterable[str]) -> str:
    """As one terminal: the parser takes only so many alternatives, but the lexer any number."""
    return f"%lark {{ start: CHOICE\nCHOICE: {' | '.join(map(literal, texts))}\n}}"


def json_rule(schema: Any, param: str, lenient: bool = False) -> str:
    """`lenient` skips the keywords that cannot be enforced, which are otherwise refused."""
    try:
        schema = json.loads(schema) if isinstance(schema, str) else schema
        schema = {} if schema is True else schema
        if not isinstance(schema, Mapping):
            raise ValueError("it must be an object")
        if nests_deeper(schema, MAX_SCHEMA_DEPTH):
            raise ValueError(f"it nests deeper than the limit of {MAX_SCHEMA_DEPTH}")
        schema = {**schema, "x-guidance": {**_JSON_OPTIONS, "lenient": lenient}}
        return "%json " + well_formed(json.dumps(schema, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"{param} has an invalid JSON Schema: {error}", param) from None
