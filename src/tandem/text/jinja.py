"""Jinja as transformers sets it up for chat templates. It runs in the sandbox's process."""

import functools
import json
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.ext
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tandem.errors import RequestError

MAX_RENDERED_SIZE = 64 << 20


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **layout: Any) -> str:
    """Jinja's own filter sorts keys and escapes for HTML, which no model was trained on."""
    layout = {key: layout[key] for key in ("separators", "sort_keys") if key in layout}
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **layout)


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Environment(ImmutableSandboxedEnvironment):
    def getattr(self, obj: Any, attribute: str) -> Any:
        """The sandbox's checks are most of a template's time, and plain data needs none."""
        if type(obj) is dict and attribute in obj and not hasattr(obj, attribute):
            return obj[attribute]
        if type(obj) is Namespace and not attribute.startswith("_"):
            with suppress(AttributeError):
                return getattr(obj, attribute)
        return super().getattr(obj, attribute)


_environment = _Environment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
)
_environment.filters.update(tojson=_to_json)
_environment.globals.update(
    raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form)
)
del _environment.globals["lipsum"]


def run_template(source: str, variables: dict[str, Any] | None) -> str:
    """Without variables, the template is only compiled."""
    template = _compile(source)
    try:
        text = "" if variables is None else template.render(variables)
        if len(text) > MAX_RENDERED_SIZE:
            raise ValueError(f"it wrote more than {MAX_RENDERED_SIZE >> 20} MiB")
    except Exception as error:  # A template is a program, and can fail in any way.
        reason = "it took too much memory" if isinstance(error, MemoryError) else error
        raise RequestError(f"the chat template failed: {reason!s:.1000}", "messages") from None
    return text


@functools.lru_cache(maxsize=16)
def _compile(source: str) -> jinja2.Template:
    try:
        template = _environment.from_string(source)
    except (jinja2.TemplateSyntaxError, SyntaxError, RecursionError, MemoryError) as error:
        where = f" at line {line}" if (line := getattr(error, "lineno", None)) else ""
        reason = getattr(error, "message", None) or repr(error)
        raise RequestError(f"the chat template is invalid{where}: {reason}") from None
    template.globals = dict(template.globals)  # Each render copies them, slowly from a ChainMap.
    return template
