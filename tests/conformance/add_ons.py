"""Adapters and textual inversions, as PEFT, LyCORIS, A1111 and diffusers save them.

Each function writes a file, and changes a pipeline's components as that file's own library would.
"""

import json
from pathlib import Path
from typing import Any

import lycoris
import peft
import pipelines
import torch
from safetensors.torch import save_file

Json = dict[str, Any]

LAYERS = [
    "down_blocks.0.attentions.0.transformer_blocks.0.attn2.to_v",
    "down_blocks.0.attentions.0.proj_out",
    "up_blocks.1.resnets.0.conv1",
]
PEFT = {
    "peft-dora": lambda: peft.LoraConfig(r=2, lora_alpha=3, target_modules=LAYERS, use_dora=True),
    "peft-loha": lambda: peft.LoHaConfig(r=2, alpha=3, target_modules=LAYERS, use_effective_conv2d=True),
    "peft-lokr": lambda: peft.LoKrConfig(r=4, alpha=6, target_modules=LAYERS),
}
LYCORIS: dict[str, Json] = {
    "locon-dora": {"algo": "lora", "use_tucker": True, "dora_wd": True, "wd_on_output": True},
    "loha-dora-columns": {"algo": "loha", "dora_wd": True, "wd_on_output": False},
    "lokr-tucker": {"algo": "lokr", "use_tucker": True},
    "lokr-whole": {"algo": "lokr", "full_matrix": True},
}


def make_loud(parameters: Any) -> None:
    """A new adapter changes nothing."""
    for name, parameter in parameters:
        if "magnitude" in name or "dora_scale" in name:
            parameter.mul_(0.7 + 0.6 * torch.rand_like(parameter))
        else:
            parameter.normal_(std=0.3)


def adapter(parts: Json, path: Path, weight: float) -> None:
    torch.manual_seed(0)
    unet = parts["unet"]
    if path.name in PEFT:
        config = PEFT[path.name]()
        peft.inject_adapter_in_model(config, unet)
        make_loud((name, tensor) for name, tensor in unet.named_parameters() if ".default" in name)
        layers = peft.get_peft_model_state_dict(unet)
        path.mkdir(exist_ok=True)
        save_file(
            {f"base_model.model.{name}": layers[name] for name in layers}, path / "adapter_model.safetensors"
        )
        settings = {key: getattr(config, key) for key in ("r", "alpha", "lora_alpha") if hasattr(config, key)}
        (path / "adapter_config.json").write_text(json.dumps(settings) + "\n")
        for layer in LAYERS:
            unet.get_submodule(layer).scale_layer(weight)
        return

    lycoris.LycorisNetwork.apply_preset({"target_module": [], "target_name": LAYERS, "enable_conv": True})
    network = lycoris.create_lycoris(unet, 1.0, 2, 3, conv_dim=2, conv_alpha=3, **LYCORIS[path.stem])
    network.apply_to()
    make_loud(network.named_parameters())
    save_file({name: tensor.contiguous() for name, tensor in network.state_dict().items()}, path)
    if path.stem != "locon-dora":
        # LyCORIS's merging scales a LoHa or a LoKr twice, so these stay as they are in training.
        network.set_multiplier(weight)
        return
    network.restore()
    before = {layer: unet.get_submodule(layer).weight.clone() for layer in LAYERS}
    network.merge_to(1.0)
    # This is ComfyUI's strength for a DoRA.
    for layer, matrix in before.items():
        unet.get_submodule(layer).weight.lerp_(matrix, 1 - weight)


def inversion(parts: Json, path: Path) -> None:
    torch.manual_seed(0)
    is_xl = "text_encoder_2" in parts
    suffixes = {"clip_l": "", "clip_g": "_2"} if is_xl else {"emb_params": ""}
    vectors = {
        name: torch.randn(3, parts[f"text_encoder{end}"].config.hidden_size) for name, end in suffixes.items()
    }
    token = path.stem.lower()
    if path.suffix == ".pt":
        trained = torch.nn.ParameterDict({"*": torch.nn.Parameter(vectors["emb_params"])})
        saved = {
            "string_to_token": {"*": torch.tensor(265)},
            "string_to_param": dict(trained),
            "name": token,
            "step": 9,
        }
        torch.save(saved, path)
    elif path.stem == "learned_embeds":
        token = "<cat-toy>"
        vectors["emb_params"] = vectors["emb_params"][0]
        torch.save({token: vectors["emb_params"]}, path)
    else:
        save_file(vectors, path)

    made = pipelines.pipeline(parts, {"_class_name": "DDIMScheduler"})
    for name, end in suffixes.items():
        encoder, tokenizer = parts[f"text_encoder{end}"], parts[f"tokenizer{end}"]
        made.load_textual_inversion({token: vectors[name]}, text_encoder=encoder, tokenizer=tokenizer)
