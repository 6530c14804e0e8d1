"""diffc against diffusers' Stable Diffusion pipelines, with seeded weights."""

import copy
import json
import random
import re

import numpy as np
import pipelines
import pytest
import seeded
import skimage.data
import spellings
import torch
from conftest import EXACT, listing, psnr
from diffusers import UNet2DConditionModel
from diffusers.loaders import single_file_utils
from make_references import REFERENCES
from make_sd_references import CASES
from PIL import Image, ImageDraw
from safetensors.torch import save_file

FAMILIES = ["sd1", "sd2", "sdxl"]
PUBLISHED = CASES["scheduler"]
JOB = {"prompt": "a red kite, över 東京! 🪁", "size": "64x64", "steps": 4, "seed": 3}


def small(family, **unet):
    """The stored cases' model, with a third level, two layers a block, and latents of 8 pixels."""
    model = copy.deepcopy(CASES["models"][family])
    model["vae"] |= {
        key: model["vae"][key] * 2 for key in ("block_out_channels", "down_block_types", "up_block_types")
    }
    own = model["unet"]
    for key in (
        "block_out_channels",
        "down_block_types",
        "attention_head_dim",
        "transformer_layers_per_block",
    ):
        if isinstance(own.get(key), list):
            own[key].insert(1, own[key][family == "sdxl"])
    own["up_block_types"] = [kind.replace("Down", "Up") for kind in reversed(own["down_block_types"])]
    own |= {"layers_per_block": 2} | unet
    return model


@pytest.fixture
def decibels(diffc, tmp_path):
    def compare(model, parts, scheduler, job, *flags):
        diffc("generate", model, "-o", "out.png", *flags, *(f"--{key}={value}" for key, value in job.items()))
        expected = pipelines.paint(parts, scheduler, job)
        assert np.asarray(expected).std() > 20
        return psnr(tmp_path / "out.png", expected)

    return compare


def save(parts, scheduler, folder):
    """Returns the scheduler's config as it is saved."""
    pipelines.pipeline(parts, scheduler).save_pretrained(folder)
    return json.loads((folder / "scheduler" / "scheduler_config.json").read_text())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("form", ["folder", "file"])
def test_every_sampler(diffc, decibels, tmp_path, family, form):
    parts, scheduler = pipelines.parts(small(family), 1), PUBLISHED
    flags = ["--size", "64x64", "--size", "56x40", *EXACT]
    if family == "sd2":
        scheduler = scheduler | {"prediction_type": "v_prediction"}
    if form == "folder":
        scheduler = save(parts, scheduler, tmp_path / "model")
    else:
        save_file(spellings.single_file(parts), tmp_path / "model")
        flags += ["--prediction", "v"] * (family == "sd2")
    diffc("compile", "model", "-o", "out", *flags)
    for size, negative in [("64x64", {}), ("56x40", {"negative": "blurry"})]:
        assert decibels("out", parts, scheduler, JOB | {"size": size} | negative) > 45
    for sampler in pipelines.SAMPLERS:
        assert decibels("out", parts, scheduler, JOB | {"size": "56x40", "sampler": sampler}) > 45, sampler
    assert decibels("out", parts, scheduler, JOB | {"guidance": 1}) > 45
    assert (
        psnr(
            tmp_path / "out.png", pipelines.paint(parts, scheduler, JOB | {"guidance": 1, "prompt": "a dog"})
        )
        < 40
    )


SCHEDULER_CHOICES = {
    "prediction_type": ["epsilon", "v_prediction"],
    "timestep_spacing": ["leading", "trailing", "linspace"],
    "steps_offset": [0, 1],
    "set_alpha_to_one": [False, True],
    "skip_prk_steps": [False, True, True],
    "clip_sample": [False, False, True],
    "final_sigmas_type": ["zero", "sigma_min"],
    "solver_order": [1, 2, 2],
    "solver_type": ["midpoint", "heun"],
    "algorithm_type": ["dpmsolver++", "sde-dpmsolver++"],
    "lower_order_final": [False, True],
    "original_inference_steps": [50, 30],
    "timestep_scaling": [10.0, 0.01],
}


