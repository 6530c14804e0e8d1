"""Writes the small format-1 artifacts of `tests/released/`, and diffusers' pictures for them.

    python tests/conformance/freeze_format_1.py RELEASED_DIFFC NEW_FOLDER

The binary must be a release that writes format 1. It compiles tiny seeded pipelines from diffusers
folders, and diffusers paints with the same weights. The script fails unless the binary paints each of
those pictures, and unless each picture changes when one of its settings does.
"""

import argparse
import json
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pipelines
import punet
import seeded
import skimage.data
import torch
import transformers
from make_references import round_trip
from make_sd_references import CASES, SEED
from PIL import Image, ImageDraw, ImageOps
from pipelines import Json
from safetensors.torch import load_file

WIDTH = 16
HEIGHT = 8
SIZE = f"{WIDTH}x{HEIGHT}"

# The least PSNR of a picture, in decibels.
TEXT_PSNR = 45
EDIT_PSNR = 40
INT8_PSNR = 40
# A picture with one wrong setting must miss its least PSNR by this many decibels.
MARGIN = 5

# The tokenizers have CLIP's 512 symbols, its first merges, and the start and end tokens.
MERGES = 100
TOKENS = 512 + MERGES + 2

TEXT_ENCODER = {
    "vocab_size": TOKENS,
    "bos_token_id": TOKENS - 2,
    "eos_token_id": TOKENS - 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "hidden_act": "quick_gelu",
}
TEXT_ENCODER_2 = TEXT_ENCODER | {"num_hidden_layers": 2, "hidden_act": "gelu", "projection_dim": 4}
UNET = {
    "sample_size": 8,
    "block_out_channels": [8],
    "norm_num_groups": 2,
    "down_block_types": ["CrossAttnDownBlock2D"],
    "up_block_types": ["UpBlock2D"],
    "mid_block_type": None,
    "layers_per_block": 1,
    "cross_attention_dim": 8,
    "attention_head_dim": 1,
}
XL_UNET = UNET | {
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 4,
}
# Two levels make the latents smaller than the picture, so that a mask has to be scaled down.
VAE = {
    "_class_name": "AutoencoderKL",
    "block_out_channels": [4, 4],
    "norm_num_groups": 1,
    "mid_block_add_attention": False,
    "down_block_types": ["DownEncoderBlock2D"] * 2,
    "up_block_types": ["UpDecoderBlock2D"] * 2,
    "scaling_factor": 0.18215,
}
# One level takes fewer shaders, so models that paint with no mask have this one.
FLAT_VAE = VAE | {
    "block_out_channels": [4],
    "down_block_types": ["DownEncoderBlock2D"],
    "up_block_types": ["UpDecoderBlock2D"],
}
XL_SCALE = {"scaling_factor": 0.13025}
# An untrained UNet removes no noise. A short schedule adds little, so an edit's picture still shows.
SCHEDULER = CASES["scheduler"] | {"num_train_timesteps": 200}

SD1 = {"text_encoder": TEXT_ENCODER, "unet": UNET, "vae": VAE}
MODELS: dict[str, Json] = {
    "sd1": SD1,
    "sdxl": {
        "text_encoder": TEXT_ENCODER | {"num_hidden_layers": 2},
        "text_encoder_2": TEXT_ENCODER_2,
        "unet": XL_UNET | {"cross_attention_dim": 16, "projection_class_embeddings_input_dim": 4 + 6 * 4},
        "vae": VAE | XL_SCALE,
    },
    # A pipeline takes over a megabyte, so one is both SDXL's refiner and a nine-channel inpainting model.
    "inpainting-refiner": {
        "text_encoder_2": TEXT_ENCODER_2,
        "unet": XL_UNET | {"in_channels": 9, "projection_class_embeddings_input_dim": 4 + 5 * 4},
        "vae": VAE | XL_SCALE,
    },
}
# This UNet takes the guidance as an input, as a latent consistency model does, so it has no batch of two.
INT8_MODEL = SD1 | {"unet": UNET | {"time_cond_proj_dim": 8}, "vae": FLAT_VAE}

