"""Files as PyTorch, diffusers and PEFT write them, against the pictures that diffusers paints from them."""

import argparse
import json

import peft
import pipelines
import pytest
import spellings
import torch
from conftest import EXACT, psnr
from make_sd_references import CASES
from safetensors.torch import load_file, save_file

PUBLISHED = CASES["scheduler"]
JOB = {"prompt": "a red kite", "size": "16x16", "steps": 3}
NETWORKS = ("unet", "text_encoder", "text_encoder_2")


@pytest.fixture
def check(diffc, tmp_path):
    def compare(parts, *arguments, scheduler=PUBLISHED, least=45):
        job = (f"--{key}={value}" for key, value in JOB.items())
        result = diffc("generate", *arguments, "-o", "out.png", *EXACT, *job)
        assert psnr(tmp_path / "out.png", pipelines.paint(parts, scheduler, JOB)) > least
        return result.stderr

    return compare


def model(family="sd1", seed=1):
    return pipelines.parts(CASES["models"][family], seed)


def test_mixed_types_with_fp8_scales(check, tmp_path):
    parts = model()
    kinds = [torch.float16, torch.bfloat16, torch.float64, torch.float8_e4m3fn, torch.float8_e5m2]
    tensors = spellings.single_file(parts)
    stored = {"scaled_fp8": torch.zeros(0, dtype=torch.float8_e4m3fn)}
    for number, (name, tensor) in enumerate(tensors.items()):
        kind, scale = kinds[number % 5], torch.tensor(1.0)
        if kind.itemsize == 1 and tensor.ndim > 1 and number % 3:
            rows = tensor.abs().amax(tuple(range(1, tensor.ndim)), keepdim=True)
            key, scale = [("scale_weight", rows.max() / 448), ("weight_scale", rows / 448)][number % 3 - 1]
            layer = name.removesuffix("weight")
            stored |= {layer + key: scale, layer + "scale_input": torch.tensor(3.0)}
        stored[name] = (tensor / scale).to(kind)
        # The file's tensors are views of the networks' own.
        tensor.copy_(stored[name].float() * scale)
    save_file(stored, tmp_path / "model")
    check(parts, "model")
    torch.save(stored, tmp_path / "model")
    check(parts, "model")


@pytest.mark.parametrize("is_archive", [True, False])
def test_a_trainers_checkpoint_and_its_moving_averages(check, tmp_path, is_archive):
    parts = model()
    averaged = parts | {"unet": model(seed=2)["unet"].to(memory_format=torch.channels_last)}
    tensors = spellings.single_file(parts) | {
        "model_ema." + name.removeprefix("model.").replace(".", ""): tensor
        for name, tensor in spellings.ldm_unet(averaged["unet"]).items()
    }
    tensors |= {
        "model_ema.decay": torch.tensor(0.9999),
        "alphas_cumprod": torch.rand(1000),
        "cond_stage_model.transformer.text_model.embeddings.position_ids": torch.arange(77)[None] * 0.999,
        "model.diffusion_model.out.2._extra_state": torch.zeros(0),
    }
    moments = {
        name: {"exp_avg": x, "exp_avg_sq": x, "step": torch.tensor(3)}
        for name, x in spellings.ldm_unet(parts["unet"]).items()
    }
    checkpoint = {"state_dict": tensors, "optimizer": {"state": moments}, "args": argparse.Namespace(a=1)}
    torch.save(checkpoint, tmp_path / "a modèl.ckpt", _use_new_zipfile_serialization=is_archive)
    assert "--ema" in check(parts, "a modèl.ckpt")
    check(averaged, "a modèl.ckpt", "--ema")


def test_sharded_pickled_and_half_folders_in_the_hubs_cache(check, tmp_path):
    parts, repository = model("sdxl"), tmp_path / "models--owner--model"
    folder = repository / "snapshots" / "c0ffee"
    pipelines.pipeline(parts, PUBLISHED).save_pretrained(folder)
    for file in folder.glob("*/*.safetensors"):
        file.unlink()
    parts["unet"].save_pretrained(folder / "unet", max_shard_size="1MB")
    parts["vae"].save_pretrained(folder / "vae", safe_serialization=False)
    parts["text_encoder"].half().save_pretrained(folder / "text_encoder", variant="fp16")
    parts["text_encoder_2"].half().save_pretrained(
        folder / "text_encoder_2", variant="fp16", max_shard_size="1MB"
    )
    parts |= {name: parts[name].float() for name in NETWORKS}
    for name in ("blobs", "refs"):
        (repository / name).mkdir()
    (repository / "refs" / "main").write_text("c0ffee")
    for number, file in enumerate(list(folder.glob("*/*"))):
        file.rename(repository / "blobs" / str(number))
        file.symlink_to(f"../../../blobs/{number}")
    check(parts, folder)
    check(parts, repository)


