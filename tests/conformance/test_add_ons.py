"""Add-ons in the files that their own libraries write, against those libraries."""

import copy
import importlib.util
import json
import os
from pathlib import Path

import diffusers
import flows
import klein
import numpy as np
import pipelines
import pytest
import seeded
import spandrel
import steering
import torch
import upscalers
from conftest import EXACT, psnr
from make_add_on_references import ADD_ONS, photograph
from make_flow_references import small_tokenizers
from make_klein_references import small_tokenizer
from make_references import REFERENCES
from PIL import Image, ImageDraw
from safetensors.torch import load_file, save_file
from test_stable_diffusion import FAMILIES, PUBLISHED, save, small

JOB = {"prompt": "a red kite", "size": "64x48", "steps": 5, "guidance": 4, "seed": 3}
TINY = {"_class_name": "AutoencoderTiny"}


def flags(job):
    return [f"--{key}={value}" for key, value in job.items()]


def controlnet_of(model, seed, **settings):
    config = {
        key: value for key, value in model["unet"].items() if key not in ("sample_size", "up_block_types")
    }
    return steering.controlnet(config | {"in_channels": 4} | settings, seed)


@pytest.fixture
def hint(tmp_path):
    photograph(100, 90).save(tmp_path / "hint.png")
    return photograph(100, 90)


@pytest.mark.parametrize("family", FAMILIES)
def test_controlnets_as_a_folder_and_as_a_single_file(diffc, tmp_path, hint, family):
    model = small(family)
    parts = pipelines.parts(model, 1)
    scheduler = save(parts, PUBLISHED, tmp_path / "model")
    networks = [controlnet_of(model, seed) for seed in (2, 3)]
    networks[0].save_pretrained(tmp_path / "first")
    torch.save(steering.original(networks[1]), tmp_path / "second.pth")
    diffc(
        "compile",
        "model",
        "--controlnet=first",
        "--controlnet=second.pth",
        "--size=64x48",
        *EXACT,
        "-o",
        "out",
    )

    controls = [
        steering.Control(networks[0], hint, 0.7, 0, 0.6),
        steering.Control(networks[1], hint, 1.2, 0.2, 1),
    ]
    hints = [
        "--control=hint.png:0.7",
        "--control=hint.png:1.2",
        "--control-range=0:0.6",
        "--control-range=0.2:1",
    ]
    start = photograph(64, 48)
    start.save(tmp_path / "start.png")
    for job in [JOB, JOB | {"guidance": 1, "sampler": "pndm"}, JOB | {"image": start, "strength": 0.8}]:
        diffc(
            "generate",
            "out",
            *flags(job | ({"image": "start.png"} if "image" in job else {})),
            *hints,
            "-o",
            "a.png",
        )
        assert psnr(tmp_path / "a.png", steering.paint(parts, scheduler, job, controls)) > 45
    diffc("generate", "out", *flags(JOB), "-o", "plain.png")
    assert psnr(tmp_path / "plain.png", pipelines.paint(parts, scheduler, JOB)) > 45


@pytest.mark.parametrize("channels", [4, 9])
def test_a_controlnet_steers_inpainting(diffc, tmp_path, hint, channels):
    model = small("sd1", in_channels=channels)
    parts = pipelines.parts(model, 1)
    scheduler = save(parts, PUBLISHED, tmp_path / "model")
    network = controlnet_of(model, 2)
    network.save_pretrained(tmp_path / "net")
    mask = Image.new("L", (64, 48))
    ImageDraw.Draw(mask).ellipse((10, 5, 50, 40), fill=255)
    pictures = {"image": photograph(64, 48), "mask": mask}
    for name, picture in pictures.items():
        picture.save(tmp_path / f"{name}.png")
    files = ["--image=image.png", "--mask=mask.png", "--control=hint.png", "--strength=0.8"]
    diffc("generate", "model", "--controlnet=net", *flags(JOB), *files, *EXACT, "-o", "a.png")
    expected = steering.paint(
        parts, scheduler, JOB | pictures | {"strength": 0.8}, [steering.Control(network, hint)]
    )
    assert psnr(tmp_path / "a.png", expected) > 45


