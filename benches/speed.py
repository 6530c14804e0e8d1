"""Times a stage of a model in diffc and in ONNX Runtime's WebGPU provider, in turns.

Each turn is a new process. The first round starts with an empty driver cache, and gives the cold
start. The other rounds give every other figure.
"""

import json
import os
import statistics
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from measuring import measure

PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]


@dataclass
class Workload:
    model: str
    stage: str
    side: int
    flags: tuple[str, ...] = ()


WORKLOADS = {
    "ddpm": Workload("google/ddpm-cifar10-32", "unet", 32),
    "vae": Workload(os.environ.get("DIFFC_AUTOENCODER", "stabilityai/sd-vae-ft-mse"), "vae_decoder", 128),
    "sd": Workload(str(Path(__file__).with_name("sd2-unet.json")), "unet", 128, ("--random-weights=1",)),
}


@dataclass
class Contender:
    name: str
    command: list[str]
    variables: dict[str, str] = field(default_factory=dict)
    turns: list[dict[str, Any]] = field(default_factory=list)

    def warm(self, figure: str) -> list[float]:
        return [turn[figure] for turn in self.turns[1:]]


def prepare(diffc: str, workload: Workload, folder: Path, runs: int) -> list[Contender]:
    """Exports and compiles the model. The peer comes first."""
    onnx, side = str(folder / "model.onnx"), workload.side
    measure([*PEER, "export", workload.model, workload.stage, str(side), onnx])
    contenders = [Contender("ONNX Runtime WebGPU", [*PEER, "time", onnx, str(runs)])]
    for name, target, precision, variant in [
        ("diffc `native`", "native", "f32", ""),
        ("diffc `native`, f16", "native", "f16", ""),
        ("diffc `portable`", "portable", "f32", ""),
        ("diffc `portable`, GPU schedules", "portable", "f32", "hardware"),
    ]:
        artifact, stage = str(folder / f"{target}-{precision}"), f"--stage={workload.stage}"
        flags = ["--target", target, "--precision", precision, "--size", f"{side}x{side}", stage]
        measure([diffc, "compile", workload.model, "-o", artifact, *flags, *workload.flags])
        bench = [diffc, "bench", artifact, stage, "--json", "--runs", str(runs)]
        contenders.append(Contender(name, bench, {"DIFFC_VARIANT": variant}))
    return contenders


def report(contenders: list[Contender]) -> None:
    print(f"Adapter: {contenders[1].turns[0]['adapter']}, {os.cpu_count()} cores\n")
    print("| | Run | Speed-up | Its range | Cold start | Peak resident |")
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


def run(diffc: str, workload: Workload, rounds: int, runs: int) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        contenders = prepare(diffc, workload, Path(scratch), runs)
        for round_number in range(rounds + 1):
            for number, contender in enumerate(contenders):
                print(f"round {round_number}: {contender.name}", file=sys.stderr)
                cache = {"MESA_SHADER_CACHE_DIR": str(Path(scratch, f"driver-cache-{number}"))}
                turn = measure(contender.command, contender.variables | cache)
                contender.turns.append(json.loads(turn.output) | {"peak_mb": turn.peak_mb})
    print(f"`{workload.stage}` of `{Path(workload.model).name}` at {workload.side}x{workload.side}")
    report(contenders)
