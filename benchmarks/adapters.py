"""Throughput with many adapters in a batch, beside the same engine's without `enable_lora`.

python benchmarks/adapters.py HuggingFaceTB/SmolLM2-360M-Instruct --device cpu
python benchmarks/adapters.py SHAPE_FOLDER --device cuda --load-format dummy
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import safetensors.numpy

from tandem import LLM, LoRARequest, SamplingParams
from tandem.models.model import Model
from tandem.options import EngineOptions


def write_adapters(args, folder):
    """Random factors for every projection, named as PEFT names them."""
    graph = Model.open(EngineOptions(model=args.model, load_format="dummy")).graph()
    shapes = {t.name: t.shape for t in graph.weights if t.name.endswith("_proj.weight")}
    source, requests = np.random.default_rng(0), []
    for number in range(1, args.adapters + 1):
        (path := Path(folder, str(number))).mkdir()
        config = {"peft_type": "LORA", "r": args.rank, "lora_alpha": args.rank}
        (path / "adapter_config.json").write_text(json.dumps(config))
        tensors = {
            name.replace(".weight", f".lora_{letter}.weight"): source.random(shape, "f") / 500
            for name, (outputs, inputs) in shapes.items()
            for letter, shape in (("A", (args.rank, inputs)), ("B", (outputs, args.rank)))
        }
        safetensors.numpy.save_file(tensors, path / "adapter_model.safetensors")
        requests.append(LoRARequest(str(number), number, path))
    return requests


def start(args, **options):
    options |= {"device": args.device, "load_format": args.load_format, "max_num_seqs": 64}
    options |= {"quantization": args.quantization, "max_model_len": args.prompt + args.tokens + 1}
    if args.device != "cpu":
        options["kv_cache_memory_bytes"] = "8GiB"
    return LLM(args.model, skip_tokenizer_init=True, **options)


def speed(args, llm, count, adapters):
    prompts = [random.choices(range(100, 900), k=args.prompt) for _ in range(count)]
    chosen = [adapters[n % len(adapters)] for n in range(count)] if adapters else None
    params = SamplingParams(max_tokens=args.tokens, ignore_eos=True, temperature=0)
    began = time.perf_counter()
    llm.generate(prompts, params, lora_request=chosen, use_tqdm=False)
    return count * args.tokens / (time.perf_counter() - began)


def compare(args, base, adapters):
    llm = start(args, enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank)
    one_token = SamplingParams(max_tokens=1)
    llm.generate([[1]] * len(adapters), one_token, lora_request=adapters, use_tqdm=False)
    for count in (64, 1):
        rounds = [
            (speed(args, base, count, None), speed(args, llm, count, adapters))
            for _ in range(args.rounds)
        ]
        plain, own = map(statistics.median, zip(*rounds, strict=True))
        shares = ", ".join(f"{b / a:.1%}" for a, b in rounds)
        print(f"{count} requests: {plain:.1f} and {own:.1f} tokens a second ({shares})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--adapters", type=int, default=8)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        adapters, base = write_adapters(args, folder), start(args)
        speed(args, base, 1, None)
        compare(args, base, adapters)


if __name__ == "__main__":
    main()
