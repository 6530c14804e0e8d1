"""A UNet with int8 layers in sharktank's spelling: its tensors, its listing, and its formula in PyTorch.

A layer's form is a set of words. `int8` quantises it, `premul` premultiplies it, `symmetric` leaves
out its zero points, `counted` stores its bias as integers, and `grouped` puts it under `to_qkv` or `to_kv`.
"""

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import seeded
import torch
from torch.nn import functional

Tensors = dict[str, torch.Tensor]
Forms = Callable[[str], set[str]]

ELEMENTS = {
    torch.float16: "f16",
    torch.float32: "f32",
    torch.int8: "i8",
    torch.uint8: "i8",
    torch.int32: "i32",
}


def network(config: dict[str, Any], seed: int, shift: int = 1) -> Any:
    unet = seeded.fill(diffusers.UNet2DConditionModel.from_config(config), seed)
    unet.time_proj.downscale_freq_shift = shift
    return unet


def inputs(unet: Any, side: int = 8) -> Tensors:
    config = unet.config
    pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
    return {
        "sample": 2 * seeded.uniform(0, "sample", (1, 4, side, side)),
        "timestep": torch.tensor([681]),
        "encoder_hidden_states": 2 * seeded.uniform(0, "context", (2, 16, config.cross_attention_dim)),
        "text_embeds": seeded.uniform(0, "pooled", (2, pooled)),
        "time_ids": torch.tensor([[1024.0, 768, 16, 0, 512, 384], [64, 64, 0, 0, 64, 64]]),
        "guidance_scale": torch.tensor([1.5]),
    }


def guided(unet: Any, given: Tensors) -> torch.Tensor:
    added = {name: given[name] for name in ("text_embeds", "time_ids")}
    with torch.no_grad():
        both = unet(
            given["sample"].repeat(2, 1, 1, 1),
            given["timestep"],
            given["encoder_hidden_states"],
            added_cond_kwargs=added,
        )
    without, with_prompt = both.sample.chunk(2)
    return (without + given["guidance_scale"] * (with_prompt - without)).contiguous()


def modules(unet: Any) -> dict[str, Any]:
    """The modules that have weights, in the order that they run, each with the input that it saw."""
    seen: dict[str, Any] = {}
    own = [(name, module) for name, module in unet.named_modules() if hasattr(module, "weight")]
    hooks = [
        m.register_forward_pre_hook(functools.partial(lambda n, m, x: seen.update({n: (m, x[0])}), n))
        for n, m in own
    ]
    guided(unet, inputs(unet))
    for hook in hooks:
        hook.remove()
    return seen


def paths(layer: str, form: set[str]) -> tuple[str, str]:
    """Where a layer's own tensors are, and its input's."""
    if "grouped" not in form:
        return layer, layer
    attention, projection = layer.rsplit(".", 1)
    group = f"{attention}.{'to_qkv' if attention.endswith('1') else 'to_kv'}"
    return f"{group}.{projection}", group


