"""The time and memory of a job at its usual size, and at ten times that."""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from measuring import measure

REFERENCES = Path(__file__).resolve().parents[1] / "tests" / "references"
SKIPPED_OPERATION = "%sum = arith.addf %left, %right : tensor<2x1280x32x32xf16>\n"
# In a process of its own: a child's peak resident size starts from its parent's.
SAVE_TENSORS = """
import sys, torch, safetensors.torch
save = torch.save if sys.argv[1].endswith(".ckpt") else safetensors.torch.save_file
save({f"layer.{number}.weight": torch.ones(64) for number in range(int(sys.argv[2]))}, sys.argv[1])
"""

# Writes a job's input of the given size into a folder, and gives diffc's arguments.
Job = Callable[[Path, int], list[str]]


def module(folder: Path, megabytes: int) -> list[str]:
    with (folder / "module.mlir").open("w") as file:
        file.write((REFERENCES / "int8" / "mixed.mlir").read_text().rstrip().removesuffix("}"))
        file.writelines(SKIPPED_OPERATION for _ in range(megabytes * 10**6 // len(SKIPPED_OPERATION)))
        file.write("}\n")
    return ["inspect", file.name]


def checkpoint(name: str) -> Job:
    def job(folder: Path, tensors: int) -> list[str]:
        subprocess.run([sys.executable, "-c", SAVE_TENSORS, folder / name, str(tensors)], check=True)
        return ["convert", str(folder / name), "--to=safetensors", f"-o{folder / 'out.safetensors'}"]

    return job


def pictures(folder: Path, count: int) -> list[str]:
    parts = json.loads((REFERENCES / "stable-diffusion" / "cases.json").read_text())["models"]["sd1"]
    (folder / "sd.json").write_text(json.dumps({"format": "diffc-description", "version": 1, **parts}))
    settings = ["--random-weights=1", "--prompt=a red kite", "--steps=2", f"--count={count}"]
    return ["generate", str(folder / "sd.json"), *settings, f"-o{folder / 'out.png'}"]


JOBS: list[tuple[str, Job, int]] = [
    ("`inspect`, MB of MLIR", module, 2),
    ("`convert`, tensors in safetensors", checkpoint("model.safetensors"), 3_000),
    ("`convert`, tensors in a pickle", checkpoint("model.ckpt"), 3_000),
    ("`generate`, pictures of a small SD 1", pictures, 10),
]


def run(diffc: str, rounds: int) -> str:
    lines = ["| Job | Size | Time | Peak resident |", "|---|--:|--:|--:|"]
    with tempfile.TemporaryDirectory() as scratch:
        for name, job, usual in JOBS:
            for size in (usual, 10 * usual):
                command = [diffc, *job(Path(scratch), size)]
                _warm_up, *turns = (measure(command, {"DIFFC_CACHE": scratch}) for _ in range(rounds + 1))
                milliseconds = 1e3 * statistics.median(turn.seconds for turn in turns)
                peak_mb = max(turn.peak_mb for turn in turns)
                lines.append(f"| {name} | {size:,} | {milliseconds:,.0f} ms | {peak_mb:.0f} MB |")
    return "\n".join(lines)
