"""diffc against diffusers, on folders that `save_pretrained` writes and on the real DDPM."""

import random

import pytest
import seeded
import torch
from conftest import psnr
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, PNDMScheduler, UNet2DModel
from huggingface_hub import hf_hub_download
from make_references import REAL_MODEL, paint


@pytest.fixture(scope="module")
def real():
    return UNet2DModel.from_pretrained(REAL_MODEL).eval()


@pytest.mark.parametrize(
    ("flags", "variant", "tolerance"),
    [
        ("--precision f32 --target native", "", 1e-4),
        ("--precision f32 --target portable", "", 1e-4),
        ("--precision f32 --target portable", "hardware", 1e-4),
        ("--precision f32 --target native --no-pass fuse", "", 1e-4),
        ("--precision f16 --target native", "", 5e-3),
    ],
)
def test_real_step(diffc, step_error, real, flags, variant, tolerance):
    diffc("compile", REAL_MODEL, "-o", "out", *flags.split())
    for timestep in [0, 333, 999]:
        assert step_error(real, timestep, variant) < tolerance


@pytest.mark.parametrize("precision", ["f32", "f16"])
@pytest.mark.parametrize("sampler", ["ddim", "ddpm"])
def test_real_pictures(diffc, tmp_path, real, sampler, precision):
    flags = ["--sampler", sampler, "--precision", precision, "--seed", 40, "--count", 3]
    diffc("generate", REAL_MODEL, "-o", "out.png", *flags)
    for index in range(3):
        expected = paint(real, DDPMScheduler.load_config(REAL_MODEL), sampler, 40 + index, 20)
        assert psnr(tmp_path / f"out-{index}.png", expected) > 45


def test_a_real_picture_with_products_in_f16(diffc, tmp_path, real):
    diffc("compile", REAL_MODEL, "-o", "out")
    diffc("generate", "out", "-o", "out.png", "--seed", 1, variant="hardware-half")
    expected = paint(real, DDPMScheduler.load_config(REAL_MODEL), "ddim", 1, 20)
    assert psnr(tmp_path / "out.png", expected) > 45


def test_the_real_weights_alone(diffc, step_error, tmp_path, real):
    (tmp_path / "model").symlink_to(hf_hub_download(REAL_MODEL, "diffusion_pytorch_model.safetensors"))
    notes = diffc("compile", "model", "-o", "out", "--precision", "f32", "--target", "native").stderr
    assert "assuming: freq_shift is 1" in notes
    assert step_error(real, 700) < 1e-4


def random_config(choose):
    levels, groups = choose([1, 2, 3]), choose([1, 2, 3, 4, 8])
    channels = choose([1, 3, 4])
    config = {
        "sample_size": [choose([1, 2, 3, 5]) * 2 ** (levels - 1) * 2 for _ in "hw"],
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": [groups * choose([8, 9, 10, 13]) for _ in range(levels)],
        "down_block_types": [choose(["DownBlock2D", "AttnDownBlock2D"]) for _ in range(levels)],
        "up_block_types": [choose(["UpBlock2D", "AttnUpBlock2D"]) for _ in range(levels)],
        "norm_num_groups": groups,
    }
    for key, values in {
        "layers_per_block": [1, 1, 2, 3],
        "attention_head_dim": [None, 1, 3, 8],
        "norm_eps": [1e-5, 1e-6, 1e-2],
        "freq_shift": [0, 1],
        "flip_sin_to_cos": [False, True],
        "downsample_padding": [0, 1],
        "center_input_sample": [False, False, True],
        "mid_block_scale_factor": [1, 1, 2**0.5],
        "mid_block_type": ["UNetMidBlock2D", "UNetMidBlock2D", None],
        "add_attention": [True, True, False],
        "time_embedding_dim": [None, 22],
        "dropout": [0.0, 0.1],
    }.items():
        config[key] = choose(values)
    return config


@pytest.mark.parametrize("seed", range(12))
def test_saved_pipelines_of_random_shapes(diffc, step_error, tmp_path, seed):
    choose = random.Random(seed).choice
    unet = seeded.unet(random_config(choose), seed)
    scheduler = choose([DDPMScheduler, DDIMScheduler, PNDMScheduler])(
        beta_schedule=choose(["linear", "scaled_linear", "squaredcos_cap_v2"]),
        timestep_spacing=choose(["leading", "trailing", "linspace"]),
        prediction_type=choose(["epsilon", "v_prediction"]),
    )
    DDPMPipeline(unet=unet, scheduler=scheduler).save_pretrained(tmp_path / "model")
    diffc("compile", "model", "-o", "out", "--precision", "f32", "--target", choose(["native", "portable"]))
    assert step_error(unet, choose([1, 420, 999]), choose(["", "hardware"])) < 1e-4
    for sampler in ["ddim", "ddpm"]:
        diffc("generate", "out", "-o", "out.png", "--sampler", sampler, "--steps", 5, "--seed", seed)
        assert psnr(tmp_path / "out.png", paint(unet, scheduler.config, sampler, seed, 5)) > 45


def test_the_class_with_no_setting_changed(diffc, step_error, tmp_path):
    torch.manual_seed(0)
    unet = UNet2DModel(sample_size=16).eval()
    unet.save_pretrained(tmp_path / "model")
    diffc("compile", "model", "-o", "out", "--precision", "f32", "--target", "native")
    assert step_error(unet, 500) < 1e-4
