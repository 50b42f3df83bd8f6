"""Convert the small models of `record_models.py` with llama.cpp's own converter.

Writes the files of the conformance suite's `models` tests, whose logits must be the recorded ones.
"""

import argparse
import importlib
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

from record_models import FIXTURE, weights
from safetensors.torch import save_file

# Each file's name, its line in the recordings, and the converter's options.
FILES = [
    ("granitemoe", 0, []),
    ("qwen3moe", 2, ["--fuse-qkv"]),
    ("qwen35moe", 4, ["--split-max-tensors", "20"]),
    ("qwen35", 6, ["--fuse-qkv"]),
]


def save(recording: dict[str, Any], folder: Path) -> None:
    config = recording["config"]
    tensors = {name: weights(*entry) for name, entry in recording["tensors"].items()}
    if config["model_type"].startswith("qwen3_5"):
        # One tensor of a prediction layer is enough for the converter to count another block.
        config["mtp_num_hidden_layers"] = 1
        tensors["mtp.norm.weight"] = weights([config["hidden_size"]], 0)
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="the folder that holds convert_hf_to_gguf.py")
    source = parser.parse_args().llama_cpp
    sys.path[:0] = [str(source), str(source / "gguf-py")]
    conversion = importlib.import_module("conversion")
    recordings = [json.loads(line) for line in FIXTURE.read_text().splitlines()]

    for name, line, options in FILES:
        # These models have no tokenizer.
        converter = conversion.get_model_class(recordings[line]["config"]["architectures"][0])
        converter.set_vocab = converter._set_vocab_none
        with tempfile.TemporaryDirectory() as folder:
            save(recordings[line], Path(folder))
            output = FIXTURE.parent / "converted" / f"{name}.gguf"
            fixed = ["--outtype", "bf16", "--model-name", name, "--outfile", str(output)]
            sys.argv[1:] = [folder, *fixed, *options]
            runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")


if __name__ == "__main__":
    main()