@pytest.mark.parametrize(
    "settings",
    [
        {"global_pool_conditions": True},
        {"down_block_types": ["DownBlock2D"] * 3, "transformer_layers_per_block": [0, 0, 0]},
    ],
)
def test_a_pipeline_that_was_saved_with_an_unusual_controlnet(diffc, tmp_path, hint, settings):
    model = small("sdxl")
    parts = pipelines.parts(model, 1)
    network = controlnet_of(model, 2, **settings)
    scheduler = pipelines.pipeline(parts, PUBLISHED).scheduler
    made = diffusers.StableDiffusionXLControlNetPipeline(**parts, controlnet=network, scheduler=scheduler)
    made.save_pretrained(tmp_path / "model")
    expected = steering.paint(parts, PUBLISHED, JOB, [steering.Control(network, hint)])
    diffc("generate", "model", *flags(JOB), "--control=hint.png", *EXACT, "-o", "a.png")
    assert psnr(tmp_path / "a.png", expected) > 45
    save_file(
        network.state_dict(),
        tmp_path / ("shuffle.safetensors" if "global_pool_conditions" in settings else "n"),
    )
    lone = "shuffle.safetensors" if "global_pool_conditions" in settings else "n"
    diffc(
        "generate", "model", f"--controlnet={lone}", *flags(JOB), "--control=hint.png", *EXACT, "-o", "a.png"
    )
    assert psnr(tmp_path / "a.png", expected) > 45


@pytest.mark.parametrize("family", FAMILIES)
def test_a_mix_of_adapters_on_every_layer(diffc, tmp_path, family):
    parts = pipelines.parts(small(family), 1)
    scheduler = save(parts, PUBLISHED, tmp_path / "model")
    loras = {name: steering.lora(parts, "", rank, rank) for name, rank in [("a", 3), ("b", 8), ("c", 1)]}
    for name, tensors in loras.items():
        save_file(tensors, tmp_path / name)
    diffc(
        "compile",
        "model",
        *(f"--adapter={name}={name}" for name in loras),
        "--size=64x48",
        *EXACT,
        "-o",
        "out",
    )
    steering.add_lora(parts, loras["a"], 0.6)
    steering.add_lora(parts, loras["c"], 1)
    diffc("generate", "out", *flags(JOB), "--with=c", "--with=a:0.6", "-o", "a.png")
    assert psnr(tmp_path / "a.png", pipelines.paint(parts, scheduler, JOB)) > 45


def test_a_second_pass(diffc, tmp_path):
    parts = pipelines.parts(small("sdxl"), 1)
    scheduler = save(parts, PUBLISHED, tmp_path / "model")
    diffc("generate", "model", *flags(JOB), "--hires=96x72", "--hires-steps=6", *EXACT, "-o", "a.png")
    pipelines.paint(parts, scheduler, JOB).save(tmp_path / "first.png")
    second = JOB | {"size": "96x72", "image": tmp_path / "first.png", "strength": 0.5, "steps": 6}
    assert psnr(tmp_path / "a.png", pipelines.paint(parts, scheduler, second)) > 45


def test_a_tiny_autoencoder_in_each_form(diffc, tmp_path):
    parts = pipelines.parts(small("sd1"), 1)
    scheduler = save(parts, PUBLISHED, tmp_path / "model")
    parts["vae"] = seeded.autoencoder(TINY, 2)
    parts["vae"].save_pretrained(tmp_path / "tiny")
    save_file(parts["vae"].state_dict(), tmp_path / "tiny.safetensors")
    decoder = torch.nn.Sequential(torch.nn.Identity(), *parts["vae"].decoder.layers)
    torch.save(decoder.state_dict(), tmp_path / "decoder.pth")
    photograph(64, 48).save(tmp_path / "start.png")
    edit = JOB | {"image": tmp_path / "start.png"}
    for form, job in [("tiny", edit), ("tiny.safetensors", edit), ("decoder.pth", JOB)]:
        diffc("generate", "model", f"--vae={form}", *flags(job), *EXACT, "-o", "a.png")
        assert psnr(tmp_path / "a.png", pipelines.paint(parts, scheduler, job)) > 45


