"""Writes the pictures of the tests' made-up family, from PyTorch, transformers and diffusers' flow scheduler.

Run it through `tests/conformance/run references`.
"""

import json
from typing import Any

import diffusers
import numpy as np
import pipelines
import seeded
import torch
import transformers
from diffusers.models.embeddings import get_timestep_embedding
from make_references import REFERENCES
from PIL import Image
from torch.nn import functional

FOLDER = REFERENCES / "toy"
CASES = json.loads((FOLDER / "cases.json").read_text())
MODEL = CASES["model"]
SEED = json.loads((REFERENCES / "cases.json").read_text())["seed"]
WIDTH = MODEL["transformer"]["toy_width"]
PATCH = 2
CHANNELS = 3 * PATCH * PATCH
HEADS = 2


def context(prompt: str) -> torch.Tensor:
    tokenizer = pipelines.tokenizer("<|endoftext|>")
    states = []
    for part in ("text_encoder", "text_encoder_2", "text_encoder_3"):
        config = transformers.CLIPTextConfig(**MODEL[part])
        encoder = seeded.fill(transformers.CLIPTextModel(config), SEED)
        length = config.max_position_embeddings
        ids = tokenizer(prompt, padding="max_length", max_length=length, truncation=True, return_tensors="pt")
        states.append(functional.pad(encoder(ids.input_ids)[0], (0, WIDTH - config.hidden_size)))
    return torch.cat(states, dim=1)


def linear(name: str, x: torch.Tensor, width: int) -> torch.Tensor:
    matrix = seeded.weight(SEED, f"{name}.weight", (width, x.shape[-1]))
    return functional.linear(x, matrix, seeded.weight(SEED, f"{name}.bias", (width,)))


def velocity(patches: torch.Tensor, time: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
    embedding = get_timestep_embedding(time[None], WIDTH, flip_sin_to_cos=True, downscale_freq_shift=0)
    x = linear("patches_in", patches, WIDTH) + embedding
    tokens = torch.cat([states, x], dim=1)
    queries, keys, values = (
        linear(name, source, WIDTH).unflatten(2, (HEADS, -1)).transpose(1, 2)
        for name, source in [("to_q", x), ("to_k", tokens), ("to_v", tokens)]
    )
    x = x + functional.scaled_dot_product_attention(queries, keys, values).transpose(1, 2).flatten(2)
    return linear("patches_out", functional.gelu(x), CHANNELS)


def paint(settings: dict[str, Any]) -> Image.Image:
    rows, columns = (side // PATCH for side in MODEL["transformer"]["sample_size"])
    steps = settings["steps"]
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler.from_config(MODEL["scheduler"])
    scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))

    generator = torch.Generator().manual_seed(settings["seed"])
    patches = torch.randn((1, rows * columns, CHANNELS), generator=generator)
    prompt, negative = context(settings["prompt"]), context(settings.get("negative", ""))
    for time in scheduler.timesteps:
        without = velocity(patches, time, negative)
        guided = without + settings["guidance"] * (velocity(patches, time, prompt) - without)
        patches = scheduler.step(guided, time, patches).prev_sample

    planes = functional.pixel_shuffle(patches.transpose(1, 2).unflatten(2, (rows, columns)), PATCH)
    pixels = ((planes[0] / 2 + 0.5).clamp(0, 1) * 255).round().byte()
    return Image.fromarray(pixels.permute(1, 2, 0).numpy())


if __name__ == "__main__":
    for name, picture in CASES["pictures"].items():
        paint(picture).save(FOLDER / f"{name}.png")
