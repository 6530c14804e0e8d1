"""Times one step of the real DDPM in diffc and in ONNX Runtime's WebGPU provider, in turns.

Each turn is a new process, whose peak resident size comes from the kernel. The first round starts
with an empty driver cache, and gives the cold start. The other rounds give every other figure.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

MODEL = "google/ddpm-cifar10-32"
PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]


@dataclass
class Contender:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    turns: list[dict[str, Any]] = field(default_factory=list)

    def warm(self, figure: str) -> list[float]:
        return [turn[figure] for turn in self.turns[1:]]


def measure(command: list[str], variables: dict[str, str]) -> tuple[str, float]:
    """A command's standard output, and its peak resident size in MB."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors, env=os.environ | variables)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            sys.exit(f"{' '.join(command)} failed:\n{errors.read()}")
        unit = 1 if sys.platform == "darwin" else 1024
        return output.read(), usage.ru_maxrss * unit / 1e6


def prepare(diffc: str, folder: Path, runs: int) -> list[Contender]:
    """Exports and compiles the model. The peer comes first."""
    onnx = str(folder / "unet.onnx")
    measure([*PEER, "export", MODEL, onnx], {})
    contenders = [Contender("ONNX Runtime WebGPU", [*PEER, "time", onnx, str(runs)])]
    for name, target, precision, variant in [
        ("diffc `native`", "native", "f32", ""),
        ("diffc `native`, f16", "native", "f16", ""),
        ("diffc `portable`", "portable", "f32", ""),
        ("diffc `portable`, GPU schedules", "portable", "f32", "hardware"),
    ]:
        artifact = str(folder / f"{target}-{precision}")
        flags = ["--target", target, "--precision", precision]
        _, peak = measure([diffc, "compile", MODEL, "-o", artifact, *flags], {})
        print(f"compiling {name} peaked at {peak:.0f} MB", file=sys.stderr)
        bench = [diffc, "bench", artifact, "--stage", "unet", "--json", "--runs", str(runs)]
        contenders.append(Contender(name, bench, {"DIFFC_VARIANT": variant}))
    return contenders


def report(contenders: list[Contender]) -> None:
    print(f"Adapter: {contenders[1].turns[0]['adapter']}, {os.cpu_count()} cores\n")
    print("| | Step | Speed-up | Its range | Cold start | Peak resident |")
    print("|---|--:|--:|--:|--:|--:|")
    peer_steps = contenders[0].warm("median_ms")
    for contender in contenders:
        steps, cold = contender.warm("median_ms"), contender.turns[0]
        ratios = [peer / own for peer, own in zip(peer_steps, steps, strict=True)]
        print(
            f"| {contender.name} | {statistics.median(steps):,.0f} ms "
            f"| {statistics.median(ratios):.2f}x | {min(ratios):.2f} to {max(ratios):.2f} "
            f"| {(cold['load_ms'] + cold['first_ms']) / 1e3:.1f} s "
            f"| {max(contender.warm('peak_mb')):.0f} MB |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--diffc", required=True, help="the release binary")
    parser.add_argument("--rounds", type=int, default=3, help="rounds after the cold one")
    parser.add_argument("--runs", type=int, default=3, help="timed steps in each turn")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        contenders = prepare(arguments.diffc, Path(scratch), arguments.runs)
        for round_number in range(arguments.rounds + 1):
            for number, contender in enumerate(contenders):
                print(f"round {round_number}: {contender.name}", file=sys.stderr)
                cache = {"MESA_SHADER_CACHE_DIR": str(Path(scratch, f"driver-cache-{number}"))}
                output, peak = measure(contender.command, contender.variables | cache)
                contender.turns.append(json.loads(output) | {"peak_mb": peak})
    report(contenders)


if __name__ == "__main__":
    main()
