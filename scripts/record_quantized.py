"""Record how PyPI's gguf and PyTorch's float8 decode seeded bytes.

Writes the fixture against which the conformance suite checks the reference's and the kernels'
decoders, bit for bit.
"""

import json
from pathlib import Path

import gguf
import numpy as np
import torch

FIXTURE = Path(__file__).parents[1] / "tests/conformance/quantized.jsonl"
# Where each format keeps its f16 factors.
FACTORS = {"Q8_0": [0], "Q4_K": [0, 2], "Q5_K": [0, 2], "Q6_K": [208]}
# A block's first factor: ordinary, negative and subnormal. Its second is the next of these.
HALVES = [0x2E67, 0xD1A3, 0x0235]


def record(name: str, stored: np.ndarray, scales: list[float], weights: np.ndarray) -> str:
    assert weights.dtype == np.float32
    row = {
        "format": name,
        "rows": len(stored),
        "stored": stored.tobytes().hex(),
        "scales": scales,
        "weights": weights.astype("<f4").tobytes().hex(),
    }
    return json.dumps(row) + "\n"


def integer_format(name: str, rng: np.random.Generator) -> str:
    kind = gguf.GGMLQuantizationType[name]
    blocks = rng.integers(0, 256, (len(HALVES), gguf.GGML_QUANT_SIZES[kind][1]), dtype=np.uint8)
    for index, at in enumerate(FACTORS[name]):
        halves = np.roll(np.array(HALVES, dtype="<u2"), -index)
        blocks[:, at : at + 2] = halves.view(np.uint8).reshape(-1, 2)
    return record(name, blocks, [], gguf.dequantize(blocks, kind))


def fp8() -> str:
    """Every e4m3 value, in a row of two blocks."""
    stored, scales = torch.arange(256, dtype=torch.uint8)[None], torch.tensor([0.0123, 7.7e-4])
    weights = stored.view(torch.float8_e4m3fn).float() * scales.repeat_interleave(128)
    return record("FP8", stored.numpy(), scales.tolist(), weights.numpy())


def main() -> None:
    rng = np.random.default_rng(0)
    FIXTURE.write_text(fp8() + "".join(integer_format(name, rng) for name in FACTORS))


if __name__ == "__main__":
    main()
