"""diffc against diffusers' autoencoders: the real one, random shapes, and sizes past the limits."""

import json
import os
import random

import pytest
import seeded
import skimage.data
import spellings
import torch
from conftest import EXACT, psnr
from diffusers import AutoencoderKL
from diffusers.image_processor import VaeImageProcessor
from diffusers.loaders.single_file_utils import convert_ldm_vae_checkpoint
from make_references import decode, encode, round_trip
from PIL import Image
from safetensors.torch import save_file

# A hub name or a diffusers folder.
REAL_AUTOENCODER = os.environ.get("DIFFC_AUTOENCODER", "stabilityai/sd-vae-ft-mse")


@pytest.fixture(scope="module")
def real():
    return AutoencoderKL.from_pretrained(REAL_AUTOENCODER).eval()


@pytest.fixture(scope="module")
def photograph():
    return Image.fromarray(skimage.data.chelsea()).resize((144, 96), Image.Resampling.LANCZOS)


@pytest.mark.parametrize("names", ["hub", "ldm"])
def test_the_real_autoencoder(diffc, stage_error, tmp_path, real, photograph, names):
    model = REAL_AUTOENCODER
    if names == "ldm":
        model, tensors = "single-file", spellings.ldm(real, "first_stage_model.")
        torch.testing.assert_close(convert_ldm_vae_checkpoint(tensors, real.config), dict(real.state_dict()))
        save_file(tensors, tmp_path / model)
    diffc("compile", model, "--size", "144x96", "-o", "out", *EXACT)
    encoded = encode(real, VaeImageProcessor().preprocess(photograph))
    assert stage_error("vae_encoder", encoded) < 1e-4
    assert stage_error("vae_decoder", decode(real, encoded["latent_parameters"][:, :4])) < 1e-4


@pytest.mark.parametrize("precision", ["f32", "f16"])
def test_the_real_round_trip(diffc, tmp_path, real, photograph, precision):
    photograph.save(tmp_path / "in.png")
    diffc("generate", REAL_AUTOENCODER, "--image", "in.png", "--precision", precision, "-o", "out.png")
    assert psnr(tmp_path / "out.png", round_trip(real, photograph)) > 45


def random_config(choose):
    levels, groups = choose([1, 2, 3, 5]), choose([1, 3, 4, 8])
    config = {
        "_class_name": choose(["AutoencoderKL", "AutoencoderKL", "AutoencoderKLFlux2"]),
        "sample_size": [choose([1, 2, 3]) * 2**levels for _ in "hw"],
        "block_out_channels": [groups * choose([4, 5, 9]) for _ in range(levels)],
        "down_block_types": [choose(["", "", "Attn"]) + "DownEncoderBlock2D" for _ in range(levels)],
        "up_block_types": [choose(["", "", "Attn"]) + "UpDecoderBlock2D" for _ in range(levels)],
        "norm_num_groups": groups,
    }
    for key, values in {
        "in_channels": [1, 3, 3, 4],
        "out_channels": [1, 3, 3, 4],
        "latent_channels": [1, 3, 4, 16],
        "layers_per_block": [1, 1, 2],
        "use_quant_conv": [False, True],
        "use_post_quant_conv": [False, True],
        "mid_block_add_attention": [False, True, True],
    }.items():
        config[key] = choose(values)
    return config


@pytest.mark.parametrize("seed", range(8))
def test_saved_autoencoders_of_random_shapes(diffc, stage_error, tmp_path, seed):
    choose = random.Random(seed).choice
    vae = seeded.autoencoder(random_config(choose), seed)
    vae.save_pretrained(tmp_path / "model")
    diffc("compile", "model", "-o", "out", "--precision", "f32", "--target", choose(["native", "portable"]))
    encoded = encode(vae, seeded.uniform(0, "sample", (1, vae.config.in_channels, *vae.config.sample_size)))
    assert stage_error("vae_encoder", encoded, choose(["", "hardware"])) < 1e-4
    assert stage_error("vae_decoder", decode(vae, encoded["noise"]), choose(["", "hardware"])) < 1e-4


@pytest.mark.parametrize(
    ("levels", "latent", "why"),
    [(5, (66, 65), "an activation is past one binding"), (1, (96, 90), "attention has over 8,192 keys")],
)
def test_decodes_past_the_limits(diffc, stage_error, tmp_path, levels, latent, why):
    config = {
        "_class_name": "AutoencoderKL",
        "block_out_channels": [32] * levels,
        "down_block_types": ["DownEncoderBlock2D"] * levels,
        "up_block_types": ["UpDecoderBlock2D"] * levels,
    }
    vae = seeded.autoencoder(config, 6)
    vae.save_pretrained(tmp_path / "model")
    height, width = (side << (levels - 1) for side in latent)
    diffc("compile", "model", "--size", f"{width}x{height}", "--precision", "f32", "-o", "out")
    for stage in json.loads((tmp_path / "out" / "artifact.json").read_text())["stages"]:
        for variant in stage["sizes"][0]["variants"]:
            assert variant["needs"]["limits"]["maxStorageBufferBindingSize"] <= 128 << 20
    assert stage_error("vae_decoder", decode(vae, seeded.uniform(0, "z", (1, 4, *latent)))) < 1e-4, why