@pytest.mark.parametrize("family", ["flux1", "z_image", "sd3"])
def test_a_tiny_autoencoder_decodes_and_previews_a_flow(diffc, tmp_path, family):

    model = json.loads((REFERENCES / "flows/cases.json").read_text())["models"][family]
    tiny = ADD_ONS["tiny"] | {"latent_channels": model["vae"].get("latent_channels", 4)}
    (tmp_path / "model.json").write_text(json.dumps({"format": "diffc-description", "version": 1} | model))
    (tmp_path / "tiny.json").write_text(json.dumps(tiny))
    parts = flows.parts(model, 1, small_tokenizers()) | {"vae": seeded.autoencoder(tiny, 1)}
    job = {"prompt": "a red kite", "size": "24x16", "steps": 3, "guidance": 0, "max-tokens": 70}
    tokenizer = REFERENCES / ("klein/tokenizer.json" if family == "z_image" else "flows/t5-tokenizer.json")
    given = ["model.json", "--random-weights=1", f"--tokenizer={tokenizer}", *flags(job), *EXACT]
    expected = flows.paint(parts, job, tmp_path)
    diffc("generate", *given, "--vae=tiny.json", "-o", "a.png")
    assert psnr(tmp_path / "a.png", expected) > 45
    diffc("generate", *given, "--preview=tiny.json", "--save-preview=last.png", "-o", "a.png")
    # SD 3's last step ends at the same place, so its guess is the final state too.
    assert psnr(tmp_path / "last.png", expected) > 45


@pytest.mark.taesd
def test_the_real_taef2(diffc, tmp_path):
    """`$DIFFC_TAESD` is a clone of github.com/madebyollin/taesd."""
    folder = Path(os.environ["DIFFC_TAESD"])
    module = importlib.util.spec_from_file_location("taesd", folder / "taesd.py")
    taesd = importlib.util.module_from_spec(module)
    module.loader.exec_module(taesd)
    picture = torch.from_numpy(np.array(photograph(96, 64))).permute(2, 0, 1)[None].contiguous() / 255
    halves = {"encoder": taesd.Encoder(32, True), "decoder": taesd.Decoder(32, True)}
    for name, half in halves.items():
        half.load_state_dict(torch.load(folder / f"taef2_{name}.pth", map_location="cpu"))
    latents = halves["encoder"](picture)
    decoded = 2 * halves["decoder"](latents) - 1
    for name, given, port, expected in [
        ("encoder", {"sample": 2 * picture - 1}, "latents", latents),
        ("decoder", {"latent_sample": latents.contiguous()}, "sample", decoded),
    ]:
        save_file(given, tmp_path / "in")
        diffc("compile", folder / f"taef2_{name}.pth", "--size=96x64", *EXACT, "-o", "out")
        diffc("run", "out", f"--stage=vae_{name}", "--inputs=in", "-o", "result")
        error = (load_file(tmp_path / "result")[port] - expected).norm() / expected.norm()
        print(f"relative error of the {name}: {error:.1e}")
        assert error < 1e-4

    # diffusers' pipeline gives its autoencoder the latents without their patches and their batch norm.
    model = copy.deepcopy(json.loads((REFERENCES / "klein/cases.json").read_text())["model"])
    model["transformer"]["in_channels"] = 128
    model["vae"] |= {key: model["vae"][key] * 2 for key in model["vae"] if "block_" in key}
    model["vae"]["latent_channels"] = 32
    (tmp_path / "model.json").write_text(json.dumps({"format": "diffc-description", "version": 1} | model))

    parts = klein.parts(model, 1) | {"tokenizer": small_tokenizer()}
    parts["vae"].bn.running_mean.zero_()
    parts["vae"].bn.running_var.fill_(1 - parts["vae"].config.batch_norm_eps)
    parts["vae"].decode = lambda latents, **_: (2 * halves["decoder"](latents) - 1,)
    job = {"prompt": "a red kite", "size": "96x64", "steps": 2}
    expected = klein.paint(klein.pipeline(parts), job, tmp_path)
    given = [
        "model.json",
        "--random-weights=1",
        "--tokenizer",
        REFERENCES / "klein/tokenizer.json",
        *flags(job),
        *EXACT,
    ]
    diffc("generate", *given, "--vae", folder / "taef2_decoder.pth", "-o", "a.png")
    assert psnr(tmp_path / "a.png", expected) > 45
    diffc(
        "generate",
        *given,
        "--preview",
        folder / "taef2_decoder.pth",
        "--save-preview=last.png",
        "-o",
        "a.png",
    )
    assert psnr(tmp_path / "last.png", expected) > 45


