"""What one front end can carry: a real server, with simulated workers behind real TCP connections.

    python benchmarks/front_end_limits.py --workers 8 64 256

It measures the server's CPU time below saturation, and divides one core by it. Prompts have 512
tokens. A request's cost comes from answers of one token, and a token's from long answers less that.
The simulated workers step out of phase, as real ones do. There is no Ray.
"""

import argparse
import asyncio
import multiprocessing
import random
import secrets
import time
from contextlib import suppress

import psutil
import uvloop
from front_cost import MODEL, PROMPT_TOKENS, stream

from tandem.api.service import Service
from tandem.api.settings import split_options
from tandem.distributed.cluster.fleet import ClusterFleet
from tandem.distributed.cluster.roster import Member, Roster, Status
from tandem.distributed.routing.router import Replica, Router
from tandem.distributed.transport.channel import Channel, ChannelClosed
from tandem.distributed.transport.dial import Acceptor
from tandem.distributed.workers.layout import worker_spec
from tandem.distributed.workers.protocol import Add, Alive, Hello, Measured, Ready, pack_progress
from tandem.messages import Admission, EngineInfo, EngineStats, Request, Update
from tandem.server import run
from tandem.server.options import ServerOptions
from tandem.timing.costs import StepCost

STEP_SECONDS, ANSWER_TOKENS, VOCAB = 0.04, 64, 49152
COST = StepCost(fixed=STEP_SECONDS, per_token=2e-5, per_request=1e-4)
SIZES = {"max_model_len": 8192, "max_num_seqs": 256, "max_num_batched_tokens": 8192}
INFO = EngineInfo(device="fake", backend="fake", vocab_size=VOCAB, kv_pages=30_000, **SIZES)


async def simulate_worker(connection):
    """Gives each request a random token every step."""
    channel, left, steps = Channel(connection, Hello | Add), {}, 0
    channel.send(Ready(INFO, cost=COST))
    await asyncio.sleep(random.random() * STEP_SECONDS)
    with suppress(ChannelClosed):
        while True:
            await asyncio.sleep(STEP_SECONDS)
            added = [r for message in channel.receive() for r in getattr(message, "requests", ())]
            new, updates = {request.id: request.max_tokens for request in added}, []
            for number, count in (left | new).items():
                updates.append(update := Update(number, [random.randrange(300, VOCAB)]))
                update.admission = Admission(0, 0.0) if number in new else None
                update.finish_reason = "length" if count == 1 else None
            left = {number: count - 1 for number, count in (left | new).items() if count > 1}
            if updates:
                channel.send(pack_progress(updates, EngineStats(running=len(left)), []))
            if (steps := steps + 1) % int(0.5 / STEP_SECONDS) == 0 and updates:
                channel.send(Measured(COST, {}))
            if steps % int(2.5 / STEP_SECONDS) == 0:
                channel.send(Alive())


def simulate_workers(secret, pipe):
    """One acceptor, and behind it a new worker for each caller."""
    loop = uvloop.new_event_loop()

    def admit(connection):
        asyncio.run_coroutine_threadsafe(simulate_worker(connection), loop)

    pipe.send(Acceptor("tcp:127.0.0.1:0", secret, admit).address)
    loop.run_forever()


class FixedDirectory:
    def __init__(self, count, address, secret):
        self.count, self.status, self.secret = count, Status("127.0.0.1", address), secret

    def join(self, start, pools):
        start.secret = self.secret
        specs = (worker_spec("engine", i, "cpu", start.options) for i in range(self.count))
        self.roster = Roster(start, pools, [Member(s, "", self.status) for s in specs], True)
        return self.roster

    def sync(self):
        return self.roster

    def leave(self):
        pass


def serve(directory, pipe):
    run.log.info = lambda form, *values: form.startswith("Serving") and pipe.send(values[-1])
    service = Service(*split_options(MODEL, {}), fleet=ClusterFleet(directory, []))
    run.serve(service, ServerOptions(model_names=[MODEL], port=0, log_requests=False))


def spawn(function, *arguments):
    """Returns the process, and what it sends first."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=function, args=(*arguments, theirs), daemon=True)
    process.start()
    theirs.close()
    return process, ours.recv()


def routing_seconds(count, requests=500):
    sizes = {"rows": 256, "step_tokens": 8192, "kv_pages": INFO.kv_pages, "cost": COST}
    router = Router([Replica(name=str(number), **sizes) for number in range(count)])
    prompts = [random.choices(range(VOCAB), k=PROMPT_TOKENS) for _ in range(requests)]
    started = time.process_time()
    for prompt in prompts:
        router.route(Request(id=0, token_ids=prompt, prompt_len=len(prompt), max_tokens=64))
    return (time.process_time() - started) / requests


def measure(server, port, count, streams):
    def cpu_seconds(action):
        before, started = sum(server.cpu_times()[:2]), time.perf_counter()
        action()
        return sum(server.cpu_times()[:2]) - before, time.perf_counter() - started

    stream(port, "completions", 16, 64, 2)
    request = cpu_seconds(lambda: stream(port, "completions", 16, 512, 1))[0] / 512
    used, seconds = cpu_seconds(
        lambda: stream(port, "completions", streams, 2 * streams, ANSWER_TOKENS)
    )
    token = (used / (2 * streams) - request) / (ANSWER_TOKENS - 1)
    print(
        f"{count} workers: {request * 1e3:.2f} ms a request ({routing_seconds(count) * 1e3:.2f} to "
        f"route it) and {token * 1e6:.0f} µs a token, at {used / seconds:.0%} of a core. One core: "
        f"{1 / request:,.0f} requests/s or {1 / token:,.0f} tokens/s; with answers of 256 tokens, "
        f"{256 / (request + 255 * token):,.0f} tokens/s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[8, 64, 256])
    parser.add_argument("--streams", type=int, default=256)
    args, secret = parser.parse_args(), secrets.token_bytes(32)
    _, address = spawn(simulate_workers, secret)
    for count in args.workers:
        server, port = spawn(serve, FixedDirectory(count, address, secret))
        try:
            measure(psutil.Process(server.pid), port, count, args.streams)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
