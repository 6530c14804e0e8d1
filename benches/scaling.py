"""The time per pixel of an autoencoder's convolutions, at two sizes that differ tenfold."""

import json
import statistics
import tempfile
from pathlib import Path

from measuring import measure
from speed import WORKLOADS

SIZES = [(64, 64), (208, 200)]
CONVOLUTIONS = ("conv", "winograd", "add_shares")


def run(diffc: str, rounds: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        workload = WORKLOADS["vae128"]
        for width, height in SIZES:
            flags = [f"--size={width}x{height}", "--stage=vae_decoder", "--target=native", "--precision=f32"]
            measure(
                [diffc, "compile", workload.model, *flags, *workload.flags, f"-o{Path(scratch, str(width))}"]
            )

        def microseconds(width: int, height: int) -> float:
            bench = [diffc, "bench", str(Path(scratch, str(width))), "--stage=vae_decoder", "--runs=1"]
            kernels = json.loads(measure([*bench, "--profile", "--json"]).output)["kernels"]
            times = [float(kernel["ms"]) for kernel in kernels if kernel["name"].startswith(CONVOLUTIONS)]
            return 1e3 * sum(times) / (width * height)

        turns = [[microseconds(*size) for size in SIZES] for _ in range(rounds)]
    lines = ["| Decode to | Convolutions, per pixel | Against the smallest |", "|---|--:|--:|"]
    for number, (width, height) in enumerate(SIZES):
        lines.append(
            f"| {width}x{height} | {statistics.median(turn[number] for turn in turns):.0f} µs "
            f"| {statistics.median(turn[number] / turn[0] for turn in turns):.2f} |"
        )
    return "\n".join(lines)
