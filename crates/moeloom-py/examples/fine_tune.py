"""Generate with a real MoE model, then fine-tune some of its experts, under each implementation."""

import argparse
import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeloom.transformers  # noqa: F401

QUESTION = "What does a loom do?"
ANSWER = " A loom holds the warp threads under tension, so that the weft can be woven through."


def run(name: str, implementation: str, dtype: str, steps: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, experts_implementation=implementation
    )
    model.to("cuda" if torch.cuda.is_available() else "cpu")
    prompt, example = (
        tokenizer(text, return_tensors="pt").to(model.device)
        for text in (QUESTION, QUESTION + ANSWER)
    )

    start = time.perf_counter()
    generated = model.generate(**prompt, max_new_tokens=24, do_sample=False)[0]
    print(
        f"{implementation}: {tokenizer.decode(generated)!r} in {time.perf_counter() - start:.1f} s"
    )

    # Only the last four layers' experts learn.
    model.requires_grad_(False)
    learners = [p for n, p in model.model.layers[-4:].named_parameters() if ".experts." in n]
    optimizer = torch.optim.SGD([p.requires_grad_() for p in learners], lr=0.02)
    start, losses = time.perf_counter(), []
    for _ in range(steps):
        loss = model(**example, labels=example.input_ids).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(round(loss.item(), 4))
    print(f"{implementation}: losses {losses} in {time.perf_counter() - start:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    for implementation in ("moeloom", "eager"):
        run(arguments.model, implementation, arguments.dtype, arguments.steps)
