"""Taking a conversation's images through a template, which may move its messages about.

Each image goes in as a numbered tag in its message's text, and comes out as the model's marker.
"""

import itertools
import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from tandem.errors import RequestError
from tandem.text import renderer
from tandem.text.chat_template import ChatTemplate
from tandem.text.conversation import Image, Message, Result, Text, refusal

_TAG = f"{secrets.randbits(96):029}"
"""No filter or quoting changes digits."""
_NUMBERED_TAG = re.compile(rf"({_TAG}\d{{7}})")


def tagged(messages: Sequence[Message], refused: str | None) -> tuple[list[Message], list[Any]]:
    """The messages with a tag for each image, and the images. `refused` says why none may."""
    shown, sources = list(messages), list[Any]()
    for at, message in enumerate(messages):
        if _has_image(message.parts):
            if refused:
                raise refusal(message.where, f"has an image, but {refused}")
            shown[at] = replace(message, parts=_written(message.parts, sources))
    return shown, sources


def _has_image(parts: Sequence[Any]) -> bool:
    return any(type(p) is Image or (type(p) is Result and _has_image(p.content)) for p in parts)


def _written(parts: Sequence[Any], sources: list[Any]) -> list[Any]:
    parts = [
        replace(part, content=_written(part.content, sources)) if type(part) is Result else part
        for part in parts
    ]
    if not any(isinstance(part, Image) for part in parts):
        return parts
    text = ""
    for kind, run in itertools.groupby(parts, type):
        if kind is Text:
            text += "\n".join(part.text for part in run)
        for image in run if kind is Image else ():
            text += f"{_TAG}{len(sources):07}"
            sources.append(image.source)
    return [*(part for part in parts if not isinstance(part, Text | Image)), Text(text)]


def marked(prompt: str, sources: list[Any], marker: str) -> tuple[str, list[Any]]:
    """The prompt with a marker for each tag, and the images in their order."""
    order: list[int] = []

    def mark(found: re.Match[str]) -> str:
        order.append(int(found[2].removeprefix(_TAG)))
        return found[1] or marker

    prompt = re.sub(rf"({re.escape(marker)}\s*)?{_NUMBERED_TAG.pattern}", mark, prompt)
    if len(set(order)) < len(sources):
        raise refusal("messages", "have an image that the chat template leaves out")
    return prompt, [sources[number] for number in order]


class ImageTemplate(ChatTemplate):
    """Such a template places images itself if it is given lists of parts. Some take only those."""

    def __init__(self, sources: Mapping[str, str], tokens: Mapping[str, str], marker: str) -> None:
        super().__init__(sources, tokens)
        self._marker = marker

    def shown(self, message: dict[str, Any]) -> dict[str, Any]:
        text, (takes_text, takes_parts) = message["content"], self._takes
        if takes_parts and (not takes_text or (message["role"] == "user" and _TAG in text)):
            return message | {"content": list(_parts(text)) or [{"type": "text", "text": ""}]}
        return message

    @cached_property
    def _takes(self) -> tuple[bool, bool]:
        def prompt(content: Any) -> str:
            variables = {**self._named_tokens, "messages": [{"role": "user", "content": content}]}
            try:
                return renderer.render(self.source(), variables)
            except RequestError:
                return ""

        tag = f"{_TAG}{0:07}"
        return tag in prompt(tag), self._marker in prompt(list(_parts(tag)))


def _parts(text: str) -> Iterator[dict[str, str]]:
    for piece in filter(None, _NUMBERED_TAG.split(text)):
        if piece.startswith(_TAG):
            yield {"type": "image"}
        yield {"type": "text", "text": piece}
