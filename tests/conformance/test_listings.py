"""Published listings at full width, and the real DDPM as TensorFlow would have saved it."""

import hashlib
import json
import re

import numpy as np
import pytest
import seeded
import spellings
import torch
from conftest import EXACT, listing
from diffusers import UNet2DModel
from make_references import REAL_MODEL, decode, encode
from safetensors.torch import load_file, save_file

FOUR_LEVELS = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}


def shapes(tensors):
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def parameters(diffc, model):
    summary = json.loads(diffc("inspect", model, "--json").stdout)
    assert summary["unused"] == []
    return sum(stage["parameters"] for stage in summary["stages"])


@pytest.mark.published
def test_ddpm_256(diffc, step_error, tmp_path):
    path = listing("ddpm-256.tf-variables.txt")
    config = {
        "sample_size": [32, 64],
        "block_out_channels": [128, 128, 256, 256, 512, 512],
        "down_block_types": ["DownBlock2D"] * 4 + ["AttnDownBlock2D", "DownBlock2D"],
        "up_block_types": ["UpBlock2D", "AttnUpBlock2D"] + ["UpBlock2D"] * 4,
        "norm_eps": 1e-6,
        "freq_shift": 1,
        "flip_sin_to_cos": False,
        "downsample_padding": 0,
        "attention_head_dim": None,
    }
    unet = seeded.unet(config, 3)
    tensors = spellings.tensorflow(unet)
    listed = re.findall(r"^(model/\S+) (\[.*\])", path.read_text(), re.MULTILINE)
    assert shapes(tensors) == {name: json.loads(shape) for name, shape in listed}
    assert parameters(diffc, path) == 113_673_219

    np.savez(tmp_path / "values.npz", **{name: tensor.numpy() for name, tensor in tensors.items()})
    diffc("compile", path, "--weights", "values.npz", "--size", "64x32", "-o", "out", *EXACT)
    assert step_error(unet, 640) < 1e-4


@pytest.mark.parametrize(("save", "order"), [(np.savez, "C"), (np.savez_compressed, "F")])
def test_the_real_ddpm_under_tensorflows_names(diffc, step_error, tmp_path, save, order):
    real, arrays = UNet2DModel.from_pretrained(REAL_MODEL).eval(), {"global_step": np.int64(790_000)}
    for name, tensor in spellings.tensorflow(real).items():
        arrays[f"{name}/ExponentialMovingAverage"] = np.array(tensor.numpy(), order=order)
        arrays[name] = arrays[f"{name}/Adam"] = np.zeros(tensor.shape, np.float16)
    save(tmp_path / "values.npz", **arrays)
    (tmp_path / "listing").write_text("".join(f"{name} {list(a.shape)}\r\n" for name, a in arrays.items()))
    diffc("compile", "listing", "--weights", "values.npz", "-o", "out", *EXACT)
    assert step_error(real, 250) < 1e-4


@pytest.mark.published
def test_flux1_autoencoder(diffc, stage_error, tmp_path):
    path = listing("flux1-autoencoder.metadata.txt")
    settings = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    settings |= {"_class_name": "AutoencoderKL", "use_quant_conv": False, "use_post_quant_conv": False}
    vae = seeded.autoencoder(FOUR_LEVELS | settings, 4)
    tensors = spellings.ldm(vae)
    listed = json.loads(path.read_text().partition("\n")[2])
    assert shapes(tensors) == {name: entry["shape"] for name, entry in listed.items()}
    assert parameters(diffc, path) == 83_819_683

    save_file(tensors, tmp_path / "values")
    diffc("compile", path, "--weights", "values", "--size", "56x40", "-o", "out", *EXACT)
    encoded = encode(vae, seeded.uniform(0, "sample", (1, 3, 40, 56)))
    assert stage_error("vae_encoder", encoded) < 1e-4
    assert stage_error("vae_decoder", decode(vae, encoded["noise"])) < 1e-4


@pytest.mark.published
def test_flux2_encoder_from_its_shards(diffc, stage_error, tmp_path):
    path = listing("flux2-vae-encoder.pack-manifest.txt")
    manifest = json.loads(path.read_text().replace("|", ""))
    assert parameters(diffc, path) == 34_426_112
    vae = seeded.autoencoder({"_class_name": "AutoencoderKLFlux2"}, 5)
    dtypes = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
    tensors = {name: vae.state_dict()[name].to(dtypes[e["dtype"]]) for name, e in manifest["tensors"].items()}
    vae.load_state_dict(tensors, strict=False)

    shards = [bytearray(shard["bytes"]) for shard in manifest["shards"]]
    for name, entry in manifest["tensors"].items():
        shard, offset, length = (entry["data"][key] for key in ("shard", "offset", "bytes"))
        shards[shard][offset : offset + length] = tensors[name].view(torch.uint8).numpy().tobytes()
    for number, (entry, shard) in enumerate(zip(manifest["shards"], shards, strict=True)):
        entry["sha256"] = hashlib.sha256(shard).hexdigest()
        entry["file"] = f"stage-{number:03}-{entry['sha256']}.bin"
        (tmp_path / entry["file"]).write_bytes(shard)
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    diffc("compile", "manifest.json", "--size", "48x32", "-o", "out", *EXACT)
    assert stage_error("vae_encoder", encode(vae, seeded.uniform(0, "sample", (1, 3, 32, 48)))) < 1e-4

    save_file(tensors, tmp_path / "values")
    diffc("convert", "values", "--to", "trellis-webgpu-pack", "-o", "pack")
    written = json.loads((tmp_path / "pack" / "manifest.json").read_text())
    assert (written["tensors"], written["shards"]) == (manifest["tensors"], manifest["shards"])
    diffc("convert", "pack", "--to", "safetensors", "-o", "back")
    torch.testing.assert_close(load_file(tmp_path / "back"), tensors, rtol=0, atol=0)
