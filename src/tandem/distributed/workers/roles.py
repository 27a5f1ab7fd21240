"""What a worker builds for its role."""

from collections.abc import Callable, Iterable
from typing import Any

from tandem.distributed.splits.attention import AttentionSplit
from tandem.distributed.splits.draft import RemoteDrafter
from tandem.distributed.splits.draft_worker import serve_drafts
from tandem.distributed.splits.layers import layer_split
from tandem.distributed.splits.piece_worker import serve_attention
from tandem.distributed.transport import LinkListener, LinkStats
from tandem.distributed.workers.protocol import Start
from tandem.engine.engine import Engine
from tandem.engine.startup import start_engine
from tandem.models.model import Model

Links = Callable[[], Iterable[tuple[str, LinkStats]]]
"""The links that an engine has open now, each with its peer's address."""


def open_engine(start: Start, model: Model) -> tuple[Engine, Links]:
    """Its companions at `start.attention` and `start.draft`, if any, are listening by now."""
    attention = start.attention and AttentionSplit(start.options, start.attention, start.secret)

    def open_links() -> Iterable[tuple[str, LinkStats]]:
        if attention and start.attention:
            yield start.attention, attention.remote.link.stats
        if drafter and drafter.link:
            yield drafter.address, drafter.link.stats

    drafter = RemoteDrafter(start.draft, start.secret) if start.draft else None
    engine = start_engine(
        start.options,
        start.tokenizer_size,
        model=model,
        split=attention or layer_split(start.options, model),
        remote_drafter=drafter.open if drafter else None,
        serving=True,
    )
    return engine, open_links


def serve_companion(
    start: Start, listen: Callable[[Any], LinkListener], count: Callable[[int], object]
) -> None:
    """`listen` takes the type of the engine's messages, and tells the front end that all is ready.

    `count` is told the tokens of each step.
    """
    if start.spec.role == "attention":
        serve_attention(start.options, listen, count)
    serve_drafts(start.options, listen, count)
