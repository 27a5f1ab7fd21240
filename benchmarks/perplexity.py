"""Perplexity of a text on any device, cut and scored as llama-perplexity does it.

    python benchmarks/perplexity.py MODEL --text FILE [--llama-perplexity BINARY] [OPTION=VALUE...]

Options are those of `LLM`, such as device=cuda or quantization=q8_0. The text is cut into chunks
of --context tokens. Only each chunk's second half is scored, so every token has some context.
"""

import argparse
import json
import math
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from tandem import LLM, SamplingParams, TandemError, host
from tandem.checkpoints.checkpoint import open_checkpoint
from tandem.text.tokenizer import load_tokenizer


def cut(model: str, text: str, context: int, options: dict[str, Any]) -> list[list[int]]:
    checkpoint = open_checkpoint(model, options.get("revision"))
    tokenizer = load_tokenizer(checkpoint, options.get("tokenizer"))
    ids, opening = tokenizer.encode(text.removesuffix("\n")), tokenizer.encode("")[:1]
    starts = range(0, len(ids) - context + 1, context)
    return [opening + ids[start + len(opening) : start + context] for start in starts]


def tandem_perplexity(model: str, chunks: list[list[int]], options: dict[str, Any]) -> float:
    context = len(chunks[0])
    llm = LLM(model, **{"max_model_len": context + 1, **options})
    params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    logprobs = []
    for result in llm.generate([{"prompt_token_ids": chunk} for chunk in chunks], params):
        scored = list(zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True))
        logprobs += [
            scores[token].logprob for token, scores in scored[context // 2 + 1 :] if scores
        ]
    return math.exp(-math.fsum(logprobs) / len(logprobs))


def llama_perplexity(args: argparse.Namespace, chunks: int, threads: int) -> float:
    binary = args.llama_perplexity
    command = [binary, "-m", args.model, "-f", args.text, "-c", args.context]
    command += ["--chunks", chunks, "-t", threads]
    run = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace")
    if found := re.search(r"Final estimate: PPL = ([\d.]+)", run.stdout + run.stderr):
        return float(found[1])
    sys.exit(f"{binary} gave no estimate:\n{run.stderr[-1000:]}")


def option(text: str) -> tuple[str, Any]:
    name, value = text.split("=", 1)
    try:
        return name, json.loads(value.lower())
    except ValueError:
        return name, value


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("options", nargs="*", type=option, metavar="OPTION=VALUE")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--context", type=int, default=512)
    parser.add_argument("--chunks", type=int, help="score only the first few")
    parser.add_argument("--llama-perplexity", type=Path, help="also run this on the same GGUF file")
    args = parser.parse_intermixed_args()
    if args.context < 4:
        parser.error("--context must be at least 4")

    options = dict(args.options)
    text = args.text.read_bytes().decode()
    chunks = cut(args.model, text, args.context, options)[: args.chunks]
    if not chunks:
        sys.exit(f"{args.text} has fewer than {args.context} tokens")
    ours = tandem_perplexity(args.model, chunks, options)
    line = f"{Path(args.model).name}, {len(chunks)} chunks of {args.context}: Tandem {ours:.4f}"
    if args.llama_perplexity:
        theirs = llama_perplexity(args, len(chunks), options.get("threads") or host.usable_cores())
        line += f", llama.cpp {theirs:.4f} ({ours / theirs - 1:+.2%})"
    print(line)


if __name__ == "__main__":
    try:
        main()
    except (OSError, TandemError, UnicodeDecodeError) as error:
        sys.exit(str(error))
