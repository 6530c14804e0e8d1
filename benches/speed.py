"""Times a stage of a model in diffc and in ONNX Runtime's WebGPU provider, in turns.

Each turn is a new process. The first round starts with empty caches, and gives the cold
start. The other rounds give every other figure.
"""

import itertools
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from measuring import measure

PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]


class Workload(NamedTuple):
    model: str
    stage: str
    side: int
    # The prompt's length, for a transformer.
    tokens: int | None = None

    @property
    def flags(self) -> list[str]:
        """A config alone gets random weights."""
        flags = ["--random-weights=1"] if self.model.endswith(".json") else []
        return flags + ([f"--max-tokens={self.tokens}"] if self.tokens else [])


AUTOENCODER = os.environ.get("DIFFC_AUTOENCODER", "stabilityai/sd-vae-ft-mse")
WORKLOADS = {
    "ddpm": Workload("google/ddpm-cifar10-32", "unet", 32),
    "vae64": Workload(AUTOENCODER, "vae_decoder", 64),
    "vae128": Workload(AUTOENCODER, "vae_decoder", 128),
    "sd": Workload(str(Path(__file__).with_name("sd2-unet.json")), "unet", 128),
    "klein": Workload(str(Path(__file__).with_name("klein-blocks.json")), "transformer", 128, tokens=64),
}


@dataclass
class Contender:
    name: str
    command: list[str]
    turns: list[dict[str, Any]] = field(default_factory=list)

    def warm(self, figure: str) -> list[float]:
        return [turn[figure] for turn in self.turns[1:]]


def prepare(diffc: str, workload: Workload, folder: Path, runs: int) -> list[Contender]:
    """Exports and compiles the model. The peer comes first."""
    onnx, side = str(folder / "model.onnx"), workload.side
    measure([*PEER, "export", workload.model, workload.stage, str(side), str(workload.tokens or 0), onnx])
    contenders = [Contender("ONNX Runtime WebGPU", [*PEER, "time", onnx, str(runs)])]
    forms = {f"diffc `{target}`": (target, "f32") for target in ("native", "portable")}
    if workload.stage == "transformer":
        forms |= {f"diffc `portable`, {own}": ("portable", own) for own in ("f16", "int4")}
    for name, (target, precision) in forms.items():
        artifact, stage = str(folder / f"{target}-{precision}"), f"--stage={workload.stage}"
        flags = ["--target", target, "--precision", precision, "--size", f"{side}x{side}", stage]
        measure([diffc, "compile", workload.model, "-o", artifact, *flags, *workload.flags])
        contenders.append(Contender(name, [diffc, "bench", artifact, stage, "--json", "--runs", str(runs)]))
    return contenders


def report(contenders: list[Contender]) -> Iterator[str]:
    yield (f"Adapter: {contenders[1].turns[0]['adapter']}, {os.cpu_count()} cores\n")
    yield ("| | Run | Speed-up | Its range | Cold start | Peak resident |")
    yield ("|---|--:|--:|--:|--:|--:|")
    peer_steps = contenders[0].warm("median_ms")
    for contender in contenders:
        steps, cold = contender.warm("median_ms"), contender.turns[0]
        ratios = [peer / own for peer, own in zip(peer_steps, steps, strict=True)]
        yield (
            f"| {contender.name} | {statistics.median(steps):,.0f} ms "
            f"| {statistics.median(ratios):.2f}x | {min(ratios):.2f} to {max(ratios):.2f} "
            f"| {(cold['load_ms'] + cold['first_ms']) / 1e3:.1f} s "
            f"| {max(contender.warm('peak_mb')):.0f} MB |"
        )


def run(diffc: str, workload: Workload, rounds: int, runs: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        contenders = prepare(diffc, workload, Path(scratch), runs)
        # A turn can slow the next one on a shared machine, so the order changes.
        orders = itertools.cycle(itertools.permutations(enumerate(contenders)))
        for round_number in range(rounds + 1):
            for number, contender in next(orders):
                print(f"round {round_number}: {contender.name}", file=sys.stderr)
                caches = ["MESA_SHADER_CACHE_DIR", "__GL_SHADER_DISK_CACHE_PATH", "DIFFC_CACHE"]
                turn = measure(
                    contender.command, dict.fromkeys(caches, str(Path(scratch, f"cache-{number}")))
                )
                contender.turns.append(json.loads(turn.output) | {"peak_mb": turn.peak_mb})
    title = f"`{workload.stage}` of `{Path(workload.model).name}` at {workload.side}x{workload.side}"
    return "\n".join([title, *report(contenders)])
