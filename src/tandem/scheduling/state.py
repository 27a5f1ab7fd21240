"""What the scheduler knows about one request."""

from array import array

from tandem.kvcache.cache import RequestCache
from tandem.kvcache.groups import CacheGroups
from tandem.kvcache.keys import PageKeys
from tandem.messages import PAGE_SIZE, Admission, Request, TokenScore, Update


class RequestState:
    """Counts run ahead of the device: they include the steps that are still in flight."""

    __slots__ = (
        "_groups",
        "admission",
        "admitted_length",
        "announced",
        "arrival",
        "arrival_seconds",
        "arrival_work",
        "cache",
        "cached_pages",
        "computed",
        "final_length",
        "held",
        "joined",
        "last_served",
        "length",
        "page_keys",
        "prompt_scores",
        "replayed",
        "request",
        "row",
        "sat_out",
        "scored",
        "tokens",
        "unverified",
    )

    def __init__(
        self,
        request: Request,
        context: int,
        shares_pages: bool = True,
        groups: CacheGroups = CacheGroups(),  # noqa: B008 (a tuple)
        arrival: int = 0,
        work: int = 0,
        seconds: float = 0.0,
    ) -> None:
        self.request = request
        self.tokens = array("I", request.token_ids)
        """The tokens that the host has seen. Python fills an unsigned array three times as fast."""
        self.length = len(self.tokens)
        """Those, and the ones that are being sampled."""
        # A request for no tokens still draws one, which is dropped, so it needs no path of its own.
        self.final_length = min(request.prompt_len + max(request.max_tokens, 1), context)

        self.row: int | None = None
        self.cache: RequestCache
        """For as long as it has a row."""
        self.computed = 0
        """Positions that `cache` has taken in."""
        self.replayed = 0
        """Drafts that were last found right, which a recurrent state has still to take in."""
        self.unverified = 0
        """Drafts in flight. The other counts take them all for wrong."""
        self.joined = False
        """Whether the executor knows whose the row is."""
        self.held = False
        """It keeps its row and pages, but is in no step."""
        self.announced = False
        """Whether its first update has gone out."""

        self.arrival = arrival
        self.arrival_work = work
        self.arrival_seconds = seconds
        self.last_served = work
        self.sat_out = 0
        """The highest has skipped a step most recently."""
        self.admitted_length = 0
        self.cached_pages: int | None = None
        """An estimate, while it waits."""
        self.admission: Admission | None = None

        scoring = request.prompt_logprobs is not None
        self.scored = 0 if scoring else request.prompt_len - 1
        """Leading positions that owe no prompt logprob."""
        self.prompt_scores: list[TokenScore] | None = [] if scoring else None

        self.page_keys = PageKeys(request, self.tokens, shares_pages)
        self._groups = groups

    @property
    def in_flight(self) -> bool:
        """Its last token is. If it was preempted, it cannot come back before that has arrived."""
        return self.length > len(self.tokens)

    @property
    def in_two_steps(self) -> bool:
        """It draws in both the step that was planned last and the one before."""
        return self.length > len(self.tokens) + 1

    @property
    def skippable_pages(self) -> int:
        """How many blocks may come from the cache: positions whose logits are wanted may not."""
        last = self._groups.last_resume(len(self.tokens))
        owes_scores = self.scored < self.request.prompt_len - 1
        return min(self.scored // PAGE_SIZE, last) if owes_scores else last

    def accept_drafts(self, update: Update, drafted: int, replays: bool) -> int:
        """The keys and values of wrong drafts lie past `computed`, and will be written over."""
        stops = (i for i, t in enumerate(update.token_ids) if t in self.request.stop_token_ids)
        accepted = next(stops, len(update.token_ids) - 1)
        update.token_ids = update.token_ids[: accepted + 1]
        update.scores = update.scores and update.scores[: accepted + 1]
        update.drafted = drafted
        if self.row is not None:
            self.replayed = accepted if replays and not self.in_two_steps else 0
            self.computed += accepted - self.replayed
        self.length += accepted
        return accepted

    def take_in(self, update: Update) -> Update:
        """Appends its tokens, and returns it as it is to go out."""
        self.tokens.extend(update.token_ids)
        if self.tokens[-1] in self.request.stop_token_ids:
            update.finish_reason = "stop"
        elif len(self.tokens) >= self.final_length:
            update.finish_reason = "length"
        if not self.announced:
            self.announced = True
            if self.request.max_tokens == 0:
                update = Update(update.id, [], "length")
            update.admission, update.prompt_scores = self.admission, self.prompt_scores
        return update
