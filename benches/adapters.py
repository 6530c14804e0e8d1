"""What three adapters add to a site's bytes, and to the time of a step."""

import json
import re
import statistics
import sys
import tempfile
from pathlib import Path

import numpy
from measuring import measure
from safetensors.numpy import save_file

BENCHES = Path(__file__).resolve().parent
NAMES = ["ink", "oil", "chalk"]
RANK = 16
# The matrices that kohya's scripts train by default: those of every attention and feed-forward layer.
TRAINED = re.compile(r'@"([\w.]*(?:attentions|encoder\.layers)\.[\w.]*)\.weight"\[(\d+),(\d+)((?:,1,1)?)\]')


def write_adapters(diffc: str, model: list[str], folder: Path) -> list[str]:
    """Writes random LoRAs for a model, and gives the flags that pack them."""
    measure([diffc, "compile", *model, "--dump-ir", str(folder / "ir"), "-o", str(folder / "listed")])
    shapes = {}
    for graph in folder.glob("ir/*-0-source.ir"):
        stage = graph.name.split("-")[0]
        if stage in ("unet", "text_encoder"):
            for layer, outputs, inputs, taps in TRAINED.findall(graph.read_text()):
                shapes[f"{stage}.{layer}"] = (int(outputs), int(inputs), (1, 1) if taps else ())
    random = numpy.random.default_rng(0)
    flags = []
    for name in NAMES:
        tensors = {}
        for layer, (outputs, inputs, taps) in shapes.items():
            for factor, shape in [("A", (RANK, inputs)), ("B", (outputs, RANK))]:
                tensors[f"{layer}.lora_{factor}.weight"] = random.normal(0, 0.01, shape + taps).astype(
                    "float16"
                )
        save_file(tensors, folder / f"{name}.safetensors")
        flags.append(f"--adapter={name}={folder / name}.safetensors")
    return flags


def byte_rows(diffc: str, folder: Path) -> list[str]:
    model = [str(BENCHES.parent / "examples/sd1.json")]
    flags = write_adapters(diffc, model, folder)
    lines = ["| SD 1's site | Without | Three adapters add |", "|---|--:|--:|"]
    for precision in ["f16", "int8", "int4"]:
        sizes = []
        for adapters in ([], flags):
            site = folder / "site"
            measure([diffc, "compile", *model, f"--precision={precision}", *adapters, "-o", str(site)])
            # Without weights the model's own shards are not written, but their sizes are known.
            shards = json.loads(measure([diffc, "inspect", str(site), "--json"]).output)["download_bytes"]
            sizes.append(shards + sum(file.stat().st_size for file in site.rglob("*") if file.is_file()))
        lines.append(f"| {precision} | {sizes[0] / 1e6:,.0f} MB | {sizes[1] / sizes[0] - 1:.1%} |")
    return lines


def step_rows(diffc: str, folder: Path, rounds: int, runs: int) -> list[str]:
    model = [str(BENCHES / "sd2-unet.json"), "--size=128x128", "--stage=unet", "--target=native"]
    flags = write_adapters(diffc, model, folder)

    def median_ms(site: str, *chosen: str) -> float:
        bench = [diffc, "bench", str(folder / site), "--stage=unet", "--json", f"--runs={runs}", *chosen]
        return float(json.loads(measure(bench).output)["median_ms"])

    lines = ["| An SD 2 step | Without | With three adapters | Its range |", "|---|--:|--:|--:|"]
    for precision in ["f16", "int8", "int4"]:
        compile_ = [diffc, "compile", *model, "--random-weights=1", f"--precision={precision}"]
        measure([*compile_, "-o", str(folder / "plain")])
        measure([*compile_, *flags, "-o", str(folder / "adapted")])
        chosen = [f"--with={name}" for name in NAMES]
        turns = [(median_ms("plain"), median_ms("adapted", *chosen)) for _ in range(rounds)]
        ratios = [adapted / plain for plain, adapted in turns]
        lines.append(
            f"| {precision} | {statistics.median(plain for plain, _ in turns):,.0f} ms "
            f"| {statistics.median(ratios):.2f}x | {min(ratios):.2f} to {max(ratios):.2f} |"
        )
    return lines


def run(diffc: str, rounds: int, runs: int) -> str:
    with tempfile.TemporaryDirectory() as sized, tempfile.TemporaryDirectory() as timed:
        return "\n".join([*byte_rows(diffc, Path(sized)), "", *step_rows(diffc, Path(timed), rounds, runs)])


# NumPy would count in the peak memory of the other benchmarks' processes, so this one runs apart.
if __name__ == "__main__":
    print(run(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
