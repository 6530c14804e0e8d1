"""ControlNets, mixes of LoRAs and second passes, as diffusers' pipelines paint with them."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import diffusers
import pipelines
import seeded
import spellings
import torch
from diffusers.loaders.single_file_utils import DIFFUSERS_TO_LDM_MAPPING, convert_controlnet_checkpoint
from PIL import Image

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]


class Control(NamedTuple):
    network: Any
    hint: Any
    scale: float = 1.0
    start: float = 0.0
    end: float = 1.0


def controlnet(config: Json, seed: int) -> Any:
    return seeded.fill(diffusers.ControlNetModel.from_config(config), seed)


def original(network: Any) -> Tensors:
    """A ControlNet's tensors as lllyasviel saves them. diffusers' converter checks the names."""
    own = network.state_dict()
    last = 2 * len(network.controlnet_cond_embedding.blocks) + 2
    patterns: list[tuple[str, Any]] = [
        ("controlnet_cond_embedding.conv_in", "input_hint_block.0"),
        ("controlnet_cond_embedding.conv_out", f"input_hint_block.{last}"),
        (
            r"controlnet_cond_embedding.blocks.(\d+)",
            lambda found: f"input_hint_block.{2 * int(found[1]) + 2}",
        ),
        (r"controlnet_down_blocks.(\d+)", r"zero_convs.\1.0"),
        ("controlnet_mid_block", "middle_block_out.0"),
    ]
    tensors = {}
    for name, tensor in spellings.ldm_unet(network).items():
        name = name.removeprefix("model.diffusion_model.")
        for pattern, replacement in patterns:
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor
    converted = convert_controlnet_checkpoint(dict(tensors), network.config)
    # The converter leaves out SDXL's added embedding, though its table has the names.
    for name, stored in DIFFUSERS_TO_LDM_MAPPING["controlnet"]["addition_embed_type"].items():
        if stored in tensors:
            converted[name] = tensors[stored]
    torch.testing.assert_close(converted, dict(own))
    return {f"control_model.{name}": tensor for name, tensor in tensors.items()}


def paint(parts: Json, scheduler: Json, job: Json, controls: Sequence[Control]) -> Any:
    """`image` and `mask` are pictures of the job's size."""
    kind = "Inpaint" if "mask" in job else "Img2Img" if "image" in job else ""
    family = "StableDiffusionXL" if "text_encoder_2" in parts else "StableDiffusion"
    networks = [control.network for control in controls]
    made = getattr(diffusers, f"{family}ControlNet{kind}Pipeline")(
        **parts, controlnet=networks, scheduler=pipelines.pipeline(parts, scheduler, job).scheduler
    )
    made.set_progress_bar_config(disable=True)
    width, height = map(int, job["size"].split("x"))
    arguments: Json = {"control_image" if kind else "image": [control.hint for control in controls]}
    for flag, name in [("image", "image"), ("mask", "mask_image"), ("strength", "strength")]:
        if flag in job:
            arguments[name] = job[flag]
    return made(
        prompt=job["prompt"],
        width=width,
        height=height,
        num_inference_steps=job["steps"],
        guidance_scale=job["guidance"],
        generator=torch.Generator().manual_seed(job.get("seed", 0)),
        controlnet_conditioning_scale=[control.scale for control in controls],
        control_guidance_start=[control.start for control in controls],
        control_guidance_end=[control.end for control in controls],
        **arguments,
    ).images[0]


def second_pass(job: Json, first: Any, size: str, strength: float) -> Json:
    width, height = map(int, size.split("x"))
    enlarged = first.resize((width, height), Image.Resampling.LANCZOS)
    return job | {"size": size, "image": enlarged, "strength": strength}


def lora(parts: Json, pattern: str, rank: int, seed: int) -> Tensors:
    """A LoRA in kohya's names, for the layers whose paths match."""
    generator = torch.Generator().manual_seed(seed)
    tensors: Tensors = {}
    for prefix, layer in layers(parts):
        if re.search(pattern, prefix):
            outputs, *inputs = layer.weight.shape
            down = torch.randn(rank, *inputs, generator=generator) / layer.weight[0].numel() ** 0.5
            up = 0.3 * torch.randn(outputs, rank, *[1] * (len(inputs) - 1), generator=generator) / rank**0.5
            tensors |= {f"{prefix}.lora_down.weight": down.half(), f"{prefix}.lora_up.weight": up.half()}
            tensors[f"{prefix}.alpha"] = torch.tensor(rank / 2)
    return tensors


def layers(parts: Json) -> list[tuple[str, Any]]:
    """Each layer that has a matrix, under kohya's name."""
    first = "te1" if "text_encoder_2" in parts else "te"
    found = []
    for part, short in [("unet", "unet"), ("text_encoder", first), ("text_encoder_2", "te2")]:
        for name, layer in parts[part].named_modules() if part in parts else []:
            if isinstance(layer, torch.nn.Linear | torch.nn.Conv2d) and name != "text_projection":
                path = name if part == "unet" else f"text_model.{name.removeprefix('text_model.')}"
                found.append((f"lora_{short}_{path.replace('.', '_')}", layer))
    return found


def add_lora(parts: Json, tensors: Tensors, weight: float) -> None:
    for prefix, layer in layers(parts):
        if f"{prefix}.alpha" in tensors:
            up, down = (tensors[f"{prefix}.lora_{side}.weight"].float().flatten(1) for side in ("up", "down"))
            layer.weight += (
                weight * tensors[f"{prefix}.alpha"] / len(down) * (up @ down).view_as(layer.weight)
            )
