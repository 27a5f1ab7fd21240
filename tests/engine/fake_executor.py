"""An executor whose next token is a hash of what its pages really hold, so that any stale, missing
or overwritten page changes the answer."""

import zlib
from array import array
from collections import defaultdict
from itertools import accumulate
from types import SimpleNamespace

import numpy as np

from tandem.backends.pages import DONE
from tandem.engine.engine import Engine
from tandem.engine.host_tier import HostTier, RestoreCosts
from tandem.errors import RequestError
from tandem.kvcache.groups import CacheGroups, KvGroup
from tandem.messages import PAGE_SIZE, EngineInfo, TokenScore
from tandem.scheduling.plan import StepResult
from tandem.scheduling.policies import policy_named
from tandem.scheduling.scheduler import Scheduler
from tandem.speculation.ngram import NgramDrafter

VOCAB = 40
PAGE_BYTES = 8 * PAGE_SIZE
FULL = KvGroup(range(1))
GROUPS = {
    "dense": CacheGroups(),
    "window": CacheGroups((KvGroup(range(1), 20),)),
    "windows and full": CacheGroups((FULL, KvGroup(range(1, 3), 33), KvGroup(range(3, 4), 5))),
    "recurrent": CacheGroups((FULL,), 2),
    "all three": CacheGroups((FULL, KvGroup(range(1, 2), 24)), 1),
}


def fold(digest, token):
    return zlib.crc32(bytes([token]), digest)


def digests(tokens):
    return list(accumulate(tokens, fold, initial=0))[1:]


