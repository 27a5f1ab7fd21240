"""Speculative decoding against plain decoding, by total time with prefill included.

    python benchmarks/speculation.py MODEL --draft MODEL|ngram --kinds code,prose [--temperature T]
    python benchmarks/speculation.py MODEL --draft MODEL --kinds prose --at-once 1,4,16,32

The two engines take turns on each group of prompts, and must give the same tokens.
"""

import argparse
import importlib
import inspect
import itertools
import time

from tandem import LLM, SamplingParams

CODE = [
    "a class for a least-recently-used cache",
    "merge sort, with a helper that merges two lists",
    "a function that reads a CSV file and prints each column's mean",
    "breadth-first search over a graph given as a dictionary",
    "a bank account class with deposits, withdrawals and transfers",
    "functions that convert to and from Roman numerals",
    "a binary search tree with insertion and lookup",
    "a decorator that retries a function with exponential backoff",
    "a command-line tool that counts the words in files",
    "matrix multiplication and transposition on lists of lists",
]
PROSE = [
    "Write a story about a lighthouse keeper who is afraid of the sea.",
    "Explain in detail why the seasons change.",
    "Write an essay on whether cities should ban cars from their centres.",
    "Describe a morning at a busy fish market, at length.",
    "Write a long letter that thanks a teacher, twenty years later.",
    "Tell the history of the printing press and its effects.",
    "Give detailed advice to someone who is moving abroad alone.",
    "Write a review of an imaginary restaurant on the moon.",
    "Compare living in the mountains with living by the coast.",
    "Explain thoroughly how vaccines train the immune system.",
]
# Files to edit come from Python's own library: (module, function, a name in it, its new name).
EDITS = [
    ("colorsys", "rgb_to_hsv", "maxc", "largest"),
    ("colorsys", "hsv_to_rgb", "i", "sector"),
    ("bisect", "insort_right", "lo", "low"),
    ("heapq", "_siftdown", "newitem", "item"),
    ("posixpath", "join", "sep", "separator"),
    ("fnmatch", "filter", "pat", "pattern"),
    ("html", "escape", "s", "text"),
    ("genericpath", "commonprefix", "m", "paths"),
    ("statistics", "median", "data", "values"),
    ("linecache", "getlines", "filename", "path"),
]


def edit_prompt(module: str, function: str, old: str, new: str) -> str:
    source = inspect.getsource(importlib.import_module(module))
    code = f"def {function}(" + source.split(f"\ndef {function}(")[1].split("\ndef ")[0].rstrip()
    return f"```python\n{code}\n```\nRename `{old}` to `{new}` and give the whole function again."


def prompts_of(kind: str) -> list[str]:
    if kind == "edit":
        return [edit_prompt(*edit) for edit in EDITS]
    return [f"Write Python code for {task}." for task in CODE] if kind == "code" else PROSE


def compare(engines: list[LLM], groups: list[list[str]], params: SamplingParams) -> str:
    seconds, tokens = [0.0, 0.0], 0
    for group in groups:
        answers = []
        for index, llm in enumerate(engines):
            start = time.perf_counter()
            chats = [[{"role": "user", "content": prompt}] for prompt in group]
            results = llm.chat(chats, params, use_tqdm=False)
            seconds[index] += time.perf_counter() - start
            answers.append([result.outputs[0].token_ids for result in results])
        assert answers[0] == answers[1], "drafts changed the answer"
        tokens += sum(map(len, answers[0]))
    plain, drafted = (tokens / elapsed for elapsed in seconds)
    return f"plain {plain:.1f}, with drafts {drafted:.1f} tokens/s: {drafted / plain:.2f}x"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--draft", required=True)
    parser.add_argument("--kinds", default="code,prose")
    parser.add_argument("--prompts", type=int, default=10)
    parser.add_argument("--at-once", default="1")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    args = parser.parse_args()

    options = {"deterministic": True, "enable_prefix_caching": False, "max_model_len": 2048}
    options |= {"kv_cache_memory_bytes": 2**31}
    engines = [LLM(args.model, **options), LLM(args.model, draft_model=args.draft, **options)]
    length = {"min_tokens": args.tokens, "max_tokens": args.tokens}
    params = SamplingParams(temperature=args.temperature, seed=0, **length)
    for kind, size in itertools.product(args.kinds.split(","), map(int, args.at_once.split(","))):
        prompts = itertools.cycle(prompts_of(kind))
        groups = [list(itertools.islice(prompts, size)) for _ in range(-(-args.prompts // size))]
        print(f"{kind}, {size} at once: {compare(engines, groups, params)}", flush=True)


if __name__ == "__main__":
    main()