def quantised(unet: Any, forms: Forms) -> Tensors:
    """The network's tensors, with signed bytes, in the order of their use."""
    tensors: Tensors = {}
    for layer, (module, x) in modules(unet).items():
        weight, bias = module.weight.data, module.bias
        form = forms(layer) if weight.ndim > 1 else set()
        own, shared = paths(layer, form)
        if "premul" in form:
            premul = 1 + 0.5 * seeded.uniform(0, shared, (weight.shape[1],))
            tensors[f"{shared}.premul_input"] = premul.view(
                (1, 1, -1) if weight.ndim == 2 else (1, -1, 1, 1)
            ).half()
            x, weight = (
                x * tensors[f"{shared}.premul_input"],
                weight / premul.view(1, -1, *[1] * (weight.ndim - 2)),
            )
        if "int8" in form:
            scale = 120 / x.abs().max()
            scalars = torch.float32 if "counted" in form else torch.float16
            tensors |= {
                f"{shared}.q_input:scale": scale.to(scalars),
                f"{shared}.q_input:rscale": (1 / scale).to(scalars),
            }
            by_row = (-1, *[1] * (weight.ndim - 1))
            step = weight.abs().flatten(1).amax(1).view(by_row) / 100
            zero = (27 * seeded.uniform(0, own, tuple(step.shape))).round() * ("symmetric" not in form)
            tensors[f"{own}.weight:d"] = step.to(scalars)
            if "symmetric" not in form:
                tensors[f"{own}.weight:m"] = zero.to(torch.int8)
            tensors[f"{own}.weight:qs"] = ((weight / step).round() + zero).to(torch.int8)
            bias = seeded.weight(0, f"{own}.bias", weight.shape[:1]) if bias is None else bias
        else:
            tensors[f"{own}.weight"] = weight.half()
        if "counted" in form:
            tensors[f"{own}.bias:qs"] = (bias.data * scale / step.flatten()).round().to(torch.int32)
            tensors[f"{own}.bias:d"] = step.flatten() / scale
        elif bias is not None:
            tensors[f"{own}.bias"] = bias.data.half()
    return tensors


def unsigned(tensors: Tensors) -> Tensors:
    """The same weights as unsigned bytes, which makes zero points of 128 explicit."""
    zeros = {
        name[:-2] + "m": torch.zeros_like(tensors[name[:-2] + "d"]).to(torch.int8)
        for name in tensors
        if name.endswith("weight:qs")
    }
    return {
        name: (tensor.int() + 128).to(torch.uint8) if tensor.dtype == torch.int8 else tensor
        for name, tensor in (zeros | tensors).items()
    }


def formula(module: Any, own: Tensors, x: torch.Tensor) -> torch.Tensor:
    """One layer, with its integer sums in f64, where they are exact."""
    is_conv = isinstance(module, torch.nn.Conv2d)
    contract = (
        functools.partial(functional.conv2d, stride=module.stride, padding=module.padding)
        if is_conv
        else functional.linear
    )
    by_channel = (-1, 1, 1) if is_conv else (-1,)
    if "premul_input" in own:
        x = x * own["premul_input"].view(by_channel)
    if "weight" in own:
        y = contract(x, own["weight"])
    else:
        bytes_ = (x * own["q_input:scale"]).round().clamp(-128, 127)
        sums = contract(bytes_.double(), (own["weight:qs"] - own.get("weight:m", 0)).double())
        if "bias:qs" in own:
            sums += own["bias:qs"].view(by_channel)
        y = sums.float() * own["q_input:rscale"] * own["weight:d"].view(by_channel)
    return y + own["bias"].view(by_channel) if "bias" in own else y


def load(unet: Any, tensors: Tensors, forms: Forms = lambda _: set()) -> Any:
    """Makes a network compute what the tensors say."""
    for layer, module in unet.named_modules():
        is_layer = isinstance(module, torch.nn.Conv2d | torch.nn.Linear)
        places = paths(layer, forms(layer) if is_layer else set())
        own = {
            name.rsplit(".", 1)[1]: tensor.float()
            for name, tensor in tensors.items()
            if name.rsplit(".", 1)[0] in places
        }
        if is_layer:
            module.forward = functools.partial(formula, module, own)
        elif own:
            module.load_state_dict(own)
    return unet


def listing(tensors: Tensors, given: Tensors) -> str:
    """As IREE dumps the entry function."""

    def spell(tensor: torch.Tensor) -> str:
        return f"tensor<{'x'.join([*map(str, tensor.shape), ELEMENTS.get(tensor.dtype, 'i32')])}>"

    lines = ["util.func public @main$async() {"]
    lines += [
        f"%{n} = hal.tensor.import %arg{n} : !hal.buffer_view -> {spell(x)}"
        for n, x in enumerate(given.values())
    ]
    lines += [
        f'%{n} = util.global.load @"__auto.{name}" : {spell(x)}'
        for n, (name, x) in enumerate(tensors.items(), 6)
    ]
    return "\n".join([*lines, "}\n"])
