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
