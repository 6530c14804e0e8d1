"""Writes the pictures of add-ons that the other tests compare with, from diffusers and spandrel.

Run it through `tests/conformance/run references`.
"""

import json
from typing import Any

import numpy as np
import pipelines
import seeded
import skimage.data
import steering
import upscalers
from make_references import REFERENCES
from make_sd_references import CASES, SEED
from PIL import Image
from safetensors.torch import save_file

FOLDER = REFERENCES / "add-ons"
ADD_ONS = json.loads((FOLDER / "cases.json").read_text())
JOB = {"prompt": "a red kite!", "size": "16x16", "steps": 4, "guidance": 5}


def photograph(width: int, height: int) -> Any:
    return Image.fromarray(skimage.data.astronaut()).resize((width, height), Image.Resampling.LANCZOS)


def save(picture: Any, name: str) -> None:
    assert np.asarray(picture).std() > 15, name
    picture.save(FOLDER / f"{name}.png")


def main() -> None:
    parts, scheduler = pipelines.parts(CASES["models"]["sd1"], SEED), CASES["scheduler"]
    hints = {"edges": photograph(16, 16), "pose": photograph(21, 11).rotate(180)}
    for name, hint in hints.items():
        save(hint, name)
    controls = [
        steering.Control(steering.controlnet(ADD_ONS["edges"], SEED), hints["edges"], 0.8, 0, 0.5),
        steering.Control(steering.controlnet(ADD_ONS["pose"], SEED), hints["pose"], 1, 0.25, 0.8),
    ]
    save(pipelines.paint(parts, scheduler, JOB), "plain")
    steered = steering.paint(parts, scheduler, JOB, controls)
    save(steered, "steered")
    save(
        steering.paint(parts, scheduler, steering.second_pass(JOB, steered, "24x20", 0.75), controls), "hires"
    )

    tiny = parts | {"vae": seeded.autoencoder(ADD_ONS["tiny"], SEED)}
    # Euler's last step ends at its guess, so the last preview is the tiny decoder's picture.
    save(pipelines.paint(tiny, scheduler, JOB), "tiny")
    edit = {"image": FOLDER / "edges.png", "mask": REFERENCES / "mask.png", "strength": 0.75}
    save(pipelines.paint(tiny, scheduler, JOB | edit), "tiny-mask")

    ink = steering.lora(parts, r"down_blocks_0.*(attn|ff)|te_.*layers_1", 2, 1)
    oil = steering.lora(parts, r"down_blocks_0.*(to_v|conv|time_emb)|upsamplers", 3, 2)
    for name, tensors, weight in [("ink", ink, 1.5), ("oil", oil, -0.75)]:
        save_file(tensors, FOLDER / f"{name}.safetensors")
        steering.add_lora(parts, tensors, weight)
    save(pipelines.paint(parts, scheduler, JOB), "mix")

    photograph(131, 9).save(FOLDER / "strip.png")
    for name in ("dense", "compact"):
        made, _ = upscalers.network(ADD_ONS[name], SEED)
        save(upscalers.enlarge(made, photograph(131, 9)), name)


if __name__ == "__main__":
    main()
