"""Time a GGUF file of the real granite model on the CPU, beside llama.cpp, in alternating rounds.

Make the file with llama.cpp's `convert_hf_to_gguf.py --outtype bf16`, and then `llama-quantize`.
"""

import argparse
import json
import os
import resource
import subprocess
import time
from typing import Any

PROMPT_TOKENS = 512
DECODED = 64


def run_json(*command: object) -> Any:
    words = [str(word) for word in command]
    return json.loads(subprocess.run(words, check=True, capture_output=True).stdout)


def generate(binary: str, gguf: str, *options: object) -> Any:
    return run_json(binary, "generate", "--device", "cpu", "--json", "--model", gguf, *options)


def ours(binary: str, gguf: str) -> list[float]:
    """Like llama-bench: scattered token ids for the prefill, and decoding from a short context."""
    ids = ",".join(str(index * 7919 % 49_000) for index in range(1, PROMPT_TOKENS + 1))
    prefill = generate(binary, gguf, "--prompt-ids", ids, "--max-tokens", 1)
    decode = generate(
        binary, gguf, "--raw", "--prompt", "1, 2, 3, 4, 5,", "--max-tokens", DECODED + 1
    )
    return [prefill["prefill_tokens_per_s"], decode["decode_tokens_per_s"]]


def theirs(llama_bench: str, gguf: str) -> list[float]:
    sizes = ["-p", PROMPT_TOKENS, "-n", DECODED, "-t", len(os.sched_getaffinity(0)), "-r", 1]
    return [row["avg_ts"] for row in run_json(llama_bench, "-m", gguf, "-o", "json", *sizes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench")
    parser.add_argument("gguf")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--binary", default="target/release/moeloom")
    args = parser.parse_args()

    # The first runs also bring the file into the page cache, and are the only children so far.
    ours(args.binary, args.gguf)
    peak_gb = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024 / 1e9
    start = time.perf_counter()
    generate(
        args.binary, args.gguf, "--prompt", "What is the capital of France?", "--max-tokens", 1
    )
    print(json.dumps({"first_token_s": round(time.perf_counter() - start, 2), "peak_gb": peak_gb}))

    rounds = [
        ours(args.binary, args.gguf) + theirs(args.llama_bench, args.gguf)
        for _ in range(args.rounds)
    ]
    best = [round(max(rates), 1) for rates in zip(*rounds, strict=True)]
    for index, phase in enumerate(("prefill", "decode")):
        print(json.dumps({"phase": phase, "tokens_per_s": best[index], "peer": best[index + 2]}))


if __name__ == "__main__":
    main()
