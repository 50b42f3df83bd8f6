"""Check that `moeloom generate` gives transformers' prompt ids and greedy tokens, in f32."""

import argparse
import json
import subprocess
import sys
from pydoc_data.topics import topics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

TOKENS = 64
PROMPTS = [
    "Why is the sky blue? Explain it in detail.",
    "Écris un long poème sur la mer, puis traduis-le : 日本語でもお願いします。",
    "Write a Rust function that merges two sorted slices.",
    f"{topics['objects']}\n\nSummarise this text in ten sentences.",
]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--binary", default="target/release/moeloom")
    args = parser.parse_args()
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    verdicts = []
    for prompt in PROMPTS:
        options = {"model": args.model, "device": args.device, "dtype": "f32", "prompt": prompt}
        flags = [f"--{name}={value}" for name, value in options.items()]
        command = [args.binary, "generate", "--json", f"--max-tokens={TOKENS}", *flags]
        ours = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        chat = [{"role": "user", "content": prompt}]
        prompt_ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        # Greedy decoding gives these tokens exactly when each is the best after those before it.
        logits = model(torch.tensor([prompt_ids + ours["ids"][:-1]])).logits[0]
        ids = logits[len(prompt_ids) - 1 :].argmax(-1).tolist()
        verdicts.append(ours["prompt_ids"] == prompt_ids and ours["ids"] == ids)
        sizes = {"prompt_tokens": len(prompt_ids), "tokens": len(ids)}
        print(json.dumps({"equal": verdicts[-1], **sizes, "text": ours["text"][:60]}), flush=True)
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