# With these tokenizers, the prompt takes two chunks.
LONG = "a red kite over the green hills, " * 4 + "and then a quiet blue whale, över 東京!"
TEXT = {"prompt": "a red kite!", "seed": 3, "steps": 4, "guidance": 7.5, "sampler": "euler"}
NEGATIVE = TEXT | {"negative": "blurry and dull"}
IMAGE = TEXT | {"image": "pictures/image.png", "strength": 0.75}
MASK = IMAGE | {"mask": "pictures/mask.png", "strength": 1.0}
JOBS: dict[str, dict[str, Json]] = {
    "sd1": {
        "text": TEXT,
        "negative": NEGATIVE | {"sampler": "dpm++2m"},
        "unguided": TEXT | {"guidance": 1.0, "sampler": "euler-a"},
        "long-prompt": NEGATIVE | {"prompt": LONG, "sampler": "ddim"},
        "image": IMAGE | {"sampler": "pndm"},
        "mask": MASK | {"sampler": "euler-a"},
        "mask-strength": MASK | {"strength": 0.5, "sampler": "ddpm"},
    },
    "sdxl": {
        "text": TEXT,
        "negative": NEGATIVE,
        "empty-negative": TEXT | {"negative": ""},
        "unguided": TEXT | {"guidance": 1.0, "sampler": "lcm"},
        "long-prompt": TEXT | {"prompt": LONG},
        "long-negative": TEXT | {"negative": LONG},
        "image": IMAGE | {"sampler": "euler-a"},
        "mask": MASK | {"sampler": "euler-a"},
        "mask-strength": MASK | {"strength": 0.75, "sampler": "dpm++2m-karras"},
    },
    "inpainting-refiner": {
        "mask": MASK | {"sampler": "euler-a"},
        "mask-strength": MASK | {"strength": 0.75, "sampler": "euler-a"},
        "negative": MASK | {"negative": "blurry and dull"},
        "unguided": MASK | {"guidance": 1.0},
    },
    "int8": {
        "text": TEXT,
        "lcm": TEXT | {"guidance": 2.0, "sampler": "lcm"},
    },
}

# A last bit can flip an int8 rounding, and flips cascade. With few int8 layers, all adapters agree.
KEEP_FLOAT = ["up_blocks", "attn1", "attn2", "proj_in", "proj_out", "conv2", "net.0"]


@dataclass
class Release:
    """The released binary, the folder that is being frozen, and a folder for everything else."""

    binary: Path
    folder: Path
    scratch: Path

    def run(self, *arguments: str | Path) -> str:
        """Runs the binary in the frozen folder, and returns what it printed."""
        variables = os.environ | {"DIFFC_CACHE": str(self.scratch / "cache")}
        command = [self.binary, *arguments]
        return subprocess.check_output(command, cwd=self.folder, env=variables, text=True)

    def compile(self, model: str | Path, name: str, *flags: str) -> None:
        self.run("compile", model, "--target", "portable", "--size", SIZE, "-o", name, *flags)
        self.store_inspection(name, name)

    def store_inspection(self, model: str, name: str) -> None:
        (self.folder / "inspect" / f"{name}.json").write_text(self.run("inspect", model, "--json"))

    def check(self, model: list[str], picture: Json) -> None:
        """Fails unless the binary paints a listed picture."""
        flags = [f"--{name}={value}" for name, value in picture["settings"].items()]
        self.run("generate", *model, *flags, "-o", self.scratch / "out.png")
        decibels = psnr(Image.open(self.scratch / "out.png"), Image.open(self.folder / picture["reference"]))
        print(f"{model[0]} paints {picture['reference']} at {decibels:.1f} dB")
        assert decibels > picture["least_psnr"]


def psnr(actual: Any, expected: Any) -> float:
    squares = np.mean((np.asarray(actual, float) - np.asarray(expected, float)) ** 2)
    return float(10 * np.log10(255**2 / squares)) if squares else np.inf


