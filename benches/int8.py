"""A step of the real DDPM in each way to store it, and int8 with and without its fold."""

import json
import statistics
import tempfile
from pathlib import Path

from measuring import measure
from speed import WORKLOADS


def run(diffc: str, rounds: int, runs: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        model, quantised = WORKLOADS["ddpm"].model, str(Path(scratch, "int8.safetensors"))
        measure([diffc, "quantize", model, "--count=1", "--steps=4", "-o", quantised])
        forms = {
            "f16": [model],
            "`--precision int8`": [model, "--precision=int8"],
            "`quantize`": [quantised],
            "`quantize`, `--no-pass fold-int8`": [quantised, "--no-pass=fold-int8"],
        }
        folders = [Path(scratch, str(number)) for number in range(len(forms))]
        for folder, arguments in zip(folders, forms.values(), strict=True):
            measure([diffc, "compile", *arguments, "--target=native", "-o", str(folder)])

        def median_ms(folder: Path) -> float:
            bench = [diffc, "bench", str(folder), "--stage=unet", "--json", f"--runs={runs}"]
            return float(json.loads(measure(bench).output)["median_ms"])

        turns = [[median_ms(folder) for folder in folders] for _ in range(rounds)]
        lines = ["| | Pack | Dispatches | Traffic | Run | Against f16 |", "|---|--:|--:|--:|--:|--:|"]
        for number, (name, folder) in enumerate(zip(forms, folders, strict=True)):
            [stage] = json.loads(measure([diffc, "inspect", str(folder), "--kernels", "--json"]).output)[
                "stages"
            ]
            lines.append(
                f"| {name} | {sum(shard.stat().st_size for shard in folder.glob('*/*.bin')) / 1e6:.1f} MB "
                f"| {stage['dispatches']} "
                f"| {sum(kernel['bytes'] for kernel in stage['kernels']) / 1e6:.0f} MB "
                f"| {statistics.median(turn[number] for turn in turns):,.0f} ms "
                f"| {statistics.median(turn[0] / turn[number] for turn in turns):.2f}x |"
            )
        return "\n".join(lines)
