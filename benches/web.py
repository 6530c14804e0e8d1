"""A step of the real DDPM and the time to its first picture, in Chromium, beside onnxruntime-web."""

import json
import shutil
import statistics
import subprocess
import tempfile
from pathlib import Path

from measuring import measure
from speed import PEER, WORKLOADS

HERE = Path(__file__).resolve().parent


def run(diffc: str, rounds: int, runs: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        site, (model, stage, side, _) = Path(scratch), WORKLOADS["ddpm"]
        measure([*PEER, "export", model, stage, str(side), "0", str(site / "model.onnx")])
        measure([diffc, "compile", model, "--precision=f32", "-o", str(site / "diffc")])
        shutil.copytree(HERE.parent / "node_modules" / "onnxruntime-web" / "dist", site / "ort")
        (site / "index.html").write_text("<!doctype html>")
        with subprocess.Popen(
            [diffc, "serve", scratch, "--port=0"], stdout=subprocess.PIPE, text=True
        ) as server:
            try:
                url = server.stdout.readline().strip() if server.stdout else ""
                output = measure(["node", str(HERE / "web.js"), url, str(rounds), str(runs)]).output
            finally:
                server.terminate()

    turns = [json.loads(line) for line in output.splitlines()]
    steps = [statistics.median(turn["runs_ms"]) for turn in turns]
    lines = [f"Chromium {turns[0]['browser']}, on {turns[0]['adapter']}\n"]
    lines += ["| | Step | Speed-up | Its range | First picture |", "|---|--:|--:|--:|--:|"]
    for first, name in enumerate(["onnxruntime-web", "diffc"]):
        ratios = [peer / own for peer, own in zip(steps[::2], steps[first::2], strict=True)]
        lines.append(
            f"| {name} | {statistics.median(steps[first::2]):,.0f} ms | {statistics.median(ratios):.2f}x "
            f"| {min(ratios):.2f} to {max(ratios):.2f} "
            f"| {statistics.median(turn['first_ms'] for turn in turns[first::2]) / 1e3:.1f} s |"
        )
    return "\n".join(lines)
