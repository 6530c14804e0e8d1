"""Times compiles: of real weights, of a large picture, and of ten times the usual number of tensors."""

import json
import statistics
import tempfile
from pathlib import Path

from measuring import measure
from speed import WORKLOADS

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"
ROUNDS = 3


def write_listing(file: Path, layers: int) -> None:
    """An autoencoder under LDM's names, with Stable Diffusion's widths."""
    shapes: dict[str, list[int]] = {}

    def layer(name: str, *shape: int) -> None:
        shapes.update({f"{name}.weight": list(shape), f"{name}.bias": [shape[0]]})

    def resnet(name: str, inputs: int, width: int) -> int:
        for number, channels in ((1, inputs), (2, width)):
            layer(f"{name}.norm{number}", channels)
            layer(f"{name}.conv{number}", width, channels, 3, 3)
        if inputs != width:
            layer(f"{name}.nin_shortcut", width, inputs, 1, 1)
        return width

    levels = list(enumerate([128, 256, 512, 512]))
    for half, side, order, count, inputs, outputs in (
        ("encoder", "down", levels, layers, 3, 8),
        ("decoder", "up", levels[::-1], layers + 1, 4, 3),
    ):
        channels = order[0][1]
        layer(f"{half}.conv_in", channels, inputs, 3, 3)
        for level, width in order:
            for block in range(count):
                channels = resnet(f"{half}.{side}.{level}.block.{block}", channels, width)
            if level != order[-1][0]:
                layer(f"{half}.{side}.{level}.{side}sample.conv", width, width, 3, 3)
        for block in (1, 2):
            resnet(f"{half}.mid.block_{block}", 512, 512)
        layer(f"{half}.mid.attn_1.norm", 512)
        for projection in ("q", "k", "v", "proj_out"):
            layer(f"{half}.mid.attn_1.{projection}", 512, 512, 1, 1)
        layer(f"{half}.norm_out", channels)
        layer(f"{half}.conv_out", outputs, channels, 3, 3)
    file.write_text(json.dumps(shapes))


def run(diffc: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        jobs = {
            f"`{workload.model}`": [workload.model] for workload in WORKLOADS.values() if not workload.flags
        }
        jobs["SD 2 at 768x768, random weights"] = [str(EXAMPLES / "sd2.json"), "--random-weights=1"]
        jobs["SDXL at 1024x1024, no weights"] = [str(EXAMPLES / "sdxl.json")]
        jobs["FLUX.1's decoder at 1024x1024, no weights"] = [
            str(EXAMPLES / "flux1-autoencoder.json"),
            "--stage=vae_decoder",
        ]
        for name, example in [("klein 4B", "flux2-klein-4b"), ("FLUX.1", "flux1-dev")]:
            jobs[f"{name} at 1024x1024, no weights"] = [str(EXAMPLES / f"{example}.json")]
        for layers in (2, 37):
            write_listing(Path(scratch, f"{layers}.json"), layers)
            jobs[f"A listing with {layers} layers a block"] = [str(Path(scratch, f"{layers}.json"))]

        def command(name: str) -> list[str]:
            return [diffc, "compile", *jobs[name], "-o", str(Path(scratch, "out"))]

        rounds = [{name: measure(command(name)) for name in jobs} for _ in range(ROUNDS)]
        print("| Compile | Tensors | Time | Per tensor | Peak resident |\n|---|--:|--:|--:|--:|")
        for name, arguments in jobs.items():
            stages = json.loads(measure([diffc, "inspect", *arguments, "--json"]).output)["stages"]
            tensors = sum(stage["tensors"] for stage in stages)
            milliseconds = 1e3 * statistics.median(turns[name].seconds for turns in rounds)
            print(
                f"| {name} | {tensors:,} | {milliseconds:,.0f} ms | {milliseconds / tensors:.2f} ms "
                f"| {max(turns[name].peak_mb for turns in rounds):.0f} MB |"
            )