@pytest.mark.parametrize("seed", range(10))
def test_random_schedules_and_edits(diffc, decibels, tmp_path, seed):
    """A key that is left out has each scheduler's own default."""
    rng, parts = random.Random(seed), pipelines.parts(CASES["models"]["sd1"], 2)
    scheduler = {key: PUBLISHED[key] for key in ("_class_name", "beta_schedule", "beta_start", "beta_end")}
    scheduler |= {key: rng.choice(values) for key, values in SCHEDULER_CHOICES.items() if rng.random() < 0.8}
    scheduler["rescale_betas_zero_snr"] = scheduler.get("prediction_type") == "v_prediction" and seed % 2 == 0
    scheduler["use_karras_sigmas"] = seed % 3 == 0 and not scheduler["rescale_betas_zero_snr"]
    save(parts, PUBLISHED, tmp_path / "model")
    (tmp_path / "model" / "scheduler" / "scheduler_config.json").write_text(json.dumps(scheduler))
    diffc("compile", "model", "-o", "out", *EXACT)
    edits = pictures(tmp_path, (16, 16))
    for sampler in pipelines.SAMPLERS:
        job = JOB | {"size": "16x16", "sampler": sampler, "steps": rng.choice([1, 2, 4, 6, 17])}
        if sampler == "pndm" and not scheduler.get("skip_prk_steps"):
            job["steps"] = max(job["steps"], 4)
        if rng.random() < 0.4 and not scheduler["rescale_betas_zero_snr"]:
            job["sigmas"] = rng.choice(pipelines.SIGMAS)
        if sampler in ("deis", "unipc"):
            # diffusers' DEIS refuses this algorithm, and its UniPC divides by zero at a last sigma of zero.
            is_possible = {
                "deis": "sde" not in scheduler.get("algorithm_type", ""),
                "unipc": scheduler.get("lower_order_final", True),
            }
            if not is_possible[sampler]:
                continue
        if job["steps"] > 2:
            job |= rng.choice([{}, {"image": edits["image"]}, edits, edits | {"strength": 0.6}])
        assert decibels("out", parts, scheduler, job) > 45, (scheduler, job)