def test_parts_from_other_files_and_markers(check, tmp_path):
    parts = model()
    tensors = spellings.ldm_unet(parts["unet"])
    save_file(tensors | {"v_pred": torch.zeros(0), "ztsnr": torch.zeros(0)}, tmp_path / "marked")
    save_file(tensors, tmp_path / "stated", {"modelspec.prediction_type": "v"})
    torch.save({"state_dict": spellings.ldm(parts["vae"]), "global_step": 1}, tmp_path / "vae.pt")
    save_file(parts["text_encoder"].state_dict(), tmp_path / "clip")
    pipelines.pipeline(parts, PUBLISHED).save_pretrained(tmp_path / "folder")
    v = PUBLISHED | {"prediction_type": "v_prediction"}
    check(parts, "stated", "--vae=vae.pt", "--text-encoder=clip", scheduler=v)
    check(
        parts, "marked", "--vae=vae.pt", "--text-encoder=clip", scheduler=v | {"rescale_betas_zero_snr": True}
    )
    check(parts, "folder", "--unet=stated", scheduler=v)


def adapt(network, seed, targets, **settings):
    """Gives a network a loud LoRA. Returns its matrices and PEFT's settings."""
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, **settings)
    name = f"adapter{seed}"
    peft.inject_adapter_in_model(config, network, name)
    torch.manual_seed(seed)
    for key, parameter in network.named_parameters():
        if f"lora_B.{name}" in key:
            parameter.normal_(std=0.05)
    return peft.get_peft_model_state_dict(network, adapter_name=name), config.to_dict()


ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
EVERYTHING = [*ATTENTION, "proj", "proj_in", "conv1", "conv_shortcut", "conv", "time_emb_proj"]
TEXT = ["q_proj", "k_proj", "v_proj", "out_proj", "fc1"]


def adapted(family, unet_targets=EVERYTHING, text_targets=TEXT, **settings):
    parts = model(family)
    loras = {
        name: adapt(parts[name], 1, unet_targets if name == "unet" else text_targets, **settings)
        for name in NETWORKS
        if name in parts
    }
    return parts, loras


@pytest.mark.parametrize("family", ["sd1", "sdxl"])
def test_loras_as_diffusers_saves_them(check, tmp_path, family):
    save_file(spellings.single_file(model(family)), tmp_path / "model")
    parts, loras = adapted(family, alpha_pattern={"to_v": 2}, use_rslora=family == "sdxl")
    arguments = {f"{name}_lora_layers": layers for name, (layers, _) in loras.items()}
    arguments |= {f"{name}_lora_adapter_metadata": settings for name, (_, settings) in loras.items()}
    pipelines.pipeline(parts, PUBLISHED).save_lora_weights(tmp_path / "lora", **arguments)
    assert f"{len(loras['unet'][0]) // 2} in `unet`" in check(parts, "model", "--lora=lora")
    with pytest.raises(AssertionError):
        check(parts, "model", least=35)


@pytest.mark.parametrize("family", ["sd2", "sdxl"])
def test_kohyas_loras_under_both_names(check, tmp_path, family):
    base = model(family)
    save_file(spellings.single_file(base), tmp_path / "model")
    in_ldm = dict(zip(base["unet"].state_dict(), spellings.ldm_unet(base["unet"]), strict=True))
    parts, loras = adapted(family)
    prefixes = {"unet": "unet", "text_encoder": "te1" if family == "sdxl" else "te", "text_encoder_2": "te2"}
    tensors = {}
    for part, (layers, _) in loras.items():
        for name, tensor in layers.items():
            layer, side, _ = name.rsplit(".", 2)
            if part != "unet":
                layer = "text_model." + layer.removeprefix("text_model.")
            elif family == "sdxl":
                layer = (
                    in_ldm[f"{layer}.weight"].removeprefix("model.diffusion_model.").removesuffix(".weight")
                )
            key = f"lora_{prefixes[part]}_{layer.replace('.', '_')}"
            tensors[f"{key}.lora_{'down' if side == 'lora_A' else 'up'}.weight"] = tensor
            tensors[f"{key}.alpha"] = torch.tensor(12)
    save_file(tensors, tmp_path / "lora")
    check(parts, "model", "--lora=lora:0.5")
    check(parts, "model", "--lora=lora:0.75", "--lora=lora:-0.25")


def test_pefts_own_folder_and_diffusers_older_spelling(check, tmp_path):
    save_file(spellings.single_file(model()), tmp_path / "model")
    parts = model()
    config = peft.LoraConfig(r=2, lora_alpha=0.5, target_modules=ATTENTION, init_lora_weights=False)
    peft.get_peft_model(parts["unet"], config).save_pretrained(tmp_path / "peft")
    assert json.loads((tmp_path / "peft" / "adapter_config.json").read_text())["lora_alpha"] == 0.5
    check(parts, "model", "--lora=peft")

    older = {}
    for name, tensor in load_file(tmp_path / "peft" / "adapter_model.safetensors").items():
        layer, side, _ = name.removeprefix("base_model.model.").replace("to_out.0", "to_out").rsplit(".", 2)
        layer = layer.replace(".to_", ".processor.to_")
        older[f"{layer}_lora.{'down' if side == 'lora_A' else 'up'}.weight"] = tensor
    torch.save(older, tmp_path / "older.bin")
    check(parts, "model", "--lora=older.bin:0.25")