def trunk_name(name):
    for own, other in [("body.", "RRDB_trunk."), ("rdb", "RDB"), ("conv_RRDB_trunk", "trunk_conv")]:
        name = name.replace(own, other)
    return name.replace("conv_up", "upconv").replace("conv_hr", "HRconv")


@pytest.mark.parametrize(
    ("config", "form"),
    [
        (ADD_ONS["dense"] | {"num_grow_ch": 32, "scale": scale}, form)
        for scale, form in [(4, "params_ema"), (2, "params"), (1, "bare"), (4, "trunk"), (4, "numbered")]
    ]
    + [(ADD_ONS["compact"] | {"upscale": scale}, form) for scale, form in [(4, "params"), (1, "bare")]],
)
def test_upscalers_in_each_form(diffc, tmp_path, config, form):
    made, tensors = upscalers.network(config, 1)
    stale = upscalers.network(config, 2)[1]
    saved = {
        "params_ema": {"params": stale, "params_ema": tensors},
        "params": {"params": tensors},
        "trunk": {trunk_name(name): tensor for name, tensor in tensors.items()},
        "numbered": made.state_dict(),
    }
    file = tmp_path / ("model.pth" if form in saved else "model.safetensors")
    torch.save(saved[form], file) if form in saved else save_file(tensors, file)
    loaded = spandrel.ModelLoader().load_from_file(file).model.eval()

    # The tile is the smallest whose margins cover the network's reach.
    side = {4: 60, 2: 120, 1: 240}[config.get("scale", 4)]
    diffc("compile", file, f"--size={side}x{side}", *EXACT, "-o", "out")
    assert not json.loads(diffc("inspect", "out", "--json").stdout)["assumptions"]
    for size in [(side + 37, side + 6), (23, side + 1), (5, 7)]:
        photograph(*size).save(tmp_path / "in.png")
        diffc("generate", "out", "--image=in.png", "-o", "a.png")
        assert psnr(tmp_path / "a.png", upscalers.enlarge(loaded, photograph(*size))) > 50


def test_tiles_whose_margins_cannot_cover_the_reach(diffc, tmp_path):
    """The manual gives this figure. The network has the depth and the widths of Real-ESRGAN's for anime."""
    made, tensors = upscalers.network(
        ADD_ONS["dense"] | {"num_feat": 64, "num_grow_ch": 32, "num_block": 6, "scale": 4}, 1
    )
    # Seeded blocks add to their input's scale, which trained ones do not.
    for name in ("conv_last.weight", "conv_last.bias"):
        tensors[name] *= 0.1
    tensors["conv_last.bias"] += 0.5
    save_file(tensors, tmp_path / "model.safetensors")
    photograph(300, 40).save(tmp_path / "in.png")
    notes = diffc("generate", "model.safetensors", "--image=in.png", *EXACT, "-o", "a.png").stderr
    assert "reaches 94 pixels" in notes
    expected = upscalers.enlarge(made, photograph(300, 40))
    assert np.asarray(expected).std() > 15
    assert psnr(tmp_path / "a.png", expected) > 45
