"""Checks every variant on this machine's adapter, then times Stable Diffusion by stage.

It needs no download and no package: weights are seeded, and the references are stored.
"""

import argparse
import array
import importlib.util
import json
import math
import os
import platform
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import speed
from measuring import measure

ROOT = Path(__file__).resolve().parents[1]
REFERENCES = ROOT / "tests" / "references"
# A stage, its output, its stored inputs and outputs, and its largest error at f32.
CHECKS = [
    ("unet", "out_sample", "stable-diffusion/unet", 3e-4),
    ("text_encoder", "hidden_states", "stable-diffusion/text_encoder", 1e-4),
    ("vae_decoder", "sample", "vae-like-sd.vae_decoder", 1e-4),
]
LARGEST_F16_ERROR = 1e-2


def read_safetensors(file: Path) -> tuple[dict[str, Any], bytes]:
    data = file.read_bytes()
    end = 8 + struct.unpack_from("<Q", data)[0]
    header = json.loads(data[8:end])
    header.pop("__metadata__", None)
    return header, data[end:]


def floats(file: Path, name: str) -> "array.array[float]":
    header, data = read_safetensors(file)
    return array.array("f", data[slice(*header[name]["data_offsets"])])


def write_without(source: Path, name: str, file: Path) -> None:
    header, data = read_safetensors(source)
    del header[name]
    kept = b""
    for entry in header.values():
        start, kept = len(kept), kept + data[slice(*entry["data_offsets"])]
        entry["data_offsets"] = [start, len(kept)]
    text = json.dumps(header).encode()
    file.write_bytes(struct.pack("<Q", len(text)) + text + kept)


def small_model(stage: str, folder: Path) -> list[str]:
    """The compile arguments of the seeded model that a stage's reference was made with."""
    cases = json.loads((REFERENCES / "cases.json").read_text())
    pipelines = json.loads((REFERENCES / "stable-diffusion" / "cases.json").read_text())
    is_vae = stage == "vae_decoder"
    parts = {"vae": cases["autoencoders"]["vae-like-sd"]} if is_vae else pipelines["models"]["sdxl"]
    (folder / "small.json").write_text(json.dumps({"format": "diffc-description", "version": 1, **parts}))
    sizes = [] if is_vae else ["--size=14x10"]
    return [str(folder / "small.json"), f"--random-weights={cases['seed']}", *sizes]


def correctness(diffc: str, folder: Path) -> Iterator[str]:
    yield "| Stage | Precision | Variant | Error against diffusers |\n|---|---|---|--:|"
    artifact, inputs, outputs = (folder / name for name in ("artifact", "in", "out"))
    for stage, output, stored, limit in CHECKS:
        reference = REFERENCES / f"{stored}.safetensors"
        write_without(reference, output, inputs)
        expected = floats(reference, output)
        for precision, largest in (("f32", limit), ("f16", LARGEST_F16_ERROR)):
            flags = [f"--stage={stage}", f"--precision={precision}", "--target=native", "-o", str(artifact)]
            measure([diffc, "compile", *small_model(stage, folder), *flags])
            summary = json.loads(measure([diffc, "inspect", str(artifact), "--json"]).output)
            for variant in summary["stages"][0]["variants"]:
                run = [diffc, "run", str(artifact), f"--stage={stage}", f"--inputs={inputs}", f"-o{outputs}"]
                measure(run, {"DIFFC_VARIANT": variant})
                error = math.dist(floats(outputs, output), expected) / math.hypot(*expected)
                if not error <= largest:
                    sys.exit(
                        f"{stage} at {precision} under {variant} is off by {error:.1e}, so nothing is timed"
                    )
                yield f"| `{stage}` | {precision} | `{variant}` | {error:.1e} |"


def stage_times(diffc: str, model: list[str], folder: Path) -> Iterator[dict[str, Any]]:
    artifact = str(folder / "artifact")
    for stage in ("text_encoder", "unet", "vae_decoder"):
        measure([diffc, "compile", *model, f"--stage={stage}", "--target=native", "-o", artifact])
        bench = [diffc, "bench", artifact, f"--stage={stage}", "--runs=3", "--profile", "--json"]
        figures = json.loads(measure(bench).output)
        figures["trusted_ms"] = json.loads(measure([*bench, "--trust-shaders"]).output)["median_ms"]
        yield figures


def row(name: str, figures: dict[str, Any]) -> str:
    contractions = [kernel for kernel in figures["kernels"] if kernel["flops"]]
    flops, busy = (sum(kernel[field] for kernel in contractions) for field in ("flops", "ms"))
    peak = 1e6 * figures["limits"]["gflop_per_s"]
    return (
        f"| {name} | `{figures['stage']}` | `{figures['variant']}` | {figures['load_ms']:,.0f} ms "
        f"| {figures['median_ms']:,.1f} ms | {figures['trusted_ms']:,.1f} ms "
        f"| {flops / figures['median_ms'] / peak:.0%} | {flops / busy / peak:.0%} |"
    )


def report(diffc: str, is_small: bool, folder: Path) -> Iterator[str]:
    yield "## Correctness\n"
    yield from correctness(diffc, folder)

    yield "\n## Speed\n"
    yield "At batch 1 and f16. Shares are of the measured `fma` peak, by the FLOPs that are executed.\n"
    yield "| Model | Stage | Variant | Load | Run | Run without checks | Share | Share in contractions |"
    yield "|---|---|---|--:|--:|--:|--:|--:|"
    models = {
        f"{name} at {size}": [str(ROOT / "examples" / file), "--random-weights=1", f"--size={size}"]
        for name, file, size in [("SD 1", "sd1.json", "512x512"), ("SDXL", "sdxl.json", "1024x1024")]
    }
    for name, model in ({"A small SDXL": small_model("unet", folder)} if is_small else models).items():
        for figures in stage_times(diffc, model, folder):
            yield row(name, figures)
    limits = figures["limits"]
    yield f"\nAdapter: {figures['adapter']}"
    yield f"\nIts limits: {limits['gflop_per_s']:,.0f} GFLOP/s and {limits['gb_per_s']:,.0f} GB/s"
    yield f"\nHost: {platform.platform()}, {os.cpu_count()} cores\n\n## Beside ONNX Runtime\n"
    if is_small or not importlib.util.find_spec("onnxruntime_ep_webgpu"):
        yield "Not run. It needs the full sizes, and the packages of `benches/requirements.txt`."
    else:
        yield speed.run(diffc, speed.WORKLOADS["sd"]._replace(side=512), rounds=1, runs=3)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--diffc", required=True, help="the release binary")
parser.add_argument("--small", action="store_true", help="a small model, which suits a software adapter")
parser.add_argument("--report", type=Path, default=Path("gpu-report.md"), help="the file to write")
arguments = parser.parse_args()
# Each line is kept as it comes, so a run that is stopped leaves what it has measured.
with tempfile.TemporaryDirectory() as scratch, arguments.report.open("w") as written:
    for line in report(arguments.diffc, arguments.small, Path(scratch)):
        for stream in (sys.stdout, written):
            print(line, file=stream, flush=True)