def pictures(folder, size):
    Image.fromarray(skimage.data.chelsea()).resize(size).save(folder / "in.png")
    mask = Image.new("RGB", size)
    ImageDraw.Draw(mask).ellipse((size[0] // 5, 3, size[0] - 2, size[1] * 2 // 3), fill="white")
    mask.save(folder / "mask.png")
    return {"image": folder / "in.png", "mask": folder / "mask.png"}


@pytest.mark.parametrize(("family", "channels"), [("sd1", 4), ("sd2", 9), ("sdxl", 4), ("sdxl", 9)])
def test_edits(diffc, decibels, tmp_path, family, channels):
    parts = pipelines.parts(small(family, in_channels=channels), 3)
    save_file(spellings.single_file(parts), tmp_path / "model")
    diffc("compile", "model", "-o", "out", "--size", "56x40", *EXACT)
    job, edit = JOB | {"size": "56x40", "steps": 5}, pictures(tmp_path, (56, 40))
    assert decibels("out", parts, PUBLISHED, job | edit) > 45
    assert decibels("out", parts, PUBLISHED, job | edit | {"strength": 0.7, "sampler": "euler-a"}) > 45
    if channels == 4:
        assert decibels("out", parts, PUBLISHED, job | {"image": edit["image"], "strength": 0.5}) > 45
        for name in ("in.webp", "in.jpg"):
            Image.fromarray(skimage.data.chelsea()).save(tmp_path / name)
            assert decibels("out", parts, PUBLISHED, job | {"image": tmp_path / name}) > 40


def test_the_refiner(decibels, tmp_path):
    model = small("sdxl", cross_attention_dim=40, projection_class_embeddings_input_dim=60)
    del model["text_encoder"]
    parts = pipelines.parts(model, 4)
    save_file(spellings.single_file(parts), tmp_path / "model")
    assert (
        decibels("model", parts, PUBLISHED, JOB | {"image": pictures(tmp_path, (64, 64))["image"]}, *EXACT)
        > 45
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_part_alone(diffc, stage_error, tmp_path, family):
    parts = pipelines.parts(small(family), 5)
    save(parts, PUBLISHED, tmp_path / "model")
    for stage in ("text_encoder", "text_encoder_2")[: 1 + (family == "sdxl")]:
        diffc("compile", f"model/{stage}", "-o", "out", *EXACT)
        assert stage_error(stage, pipelines.text_stage(parts, stage, JOB["prompt"])) < 1e-4
    save_file(parts["unet"].state_dict(), tmp_path / "unet")
    for model in ["model/unet"] + ["unet"] * (family != "sdxl"):
        diffc("compile", model, "--size", "56x40", "-o", "out", "--precision", "f32")
        for tokens, variant in [(77, ""), (154, "hardware"), (3, "hardware")]:
            assert stage_error("unet", pipelines.unet_stage(parts["unet"], (5, 7), tokens), variant) < 1e-4


def test_a_pruned_unet_of_uneven_depths(diffc, stage_error, tmp_path):
    config = small("sd2")["unet"] | {
        "layers_per_block": [1, 2, 1],
        "transformer_layers_per_block": [2, [1, 2], 1],
        "reverse_transformer_layers_per_block": [1, [2, 1, 1], [1, 3]],
        "mid_block_type": "UNetMidBlock2D",
    }
    unet = seeded.fill(UNet2DConditionModel.from_config(config), 6)
    unet.save_pretrained(tmp_path / "model")
    save_file(unet.state_dict(), tmp_path / "file")
    for model in ("model", "file"):
        diffc("compile", model, "--size", "32x32", "-o", "out", *EXACT)
        assert stage_error("unet", pipelines.unet_stage(unet, (4, 4), 77)) < 1e-4


def test_an_older_tokenizer_with_an_added_word(decibels, tmp_path):
    """As SD 2's own folder has it, only special_tokens_map.json gives the right padding."""
    model = copy.deepcopy(CASES["models"]["sd2"])
    model["text_encoder"]["vocab_size"] = 49_409
    parts, folder = pipelines.parts(model, 7), tmp_path / "model" / "tokenizer"
    scheduler = save(parts, PUBLISHED, folder.parent)
    vocab, merges = pipelines.clip_vocabulary()
    (folder / "tokenizer.json").unlink()
    (folder / "merges.txt").write_text("#version: 0.2\r\n" + "".join(f"{a} {b}\r\n" for a, b in merges))
    for name, contents in {
        "vocab.json": vocab,
        "added_tokens.json": {"<cat-toy>": 49_408},
        "special_tokens_map.json": {"pad_token": "!"},
        "tokenizer_config.json": {"pad_token": "<|endoftext|>", "model_max_length": 77},
    }.items():
        (folder / name).write_text(json.dumps(contents))
    parts["tokenizer"] = type(parts["tokenizer"]).from_pretrained(folder)
    assert parts["tokenizer"]("<cat-toy>!", padding="max_length").input_ids[1:5] == [49_408, 0, 49_407, 0]
    assert decibels("model", parts, scheduler, JOB | {"size": "16x16", "prompt": "a <cat-toy>!"}, *EXACT) > 45


@pytest.mark.parametrize("family", FAMILIES)
def test_single_files_are_spelled_as_diffusers_reads_them(family):
    parts = pipelines.parts(small(family), 8)
    tensors = spellings.single_file(parts)
    unet = single_file_utils.convert_ldm_unet_checkpoint(dict(tensors), dict(parts["unet"].config))
    torch.testing.assert_close(unet, dict(parts["unet"].state_dict()))
    if family == "sd1":
        return
    encoder = parts.get("text_encoder_2", parts["text_encoder"])
    prefix = "cond_stage_model.model." if family == "sd2" else "conditioner.embedders.1.model."
    converted = single_file_utils.convert_open_clip_checkpoint(encoder, tensors, prefix)
    converted = {name.removeprefix("text_model."): tensor for name, tensor in converted.items()}
    for name, tensor in encoder.state_dict().items():
        torch.testing.assert_close(converted[name.removeprefix("text_model.")], tensor)


def example(name):
    return json.loads((REFERENCES.parents[1] / "examples" / name).read_text())


@pytest.mark.published
def test_sd2_at_full_width(diffc, decibels, stage_error, tmp_path):
    path, parts = listing("sd2.safetensors-header.txt"), pipelines.parts(example("sd2.json"), 9)
    text = path.read_text().replace("|", "")
    listed = json.JSONDecoder().raw_decode(text[text.index("{") :])[0]
    listed = {
        name: entry["shape"] for name, entry in listed.items() if re.match(r"(\w+_stage_)?model\.", name)
    }
    assert {name: list(tensor.shape) for name, tensor in spellings.single_file(parts).items()} == listed

    diffc("compile", path, "--random-weights", 9, "--size", "64x64", "-o", "out", *EXACT)
    assert stage_error("text_encoder", pipelines.text_stage(parts, "text_encoder", JOB["prompt"])) < 1e-4
    assert stage_error("unet", pipelines.unet_stage(parts["unet"], (8, 8), 77)) < 3e-4
    assert decibels("out", parts, PUBLISHED, JOB | {"steps": 2}) > 45


def test_a_token_table_past_one_binding(diffc, stage_error, tmp_path):
    model = copy.deepcopy(CASES["models"]["sdxl"])
    model["text_encoder_2"] |= {"hidden_size": 1280, "num_attention_heads": 20, "num_hidden_layers": 2}
    parts = pipelines.parts(model, 10)
    parts["text_encoder_2"].save_pretrained(tmp_path / "model")
    diffc("compile", "model", "--precision", "f32", "-o", "out")
    assert stage_error("text_encoder_2", pipelines.text_stage(parts, "text_encoder_2", JOB["prompt"])) < 1e-4