def draw(digest, seed, mask=None):
    if mask is None:
        return fold(digest, seed) % VOCAB
    allowed = [t for t in range(VOCAB) if int(mask[t // 32]) >> t % 32 & 1]
    return allowed[fold(digest, seed) % len(allowed)]


def expected_tokens(request, context):
    tokens = list(request.token_ids)
    digest = digests(tokens)[-1]
    while len(tokens) < min(request.prompt_len + request.max_tokens, context):
        tokens.append(draw(digest, request.sampling.seed))
        digest = fold(digest, tokens[-1])
        if tokens[-1] in request.stop_token_ids:
            break
    return tokens[request.prompt_len :]


def pages_to_resume(groups, tokens, block):
    """What they hold, in the order of `CacheGroups.tables_to_resume`."""
    values = np.array(digests(tokens[: block * PAGE_SIZE])).reshape(block, PAGE_SIZE)
    kv = [
        values[group.first_block(block * PAGE_SIZE) :] ^ table
        for group in groups.kv
        for table in group.tables
    ]
    state = values[-1, -1] + np.arange(groups.state_pages).repeat(PAGE_SIZE)
    return np.concatenate([*kv, state.reshape(-1, PAGE_SIZE)])


class SlowCopy:
    """Done when it is waited for, or asked for the third time."""

    asked = 0

    def query(self):
        self.asked += 1
        return self.asked > 2

    def synchronize(self):
        self.asked = 3


class FakeExecutor:
    """It is its own `PageStore` and `DeviceDrafts`."""

    kv_dtype = "float16"

    def __init__(self, steps_in_flight, step_tokens, draw=draw, groups=GROUPS["dense"]):
        self.groups = groups
        self._draw = draw
        self.steps_in_flight = steps_in_flight
        self.plans = []
        self.kv = self
        self.accepted = {}
        self._step_tokens = step_tokens
        self._tokens, self._seeds, self._tables, self._digests = {}, {}, {}, {}
        self._pages = defaultdict(lambda: [-1] * PAGE_SIZE)

    def launch(self, plan):
        self.plans.append(plan)
        assert 0 < sum(plan.counts) <= self._step_tokens
        assert len(set(plan.rows)) == len(plan.rows)
        for joined in plan.joined:
            self._tokens[joined.row] = list(joined.token_ids)
            self._seeds[joined.row] = joined.sampling.seed
            self._tables[joined.row], self._digests[joined.row] = {}, []
        entries = [
            (run.row, (run.table, entry), page)
            for run in plan.pages
            for entry, page in enumerate(run.pages, run.first)
        ]
        assert len({entry[:2] for entry in entries}) == len(entries), "page runs overlap"
        for row, place, page in entries:
            self._tables[row][place] = page
        for run in plan.tokens:
            assert run.first <= len(self._tokens[run.row])
            self._tokens[run.row][run.first :] = run.token_ids

        runs, unkept = [], []
        for entry, (row, start, count) in enumerate(
            zip(plan.rows, plan.starts, plan.counts, strict=True)
        ):
            slack = plan.slack.get(entry, 0)
            moved = self._moved(row, slack)
            runs.append((row, start + moved * (not plan.replays), count))
            unkept.append(len(plan.drafts.get(entry, ())) + (slack - moved) * plan.replays)
            if plan.blank or (plan.replays and slack):
                self._read(*runs[-1])
        for row, start, _ in runs:
            known = self._digests[row]
            start = min(start, len(known))
            new = accumulate(
                self._tokens[row][start:], fold, initial=known[start - 1] if start else 0
            )
            known[start:] = list(new)[1:]
        writers = {}
        for group in self.groups.kv:
            for table in group.tables:
                self._attend(runs, group, table, writers)
        if self.groups.state_pages:
            self._recur(runs, unkept, writers)
        # Layers run one after another, so only now would a page with two uses show it.
        for group in self.groups.kv:
            for table in group.tables:
                self._check_reads(runs, group, table, writers)
        firsts = [start + count - n for (_, start, count), n in zip(runs, unkept, strict=True)]
        return plan, StepResult([]), firsts

    def look_up(self, spans):
        for row, first, count, slack in spans.tolist():
            first += self._moved(row, slack)
            state = SimpleNamespace(tokens=array("I", self._tokens[row][:first]))
            [found] = NgramDrafter().propose([(state, count)])
            self._tokens[row][first:] = found

    def copy(self, source, spans):
        for row, first, count, slack in spans.tolist():
            self.accepted[row] = source.accepted[row]
            first += self._moved(row, slack)
            assert first <= len(self._tokens[row])
            self._tokens[row][first:] = source._read(row, first, count)

    def _moved(self, row, slack):
        assert not slack or self.accepted[row] <= slack
        return self.accepted[row] if slack else 0

    def _read(self, row, first, count):
        """Past its tokens, a row holds any."""
        self._tokens[row] += [7] * (first + count - len(self._tokens[row]))
        return self._tokens[row][first : first + count]

    def _attend(self, runs, group, table, writers):
        for row, start, count in runs:
            for position in range(start, start + count):
                page = self._tables[row][table, position // PAGE_SIZE]
                writer = row, table, (position // PAGE_SIZE + 1) * PAGE_SIZE <= start + count
                assert writers.setdefault(page, writer) == writer, "a page has two writers"
                self._pages[page][position % PAGE_SIZE] = self._digests[row][position] ^ table

    def _check_reads(self, runs, group, table, writers):
        for row, start, count in runs:
            first = max(start - group.window + 1, 0) if group.window else 0
            blocks = range(first // PAGE_SIZE, -(-(start + count) // PAGE_SIZE))
            pages = [self._tables[row][table, block] for block in blocks]
            held = [value for page in pages for value in self._pages[page]][first % PAGE_SIZE :]
            wanted = [digest ^ table for digest in self._digests[row][first : start + count]]
            assert held[: len(wanted)] == wanted, "a page is stale"
            # A page may be read by one row and written by another only in the step that fills it.
            for page in pages:
                writer, _, fills = writers.get(page, (row, table, True))
                assert writer == row or fills, "a shared page is written"
            for position in range(first // 128 * 128, first, PAGE_SIZE):
                behind = self._pages[self._tables[row][table, position // PAGE_SIZE]][0] ^ table
                assert behind in self._digests[row], "a tile may not be finite"

    def _recur(self, runs, drafts, writers):
        source, pages = self.groups.state_table, range(self.groups.state_pages)
        for (row, _, count), guessed in zip(runs, drafts, strict=True):
            assert guessed < count <= (33 if guessed else count)
            for n in pages:
                page, writer = self._tables[row][source + 1, n], (row, "state", n)
                assert writers.setdefault(page, writer) == writer, "a page has two writers"
        for (row, start, count), guessed in zip(runs, drafts, strict=True):
            table, digests = self._tables[row], self._digests[row]
            for n in pages:
                if start:
                    assert self._pages[table[source, n]][0] == digests[start - 1] + n
                    assert writers.get(table[source, n], (row,))[0] == row, "a source is written"
                state = digests[start + count - guessed - 1] + n
                self._pages[table[source + 1, n]] = [state] * PAGE_SIZE

    def sample(self, step, masks):
        plan, result, firsts = step
        for scoring in plan.scorings:
            positions = range(scoring.start, scoring.end)
            assert positions[0] >= plan.starts[scoring.entry]
            result.prompt_scores.append([TokenScore(float(p), 1, [], []) for p in positions])
        first_pick = 0
        for entry in plan.sampled:
            row, first, drawn = plan.rows[entry], firsts[entry], []
            drafts = self._read(row, first, len(plan.drafts.get(entry, ())))
            while drawn == drafts[: len(drawn)]:
                digest = self._digests[row][first + len(drawn) - 1]
                drawn.append(
                    self._draw(digest, self._seeds[row], masks.get(first_pick + len(drawn)))
                )
            self._tokens[row][first:] = drawn
            result.token_ids.append(drawn)
            if drafts:
                self.accepted[row] = len(drawn) - 1
            first_pick += len(drafts) + 1

    def collect(self, step):
        return step[1]

    def pin(self, memory):
        pass

    def export_pages(self, pages, out, table=0):
        out.view(np.int64).reshape(-1, PAGE_SIZE)[:] = [self._pages[page] for page in pages]
        return self.start_copy()

    def import_pages(self, pages, data, dtype, table=0):
        values = data.view(np.int64).reshape(-1, PAGE_SIZE).tolist()
        self._pages.update(zip(pages, values, strict=True))
        return self.start_copy()

    def start_copy(self):
        return SlowCopy() if self.steps_in_flight > 1 else DONE


def fake_engine(
    pages=64,
    rows=8,
    step_tokens=64,
    context=None,
    policy="fcfs",
    caching=True,
    in_flight=2,
    speculator=None,
    host_pages=0,
    groups=GROUPS["dense"],
    executor=None,
):
    context = context or groups.longest_context(pages, 100_000)
    scheduler = Scheduler(
        pages=pages,
        rows=rows,
        step_tokens=step_tokens,
        context=context,
        policy=policy_named(policy),
        prefix_caching=caching,
        groups=groups,
    )
    info = EngineInfo(
        device="fake",
        backend="fake",
        vocab_size=VOCAB,
        max_model_len=context,
        max_num_seqs=rows,
        max_num_batched_tokens=step_tokens,
        kv_pages=pages,
        page_bytes=PAGE_BYTES,
    )
    executor = executor or FakeExecutor(in_flight, step_tokens, groups=groups)
    engine = Engine(scheduler, executor, info, VOCAB, speculator)
    if host_pages:
        engine.tier = HostTier(scheduler, executor, info, host_pages * PAGE_BYTES)
        engine.tier.costs = RestoreCosts(fixed=0, per_page=0)
    return engine, executor


class InlineGrammars:
    """Runs `make()` for each request with a grammar. Answers come after `delay()` collections."""

    def __init__(self, make, vocab=VOCAB, delay=lambda: 0):
        self.make, self.words, self.delay = make, -(-vocab // 32), delay
        self.matchers, self.due = {}, {}

    def add(self, request):
        self.matchers[request.id] = self.make()

    def forget(self, request_id):
        del self.matchers[request_id]
        self.due.pop(request_id, None)

    def ask(self, questions):
        for request_id, token_ids, drafts in questions:
            assert request_id not in self.due
            matcher = self.matchers[request_id]
            try:
                for token_id in token_ids:
                    matcher.advance(token_id)
                masks = [self._mask(matcher)]
                for token_id in drafts:
                    if (
                        token_id >= 32 * self.words
                        or not masks[-1][token_id // 32] >> token_id % 32 & 1
                    ):
                        break
                    matcher = matcher.fork()
                    matcher.advance(token_id)
                    masks.append(self._mask(matcher))
            except RequestError as error:
                masks = str(error)
            self.due[request_id] = self.delay(), masks

    def collect(self, idle):
        due = self.due
        self.due = {key: (left - 1, answer) for key, (left, answer) in due.items() if left}
        return {key: answer for key, (left, answer) in due.items() if not left}

    def _mask(self, matcher):
        matcher.fill_mask(words := np.zeros(self.words, np.int32))
        return words


def drain(engine):
    updates = []
    for _ in range(20_000):
        if not engine.busy:
            return updates
        updates += engine.step()
    raise AssertionError("the engine never finished")


def tokens_of(updates, request_id):
    return [token for update in updates if update.id == request_id for token in update.token_ids]