def small_tokenizer(pad: str) -> Any:
    vocabulary, merges = pipelines.clip_vocabulary()
    tokens = [*list(vocabulary)[: TOKENS - 2], "<|startoftext|>", "<|endoftext|>"]
    ids = {token: index for index, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=ids, merges=merges[:MERGES], pad_token=pad, model_max_length=77)


def tiny_parts(model: Json) -> Json:
    """A seeded pipeline's components, with small tokenizers, and with its conditions made to matter."""
    parts = pipelines.parts(model, SEED)
    for name in ("tokenizer", "tokenizer_2"):
        if parts.get(name) is not None:
            parts[name] = small_tokenizer(parts[name].pad_token)

    # Seeded attention is nearly an average over the tokens, in which a prompt would hardly show.
    # The embedding of the guidance is as faint.
    for name, tensor in parts["unet"].named_parameters():
        if name.endswith(("attn2.to_q.weight", "attn2.to_v.weight", "cond_proj.weight")):
            tensor.mul_(4)
    # The latents' scale expects a posterior whose means are several units large.
    parts["vae"].quant_conv.weight[:4].mul_(8)
    return parts


def write_inputs(release: Release) -> None:
    """Writes the picture and the mask that edits start from, and a wrong twin of each."""
    image = Image.fromarray(skimage.data.chelsea()).resize((WIDTH, HEIGHT))
    mask = Image.new("L", (WIDTH, HEIGHT))
    ImageDraw.Draw(mask).ellipse((3, 0, 13, 5), fill=255)
    for name, picture in [("image", ImageOps.autocontrast(image)), ("mask", mask.convert("RGB"))]:
        picture.save(release.folder / "pictures" / f"{name}.png")
        ImageOps.flip(picture).save(release.scratch / f"wrong-{name}.png")


def mistakes(release: Release, parts: Json, settings: Json) -> dict[str, Json]:
    """Changes of one setting each, which stand for the mistakes that a runtime could make."""
    changes: dict[str, Json] = {"seed": {"seed": settings["seed"] + 1}}
    for name in ("prompt", "negative"):
        if settings.get(name) == LONG:
            changes[f"{name}'s second chunk"] = {name: LONG.replace("whale, över 東京!", "fox")}
    if settings["prompt"] != LONG:
        changes["prompt"] = {"prompt": "two dogs in snow"}
    if settings["guidance"] > 1 and not parts["unet"].config.time_cond_proj_dim:
        changes["negative"] = {"negative": "two dogs in snow"}
    changes["guidance"] = {"guidance": settings["guidance"] + 4}
    for name in ("image", "mask"):
        if name in settings:
            changes[name] = {name: release.scratch / f"wrong-{name}.png"}
    if "strength" in settings:
        changes["strength"] = {"strength": settings["strength"] - 0.25}
    return changes


def write_reference(release: Release, parts: Json, name: str, settings: Json, least_psnr: int) -> Json:
    """Saves diffusers' picture, and returns its entry for a list of pictures."""
    job = settings | {"size": SIZE}
    for key in ("image", "mask"):
        if key in job:
            job[key] = release.folder / job[key]
    picture = pipelines.paint(parts, SCHEDULER, job)
    reference = f"pictures/{name}.png"
    picture.save(release.folder / reference)

    for mistake, change in mistakes(release, parts, settings).items():
        decibels = psnr(pipelines.paint(parts, SCHEDULER, job | change), picture)
        assert decibels < least_psnr - MARGIN, f"{name} has {decibels:.1f} dB with another {mistake}"
    return {"settings": settings, "reference": reference, "least_psnr": least_psnr}


def write_references(release: Release, parts: Json, artifact: str) -> list[Json]:
    pictures = []
    for task, settings in JOBS[artifact].items():
        least_psnr = EDIT_PSNR if "image" in settings else TEXT_PSNR
        if artifact == "int8":
            least_psnr = INT8_PSNR
        entry = write_reference(release, parts, f"{artifact}-{task}", settings, least_psnr)
        pictures.append({"artifact": artifact} | entry)
    return pictures


