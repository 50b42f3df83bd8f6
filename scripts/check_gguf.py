"""Check GGUF files of granite against its safetensors form and against llama.cpp.

Each must give transformers' prompt ids, and a perplexity within 1% of `llama-perplexity`'s.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pydoc_data.topics import topics
from typing import Any

from check_generate import PROMPTS
from transformers import AutoTokenizer

SPACES_BEFORE_DIGITS = "Steps:\n\n1. Add   12345 and\t\t67.\n    2. It's <b>done</b>!"


def output(*command: object) -> str:
    words = [str(word) for word in command]
    return subprocess.check_output(words, stderr=subprocess.STDOUT, text=True)


def has_same_ids(binary: str, file: str, tokenizer: Any, prompt: str) -> bool:
    report = output(
        binary, "generate", "--json", "--max-tokens=0", "--model", file, "--prompt", prompt
    )
    chat = [{"role": "user", "content": prompt}]
    ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    return bool(json.loads(report)["prompt_ids"] == ids)


def perplexities(example: str, peer: str, file: str, chunks: int) -> tuple[float, float]:
    # With single spaces alone, llama.cpp's cut at digits makes no difference to the tokens.
    text = " ".join(" ".join(topics[topic] for topic in ("objects", "execmodel", "types")).split())
    with tempfile.NamedTemporaryFile("w") as saved:
        print(text, end="", file=saved, flush=True)
        ours = output(example, file, saved.name, chunks).split()[-1]
        theirs = output(peer, "-m", file, "-f", saved.name, "-c", 512, "--chunks", chunks)
    return float(ours), float(re.findall(r"PPL = ([\d.]+)", theirs)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_perplexity")
    parser.add_argument("files", nargs="+")
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--build", default="target/release")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    binary, example = f"{args.build}/moeloom", f"{args.build}/examples/perplexity"

    verdicts = []
    for file in args.files:
        prompts = [*PROMPTS, SPACES_BEFORE_DIGITS]
        same = all(has_same_ids(binary, file, tokenizer, prompt) for prompt in prompts)
        ours, theirs = perplexities(example, args.llama_perplexity, file, args.chunks)
        verdicts.append(same and abs(ours / theirs - 1) < 0.01)
        print(
            json.dumps({"file": file, "same_ids": same, "ours": ours, "peer": theirs}), flush=True
        )
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
