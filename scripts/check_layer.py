"""Check `moeloom layer` on a granite checkpoint against PyTorch autograd in f64.

Compares every element of the output and of all four gradients, and exits with 1 if one is out of
bounds. The input comes from record_layer.py. For a checkpoint in a folder it needs PyTorch alone.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F

Tensors = dict[str, torch.Tensor]

STORED = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "I64": torch.int64}
BOUNDS = {"bf16": 1e-2, "f16": 2e-3, "f32": 1e-5}
WEIGHTS = {"router": "router.layer", "gate_up": "input_linear", "down": "output_linear"}
# How far below an expert that was passed over a chosen one's logit may be: rounding in f32.
LOGIT_SLACK = 1e-4


def read_tensors(path: Path, prefix: str = "") -> Tensors:
    """The tensors of a safetensors file whose names start with `prefix`, by what follows it."""
    tensors = {}
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        data_start = file.tell()
        for name, entry in header.items():
            if name.startswith(prefix) and name != "__metadata__":
                start, end = entry["data_offsets"]
                file.seek(data_start + start)
                values = torch.frombuffer(
                    bytearray(file.read(end - start)), dtype=STORED[entry["dtype"]]
                )
                tensors[name.removeprefix(prefix)] = values.view(entry["shape"])
    return tensors


def read_weights(model: str, layer: int) -> Tensors:
    folder = Path(model)
    if not folder.is_dir():
        from huggingface_hub import hf_hub_download

        folder = Path(hf_hub_download(model, "model.safetensors")).parent
    stored = read_tensors(folder / "model.safetensors", f"model.layers.{layer}.block_sparse_moe.")
    return {name: stored[f"{key}.weight"] for name, key in WEIGHTS.items()}


def autograd(inputs: Tensors, ids: torch.Tensor) -> Tensors:
    """The layer and its gradients for the given experts, named as in moeloom's output file."""
    leaves = {name: inputs[name].requires_grad_() for name in ("hidden", *WEIGHTS)}
    hidden, router, gate_up, down = leaves.values()
    weights = F.linear(hidden, router).gather(1, ids).softmax(1)
    output = torch.zeros_like(hidden)
    for expert, (own_gate_up, own_down) in enumerate(zip(gate_up, down, strict=True)):
        tokens, choices = torch.where(ids == expert)
        gate, up = F.linear(hidden[tokens], own_gate_up).chunk(2, 1)
        rows = F.linear(F.silu(gate) * up, own_down) * weights[tokens, choices, None]
        output = output.index_add(0, tokens, rows)
    gradients = torch.autograd.grad(output, list(leaves.values()), inputs["grad_output"])
    named = {f"grad_{name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {"expert_weights": weights.detach(), "output": output.detach(), **named}


def compare(actual: Tensors, inputs: Tensors, dtype: str) -> bool:
    ids = actual["expert_ids"]
    logits = F.linear(inputs["hidden"], inputs["router"])
    shortfall = (logits.topk(ids.size(1)).values - logits.gather(1, ids)).abs().max().item()
    errors = {
        name: ((actual[name] - expected).norm() / expected.norm()).item()
        for name, expected in autograd(inputs, ids).items()
    }
    passed = shortfall <= LOGIT_SLACK and all(error <= BOUNDS[dtype] for error in errors.values())
    figures = {name: float(f"{error:.2g}") for name, error in errors.items()}
    print(json.dumps({"dtype": dtype, "passed": passed, "logit_shortfall": shortfall, **figures}))
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--binary", default="target/release/moeloom")
    args = parser.parse_args()

    stored = read_weights(args.model, args.layer) | read_tensors(args.input)
    verdicts = []
    for dtype in BOUNDS:
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "output.safetensors")
            options = {
                "model": args.model,
                "layer": args.layer,
                "device": args.device,
                "dtype": dtype,
            }
            options |= {"input": args.input, "output": output}
            flags = [f"--{name}={value}" for name, value in options.items()]
            subprocess.run([args.binary, "layer", *flags], check=True, stdout=subprocess.DEVNULL)
            inputs = {
                name: tensor.to(STORED[dtype.upper()]).double() for name, tensor in stored.items()
            }
            verdicts.append(compare(read_tensors(output), inputs, dtype))
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