def save_folder(release: Release, parts: Json, name: str) -> Path:
    kind = "Img2Img" if parts.get("requires_aesthetics_score") else ""
    pipelines.pipeline(parts, SCHEDULER, kind=kind).save_pretrained(release.scratch / name)
    return release.scratch / name


def freeze_pipeline(release: Release, name: str) -> list[Json]:
    parts = tiny_parts(MODELS[name])
    # One artifact has the default f16 pack. Its pictures are edits, whose least PSNR leaves room for that.
    precision = "f16" if name == "inpainting-refiner" else "f32"
    release.compile(save_folder(release, parts, name), name, "--precision", precision, "--max-tokens", "150")
    return write_references(release, parts, name)


def freeze_autoencoder(release: Release) -> Json:
    vae = seeded.autoencoder(FLAT_VAE, SEED)
    vae.save_pretrained(release.scratch / "autoencoder")
    release.compile(release.scratch / "autoencoder", "autoencoder", "--precision", "f32")
    settings = {"image": "pictures/image.png"}
    reference = "pictures/autoencoder-round-trip.png"
    round_trip(vae, Image.open(release.folder / settings["image"])).save(release.folder / reference)
    return {"artifact": "autoencoder", "settings": settings, "reference": reference, "least_psnr": EDIT_PSNR}


def freeze_int8(release: Release) -> list[Json]:
    """Writes a quantised file and its artifact. diffusers runs the file's layers by their formula."""
    parts = tiny_parts(INT8_MODEL)
    file = "models/quantised.safetensors"
    flags = [f"--keep-float={layer}" for layer in KEEP_FLOAT]
    flags += ["--count", "4", "--steps", "4", "--precision", "f32"]
    print(release.run("quantize", save_folder(release, parts, "float"), "-o", file, *flags))
    release.store_inspection(file, "quantised")

    # This artifact also stands for those that have no encoder, and so cannot edit.
    stages = ["--stage=text_encoder", "--stage=unet", "--stage=vae_decoder"]
    release.compile(file, "int8", "--precision", "f32", "--max-tokens", "75", *stages)
    punet.load(parts["unet"], load_file(release.folder / file))
    return write_references(release, parts, "int8")


def freeze_description(release: Release) -> Json:
    """A description has no tokenizer, so its model has CLIP's vocabulary and plain seeded weights."""
    parts = pipelines.parts(CASES["models"]["sdxl"], SEED)
    file = "models/sdxl-description.json"
    release.run("inspect", save_folder(release, parts, "described"), "--write-description", file)
    release.store_inspection(file, "sdxl-description")
    flags = ["--random-weights", str(SEED), "--precision", "f32", "--size", SIZE]
    return {"model": file, "flags": flags} | write_reference(release, parts, "description", TEXT, TEXT_PSNR)


def write_list(path: Path, pictures: list[Json]) -> None:
    path.write_text(json.dumps(pictures, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def freeze(release: Release) -> None:
    for name in ("inspect", "models", "pictures"):
        (release.folder / name).mkdir(parents=True)
    write_inputs(release)
    assert 75 < len(pipelines.token_ids(small_tokenizer("!"), LONG)) <= 150

    pictures = []
    for name in MODELS:
        pictures += freeze_pipeline(release, name)
    int8_pictures = freeze_int8(release)
    pictures += [*int8_pictures, freeze_autoencoder(release)]
    write_list(release.folder / "pictures.json", pictures)

    quantised = {"model": "models/quantised.safetensors", "flags": ["--precision", "f32", "--size", SIZE]}
    for key in ("settings", "reference", "least_psnr"):
        quantised[key] = int8_pictures[0][key]
    models = [quantised, freeze_description(release)]
    write_list(release.folder / "models.json", models)

    for picture in pictures:
        release.check([picture["artifact"]], picture)
    for picture in models:
        release.check([picture["model"], *picture["flags"]], picture)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary", type=Path, help="the released diffc")
    parser.add_argument("folder", type=Path, help="a new folder to write")
    arguments = parser.parse_args()
    # Threads only slow down networks this small.
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        freeze(Release(arguments.binary.resolve(), arguments.folder.resolve(), Path(scratch)))


if __name__ == "__main__":
    main()
