"""A diffusers model's tensors under other names. The tests check these against published listings."""

import re
from typing import Any

import torch

Tensors = dict[str, torch.Tensor]

LDM_PATTERNS = [
    (r"time_embedding\.linear_1", "temb.dense.0"),
    (r"time_embedding\.linear_2", "temb.dense.1"),
    (r"mid_block\.resnets\.0", "mid.block_1"),
    (r"mid_block\.resnets\.1", "mid.block_2"),
    (r"mid_block\.attentions\.0", "mid.attn_1"),
    (r"(down|up)_blocks\.(\d+)\.resnets", r"\1.\2.block"),
    (r"(down|up)_blocks\.(\d+)\.attentions", r"\1.\2.attn"),
    (r"(down|up)_blocks\.(\d+)\.\w+samplers\.0", r"\1.\2.\1sample"),
    (r"to_out\.0", "proj_out"),
    (r"to_([qkv])\.", r"\1."),
    ("group_norm", "norm"),
    ("conv_norm_out", "norm_out"),
    ("conv_shortcut", "nin_shortcut"),
    ("time_emb_proj", "temb_proj"),
]


def ldm(model: Any, prefix: str = "") -> Tensors:
    last = len(model.config.block_out_channels) - 1
    tensors = {}
    for name, tensor in model.state_dict().items():
        name = re.sub(r"(?<=up_blocks\.)\d+", lambda index: str(last - int(index[0])), name)
        for pattern, replacement in LDM_PATTERNS:
            name = re.sub(pattern, replacement, name)
        is_projection = ".attn" in name and tensor.ndim == 2
        tensors[prefix + name] = (tensor[:, :, None, None] if is_projection else tensor).contiguous()
    return tensors


def tensorflow(model: Any) -> Tensors:
    tensors = {}
    for name, tensor in ldm(model, "model.").items():
        layer, parameter = name.rsplit(".", 1)
        scope = re.sub(r"\.(\d+)", r"_\1", layer).replace("dense_", "dense").replace(".", "/")
        variables = ("gamma", "beta") if "norm" in layer else ("W", "b")
        if tensor.ndim == 4:
            tensor = tensor[:, :, 0, 0] if tensor.shape[2] == 1 else tensor.permute(2, 3, 1, 0)
        tensors[f"{scope}/{variables[parameter == 'bias']}"] = tensor.T if tensor.ndim == 2 else tensor
    return tensors


UNET_PATTERNS = [
    (r"^conv_in", "input_blocks.0.0"),
    (r"^conv_norm_out", "out.0"),
    (r"^conv_out", "out.2"),
    (r"time_embedding\.linear_1", "time_embed.0"),
    (r"time_embedding\.linear_2", "time_embed.2"),
    (r"add_embedding\.linear_1", "label_emb.0.0"),
    (r"add_embedding\.linear_2", "label_emb.0.2"),
    (r"(resnets\.\d+)\.norm1", r"\1.in_layers.0"),
    (r"(resnets\.\d+)\.norm2", r"\1.out_layers.0"),
    ("conv1", "in_layers.2"),
    ("conv2", "out_layers.3"),
    ("time_emb_proj", "emb_layers.1"),
    ("conv_shortcut", "skip_connection"),
    (r"mid_block\.resnets\.0", "middle_block.0"),
    (r"mid_block\.attentions\.0", "middle_block.1"),
    (r"mid_block\.resnets\.1", "middle_block.2"),
]


def ldm_unet(unet: Any) -> Tensors:
    blocks, tensors = unet.config.layers_per_block + 1, {}

    def place(match: re.Match[str]) -> str:
        side, level, kind, layer = match[1], int(match[2]), match[3], int(match[4])
        if kind == "downsamplers":
            return f"input_blocks.{(level + 1) * blocks}.0.op"
        if kind == "upsamplers":
            attends = "Attn" in unet.config.up_block_types[level]
            return f"output_blocks.{(level + 1) * blocks - 1}.{1 + attends}.conv"
        first = (
            f"input_blocks.{level * blocks + layer + 1}"
            if side == "down"
            else f"output_blocks.{level * blocks + layer}"
        )
        return f"{first}.{int(kind == 'attentions')}"

    for name, tensor in unet.state_dict().items():
        for pattern, replacement in UNET_PATTERNS:
            name = re.sub(pattern, replacement, name)
        name = re.sub(r"^(down|up)_blocks\.(\d+)\.(\w+)\.(\d+)(\.conv(?=\.))?", place, name)
        tensors[f"model.diffusion_model.{name}"] = tensor
    return tensors


OPEN_CLIP_WORDS = {
    "embeddings.position_embedding.weight": "positional_embedding",
    "embeddings.": "",
    "encoder.layers": "transformer.resblocks",
    "final_layer_norm": "ln_final",
    "layer_norm": "ln_",
    "self_attn": "attn",
    "q_proj.": "in_proj_",
    "fc1": "c_fc",
    "fc2": "c_proj",
    "text_projection.weight": "text_projection",
}


def open_clip(encoder: Any, prefix: str) -> Tensors:
    """An encoder without a projection is SD 2's. Its file has one, and a last layer, that go unused."""
    own = {name.removeprefix("text_model."): tensor for name, tensor in encoder.state_dict().items()}
    width, layers = encoder.config.hidden_size, encoder.config.num_hidden_layers
    if "text_projection.weight" not in own:
        own |= {
            name.replace(".0.", f".{layers}."): -tensor
            for name, tensor in own.items()
            if ".layers.0." in name
        }
        own["text_projection.weight"] = torch.eye(width, device=encoder.device)
    tensors = {f"{prefix}logit_scale": torch.tensor(4.6)}
    for name, tensor in own.items():
        if "q_proj" in name:
            tensor = torch.cat([own[name.replace("q_proj", f"{letter}_proj")] for letter in "qkv"])
        if not re.search("[kv]_proj", name):
            for word, replacement in OPEN_CLIP_WORDS.items():
                name = name.replace(word, replacement)
            tensors[prefix + name] = tensor.T.contiguous() if name == "text_projection" else tensor
    return tensors


def single_file(parts: dict[str, Any]) -> Tensors:
    """A pipeline's networks under LDM's names or, for SDXL, under SGM's."""
    tensors = ldm_unet(parts["unet"]) | ldm(parts["vae"], "first_stage_model.")
    first, second = parts["text_encoder"], parts.get("text_encoder_2")
    if second:
        tensors |= open_clip(second, f"conditioner.embedders.{int(bool(first))}.model.")
    elif parts["unet"].config.use_linear_projection:
        return tensors | open_clip(first, "cond_stage_model.model.")
    prefix = f"{'conditioner.embedders.0' if second else 'cond_stage_model'}.transformer.text_model."
    return tensors | {prefix + name: tensor for name, tensor in (first.state_dict() if first else {}).items()}
