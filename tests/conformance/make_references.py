"""Writes the values that `cargo test` compares with, from diffusers and PyTorch.

Run it through `tests/conformance/run references`.
"""

import json
from pathlib import Path
from typing import Any

import numpy as np
import seeded
import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler, EulerDiscreteScheduler, UNet2DModel
from diffusers.image_processor import VaeImageProcessor
from PIL import Image
from safetensors.torch import save_file

ROOT = Path(__file__).resolve().parents[2]
REFERENCES = ROOT / "tests" / "references"
REAL_MODEL = "google/ddpm-cifar10-32"
SAMPLERS = {"ddpm": DDPMScheduler, "ddim": DDIMScheduler}


def paint(unet: Any, scheduler: dict[str, Any], sampler: str, seed: int, steps: int) -> Any:
    """The pipeline's picture, as a PIL image."""
    pipeline = DDPMPipeline(unet=unet, scheduler=SAMPLERS[sampler].from_config(scheduler))
    pipeline.set_progress_bar_config(disable=True)
    generator = torch.Generator().manual_seed(seed)
    return pipeline(generator=generator, num_inference_steps=steps).images[0]


def step(unet: Any, timestep: int) -> dict[str, torch.Tensor]:
    """One step's inputs and output, under the stage's names."""
    size = unet.config.sample_size
    height, width = (size, size) if isinstance(size, int) else size
    generator = torch.Generator().manual_seed(timestep)
    sample = torch.randn(1, unet.config.in_channels, height, width, generator=generator)
    timesteps = torch.tensor([timestep])
    with torch.no_grad():
        prediction = unet(sample, timesteps).sample
    return {"sample": sample, "timestep": timesteps, "out_sample": prediction.contiguous()}


def normalise(vae: Any, z: torch.Tensor) -> torch.Tensor:
    """A posterior's sample as diffusers' pipelines give it to their denoisers."""
    config = vae.config
    if hasattr(vae, "bn"):
        return vae.bn(torch.nn.functional.pixel_unshuffle(z, config.patch_size[0]))
    if config.latents_mean is not None:
        mean, std = (
            torch.tensor(values).view(1, -1, 1, 1) for values in (config.latents_mean, config.latents_std)
        )
        return (z - mean) * config.scaling_factor / std
    return (z - (config.shift_factor or 0)) * config.scaling_factor


def encode(vae: Any, sample: torch.Tensor) -> dict[str, torch.Tensor]:
    """The encoder stage's inputs and outputs."""
    with torch.no_grad():
        posterior = vae.encode(sample).latent_dist
        latents = normalise(vae, posterior.sample(torch.Generator().manual_seed(1)))
    noise = torch.randn(posterior.mean.shape, generator=torch.Generator().manual_seed(1))
    tensors = {
        "sample": sample,
        "noise": noise,
        "latent_parameters": posterior.parameters,
        "latents": latents,
    }
    return {name: tensor.contiguous() for name, tensor in tensors.items()}


def decode(vae: Any, latent: torch.Tensor) -> dict[str, torch.Tensor]:
    """The decoder stage's input and output."""
    with torch.no_grad():
        return {"latent_sample": latent.contiguous(), "sample": vae.decode(latent).sample.contiguous()}


def round_trip(vae: Any, picture: Any) -> Any:
    """A PIL image through an autoencoder and back."""
    processor = VaeImageProcessor(vae_scale_factor=1)
    with torch.no_grad():
        return processor.postprocess(vae(processor.preprocess(picture)).sample)[0]


def sampling_vectors() -> dict[str, Any]:
    """What a runtime's host code must reproduce: noise, and each spacing's timesteps."""
    noise = []
    for seed, counts in [(0, [32, 16]), (7, [21, 17]), (2**32 + 5, [3, 4, 16, 2])]:
        generator = torch.Generator().manual_seed(seed)
        draws = [torch.randn(count, generator=generator).tolist() for count in counts]
        noise.append({"seed": seed, "draws": [np.round(draw, 7).tolist() for draw in draws]})
    timesteps = []
    for spacing in ["leading", "trailing", "linspace"]:
        for count in [1, 3, 16, 19, 48]:
            scheduler = DDPMScheduler(timestep_spacing=spacing)
            scheduler.set_timesteps(count)
            timesteps.append({"spacing": spacing, "timesteps": scheduler.timesteps.tolist()})
    # With an offset, the first of these lies past the last trained timestep.
    euler = EulerDiscreteScheduler(timestep_spacing="leading", steps_offset=1)
    euler.set_timesteps(1000)
    offset = {"timesteps": euler.timesteps[:3].tolist(), "sigmas": euler.sigmas[:3].tolist()}
    offset["last_alphas"] = euler.alphas_cumprod[-2:].tolist()
    return {"noise": noise, "timesteps": timesteps, "offset": offset}


def main() -> None:
    cases = json.loads((REFERENCES / "cases.json").read_text())
    unets = {name: seeded.unet(config, cases["seed"]) for name, config in cases["unets"].items()}
    for name, unet in unets.items():
        save_file(step(unet, 937), REFERENCES / f"{name}.safetensors")
    for sampler in SAMPLERS:
        for name, scheduler in cases["schedulers"].items():
            picture = paint(unets["one-level"], scheduler, sampler, 3, cases["steps"])
            picture.save(REFERENCES / f"{name}-{sampler}.png")
    paint(unets["ddpm-settings-grey"], {}, "ddpm", 3, cases["steps"]).save(REFERENCES / "grey.png")

    real = UNet2DModel.from_pretrained(REAL_MODEL).eval()
    save_file(step(real, 500), REFERENCES / "real-ddpm.safetensors")
    for sampler in SAMPLERS:
        picture = paint(real, DDPMScheduler.load_config(REAL_MODEL), sampler, 1, 20)
        picture.save(REFERENCES / f"real-ddpm-{sampler}.png")

    for name, config in cases["autoencoders"].items():
        vae = seeded.autoencoder(config, cases["seed"])
        encoded = encode(
            vae, seeded.uniform(0, "sample", (1, vae.config.in_channels, *config["sample_size"]))
        )
        save_file(encoded, REFERENCES / f"{name}.vae_encoder.safetensors")
        save_file(decode(vae, encoded["noise"]), REFERENCES / f"{name}.vae_decoder.safetensors")
    picture = Image.open(REFERENCES / "real-ddpm-ddim.png")
    vae = seeded.autoencoder(cases["autoencoders"]["vae-like-sd"], cases["seed"])
    round_trip(vae, picture).save(REFERENCES / "vae-like-sd-round-trip.png")

    vectors = json.dumps(sampling_vectors())
    (ROOT / "runtime" / "vectors" / "sampling.json").write_text(vectors + "\n")


if __name__ == "__main__":
    main()
