"""Everything that a front end and a worker say to each other."""

import msgspec

from tandem.messages import EngineInfo, EngineStats, Request, Update
from tandem.options import EngineOptions


class _Message(msgspec.Struct, tag=True, array_like=True, gc=False):
    pass


class Start(_Message):
    """The first message. The worker answers with `Ready` or `Failed`."""

    options: EngineOptions
    tokenizer: str | None
    """For grammars: another model's name, or None for the checkpoint's own."""
    tokenizer_size: int | None
    eos_token_ids: frozenset[int]
    trace: bool
    log_level: int


class Add(_Message):
    requests: list[Request]


class Abort(_Message):
    request_id: int


class Ready(_Message):
    info: EngineInfo
    stats: EngineStats


class Failed(_Message):
    error_type: str
    """The name of a class in `tandem.errors`."""
    message: str


class StepSpan(msgspec.Struct, array_like=True, gc=False):
    """Times are by `time.monotonic`."""

    launched: float
    collected: float
    requests: int
    tokens: int


class Progress(_Message):
    """One step's news. Nearly every update is one more token, so those travel as two lists."""

    ids: list[int]
    tokens: list[int]
    other_updates: list[Update]
    stats: EngineStats
    spans: list[StepSpan]


ToWorker = Start | Add | Abort
FromWorker = Ready | Failed | Progress


def pack_progress(updates: list[Update], stats: EngineStats, spans: list[StepSpan]) -> Progress:
    ids, tokens, others = [], [], []
    for update in updates:
        details = update.finish_reason or update.admission or update.scores or update.prompt_scores
        if details or update.drafted or len(update.token_ids) != 1:
            others.append(update)
        else:
            ids.append(update.id)
            tokens += update.token_ids
    return Progress(ids, tokens, others, stats, spans)
