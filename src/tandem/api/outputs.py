"""From choices to the Python API's results."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from tandem.api.choice import ChoiceState
from tandem.api.params import RequestOutputKind
from tandem.api.results import CompletionOutput, Logprob, RequestOutput
from tandem.messages import TokenScore

if TYPE_CHECKING:
    from tandem.text.tokenizer import Tokenizer


def ranked_tokens(chosen: int, score: TokenScore) -> list[tuple[int, float, int]]:
    """Id, logprob and rank: of the chosen token, then of the others that were asked for."""
    ranks = score.top_ranks or range(1, len(score.top_ids) + 1)
    listed = zip(score.top_ids, score.top_logprobs, ranks, strict=True)
    others = [entry for entry in listed if entry[0] != chosen]
    return [(chosen, score.logprob, score.rank), *others]


class _SoFar(Sequence[Any]):
    """A list that only grows, as it is now. A copy for each token would cost its length squared."""

    def __init__(self, items: list[Any]) -> None:
        self._items, self._places = items, range(len(items))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            start, stop, step = index.indices(len(self))
            return self._items[start : stop if stop >= 0 else None : step] if start >= 0 else []
        return self._items[self._places[index]]

    def __eq__(self, other: object) -> bool:
        return self[:] == other

    def __repr__(self) -> str:
        return repr(self[:])


class _Growing(CompletionOutput):
    """Copies its token ids, given as `_SoFar`, only if they are read: they must be a list."""

    __slots__ = ("_token_ids",)
    _token_ids: "list[int] | _SoFar"

    @property
    def token_ids(self) -> list[int]:
        if isinstance(self._token_ids, _SoFar):
            self._token_ids = list(self._token_ids[:])
        return self._token_ids

    @token_ids.setter
    def token_ids(self, token_ids: list[int]) -> None:
        self._token_ids = token_ids


def _since(old: CompletionOutput, new: CompletionOutput) -> CompletionOutput:
    """Calls are held back until the end, when they are whole."""
    growing = ("text", "token_ids", "logprobs", "content", "reasoning")
    added: dict[str, Any] = {
        name: whole[len(getattr(old, name) or ()) :]
        for name in growing
        if (whole := getattr(new, name)) is not None
    }
    return replace(new, **added, tool_calls=new.tool_calls if new.finished() else [])


class OutputBuilder:
    """For one prompt. A stream asks again and again, so each token is looked at only once."""

    def __init__(self, choices: list[ChoiceState], tokenizer: "Tokenizer | None") -> None:
        self.request_id = str(choices[0].request.id)
        self.choices = choices
        self._tokenizer = tokenizer
        self._logprobs: list[list[dict[int, Logprob]]] = [[] for _ in choices]
        self._sums = [0.0] * len(choices)
        self._texts = [("", 0)] * len(choices)
        """Each choice's text, and how many pieces that is."""
        self._prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        self._streamed: list[CompletionOutput] = []

    def streamed(self, kind: RequestOutputKind) -> RequestOutput | None:
        """A stream's next result, if it has one."""
        if kind is RequestOutputKind.FINAL_ONLY and not all(c.finish_reason for c in self.choices):
            return None
        result = self.build()
        result.prompt_token_ids = self.choices[0].prompt.token_ids  # One list for them all.
        if kind is RequestOutputKind.DELTA:
            earlier, self._streamed = self._streamed, result.outputs
            if earlier:
                pairs = zip(earlier, result.outputs, strict=True)
                result.outputs = [_since(old, new) for old, new in pairs if not old.finished()]
                result.prompt_logprobs = None
        return result

    def build(self) -> RequestOutput:
        first = self.choices[0]
        asked = first.request.prompt_logprobs is not None
        if asked and first.admission and self._prompt_logprobs is None:
            scored = map(self._alternatives, first.prompt.token_ids[1:], first.prompt_scores)
            self._prompt_logprobs = [None, *scored]
        return RequestOutput(
            request_id=self.request_id,
            prompt=first.prompt.text,
            prompt_token_ids=first.prompt.ids,  # type: ignore[arg-type]
            prompt_logprobs=self._prompt_logprobs,
            outputs=[self._completion(choice) for choice in self.choices],
            finished=all(choice.finish_reason for choice in self.choices),
            num_cached_tokens=first.cached_tokens,
        )

    def _completion(self, choice: ChoiceState) -> CompletionOutput:
        asked = choice.request.logprobs is not None
        known = self._logprobs[choice.index]
        if asked:
            done = len(known)
            known += map(self._alternatives, choice.token_ids[done:], choice.scores[done:])
            self._sums[choice.index] += sum(score.logprob for score in choice.scores[done:])
        text, joined = self._texts[choice.index]
        text += "".join(choice.pieces[joined:])
        self._texts[choice.index] = text, len(choice.pieces)
        so_far: Any = list if choice.finish_reason else _SoFar
        return (CompletionOutput if choice.finish_reason else _Growing)(
            index=choice.index,
            text=text,
            token_ids=so_far(choice.token_ids),
            logprobs=so_far(known) if asked else None,
            cumulative_logprob=self._sums[choice.index] if asked else None,
            finish_reason=choice.finish_reason,
            stop_reason=choice.stop_reason,
        )

    def _alternatives(self, chosen: int, score: TokenScore) -> dict[int, Logprob]:
        ranked = ranked_tokens(chosen, score)
        label = self._tokenizer.token_label if self._tokenizer else lambda token_id: None
        return {token: Logprob(logprob, rank, label(token)) for token, logprob, rank in ranked}
