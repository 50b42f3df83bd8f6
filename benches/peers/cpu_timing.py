"""Time `moeloom bench` and its PyTorch peers on the CPU, in alternating rounds."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence

Step = Callable[[], object]

ROUNDS = 3
SECONDS = 0.5


def median_us(steps: Sequence[Step]) -> float:
    """The median time of one step, over half a second and at least three passes over them all."""
    times: list[float] = []
    while len(times) < 4 or sum(times[1:]) < SECONDS:
        start = time.perf_counter()
        for step in steps:
            step()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) / len(steps) * 1e6


def compare(binary: str, arguments: str, *peers: Sequence[Step]) -> None:
    """Print moeloom's best round beside the best round of the fastest peer, as a JSON line.

    A peer is the same step on each of several copies of the data, which keep the caches cold.
    """
    command = [binary, "bench", "--device", "cpu", "--json", *arguments.split()]
    ours, theirs = [], []
    for _ in range(ROUNDS):
        ours.append(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout))
        theirs += [median_us(steps) for steps in peers]
    best = min(ours, key=lambda row: row["us"])
    row = {key: best[key] for key in ("op", "shape", "tokens", "dtype", "us")}
    peer = {"peer_us": float(f"{min(theirs):.4g}"), "speedup": round(min(theirs) / best["us"], 2)}
    print(json.dumps(row | peer), flush=True)
