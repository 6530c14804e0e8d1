"""FLUX.1, Z-Image and SD 3 with seeded weights, diffusers' pictures of them, and their tensors' other names.

A model is a description's sections. A job is `generate`'s flags, by name.
"""

import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import pipelines
import seeded
import torch
import transformers
from diffusers.loaders import single_file_utils
from PIL import Image

torch.set_grad_enabled(False)

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]

# What Qwen3's template gives for one message of the user's, with thinking left on.
CHAT_TEMPLATE = "{{ '<|im_start|>user\\n' + messages[0].content + '<|im_end|>\\n<|im_start|>assistant\\n' }}"


class Family(NamedTuple):
    # What the names of its pipelines' classes start with.
    stem: str
    converter: str
    # From diffusers' names to the makers'.
    patterns: list[tuple[str, str]]


FAMILIES = {
    "FluxTransformer2DModel": Family(
        "Flux",
        "convert_flux_transformer_checkpoint_to_diffusers",
        [
            ("^x_embedder", "img_in"),
            ("^context_embedder", "txt_in"),
            (r"time_text_embed\.(time|guidance)\w+", r"\1_in"),
            (r"time_text_embed\.text_embedder", "vector_in"),
            ("linear_1", "in_layer"),
            ("linear_2", "out_layer"),
            (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
            ("^proj_out", "final_layer.linear"),
            (r"^single_transformer_(blocks\.\d+)\.(attn\.to_.|proj_mlp)", r"single_\1.linear1"),
            (r"^single_transformer_(blocks\.\d+)(\.attn)?", r"single_\1"),
            ("proj_out", "linear2"),
            (r"norm\.linear", "modulation.lin"),
            ("^transformer_blocks", "double_blocks"),
            (r"norm1\.linear", "img_mod.lin"),
            (r"norm1_context\.linear", "txt_mod.lin"),
            (r"\.attn\.(?=\w*add)", ".txt_attn."),
            (r"\.attn\.", ".img_attn."),
            (r"to_out\.0|to_add_out", "proj"),
            ("to_[qkv]|add_._proj", "qkv"),
            (r"norm_(added_)?q\.weight", "norm.query_norm.scale"),
            (r"norm_(added_)?k\.weight", "norm.key_norm.scale"),
            (r"ff\.net\.(\d)(\.proj)?", r"img_mlp.\1"),
            (r"ff_context\.net\.(\d)(\.proj)?", r"txt_mlp.\1"),
        ],
    ),
    "ZImageTransformer2DModel": Family(
        "ZImage",
        "convert_z_image_transformer_checkpoint_to_diffusers",
        [
            (r"^all_(\w+)\.2-1", r"\1"),
            (r"to_out\.0", "out"),
            ("to_[qkv]", "qkv"),
            ("norm_([qk])", r"\1_norm"),
        ],
    ),
    "SD3Transformer2DModel": Family(
        "StableDiffusion3",
        "convert_sd3_transformer_checkpoint_to_diffusers",
        [
            (r"^pos_embed\.proj", "x_embedder.proj"),
            (r"^pos_embed\.pos_embed", "pos_embed"),
            (r"time_text_embed\.timestep_embedder", "t_embedder"),
            (r"time_text_embed\.text_embedder", "y_embedder"),
            ("linear_1", "mlp.0"),
            ("linear_2", "mlp.2"),
            (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
            ("^proj_out", "final_layer.linear"),
            (r"^transformer_blocks\.(\d+)(?=.*(add|context))", r"joint_blocks.\1.context_block"),
            (r"^transformer_blocks\.(\d+)", r"joint_blocks.\1.x_block"),
            (r"norm1(_context)?\.linear", "adaLN_modulation.1"),
            (r"to_out\.0|to_add_out", "proj"),
            ("to_[qkv]|add_._proj", "qkv"),
            ("norm_(added_)?([qk])", r"ln_\2"),
            (r"ff(_context)?\.net\.0\.proj", "mlp.fc1"),
            (r"ff(_context)?\.net\.2", "mlp.fc2"),
        ],
    ),
}


def family_of(transformer: Any) -> Family:
    return FAMILIES[type(transformer).__name__]


def transformer(config: Json, seed: int) -> Any:
    made = seeded.fill(getattr(diffusers, config["_class_name"]).from_config(config), seed)
    if "pos_embed_max_size" in config:
        # diffc reads the table without its first axis, and a seeded tensor depends on its shape.
        table = made.pos_embed.pos_embed[0]
        table.copy_(seeded.weight(seed, "pos_embed.pos_embed", tuple(table.shape)))
    return made


def encoder(config: Json, seed: int) -> Any:
    settings = transformers.AutoConfig.for_model(**config)
    if config["model_type"] == "t5":
        made = seeded.fill(transformers.T5EncoderModel(settings), seed)
        # The table has two names, and was last filled under the other.
        made.shared.weight.copy_(seeded.weight(seed, "shared.weight", tuple(made.shared.weight.shape)))
        return made
    if config["model_type"] == "qwen3":
        return seeded.fill(transformers.Qwen3Model(settings), seed)
    projects = "projection_dim" in config
    network = transformers.CLIPTextModelWithProjection if projects else transformers.CLIPTextModel
    return seeded.fill(network(settings), seed)


def parts(model: Json, seed: int, tokenizers: Json) -> Json:
    """A pipeline's components. `tokenizers` has Qwen's and T5's, by their encoders' `model_type`."""
    made = {
        "transformer": transformer(model["transformer"], seed),
        "vae": seeded.autoencoder(model["vae"], seed),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler.from_config(model["scheduler"]),
    }
    if "pos_embed_max_size" in model["transformer"]:
        made |= {"text_encoder_3": None, "tokenizer_3": None}
    for suffix in ["", "_2", "_3"]:
        if config := model.get(f"text_encoder{suffix}"):
            made[f"text_encoder{suffix}"] = encoder(config, seed)
            own = tokenizers.get(config["model_type"])
            made[f"tokenizer{suffix}"] = own or pipelines.tokenizer("!" if suffix else "<|endoftext|>")
    return made


def pipeline(components: Json, kind: str = "") -> Any:
    made = getattr(diffusers, f"{family_of(components['transformer']).stem}{kind}Pipeline")(**components)
    made.set_progress_bar_config(disable=True)
    return made


def paint(components: Json, job: Json, folder: Path) -> Any:
    """`folder` has the pictures of an edit."""
    width, height = map(int, job["size"].split("x"))
    arguments = {
        "prompt": job["prompt"],
        "width": width,
        "height": height,
        "num_inference_steps": job["steps"],
        "guidance_scale": job["guidance"],
        "generator": torch.Generator().manual_seed(job.get("seed", 0)),
    }
    for flag, name in [
        ("negative", "negative_prompt"),
        ("strength", "strength"),
        ("max-tokens", "max_sequence_length"),
    ]:
        if flag in job:
            arguments[name] = job[flag]
    kind = ""
    for flag, name, own_kind in [("image", "image", "Img2Img"), ("mask", "mask_image", "Inpaint")]:
        if flag in job:
            arguments[name], kind = Image.open(folder / job[flag]), own_kind
    return pipeline(components, kind)(**arguments).images[0]


def step_inputs(model: Any, rows: int, columns: int, text_tokens: int) -> Tensors:
    """A transformer's arguments, for so many rows and columns of tokens."""
    config, stem = model.config, family_of(model).stem

    def values(name: str, *shape: int) -> Tensors:
        return {name: seeded.uniform(0, name, (1, *shape))}

    latents = (config.in_channels, 2 * rows, 2 * columns)
    if stem == "ZImage":
        return (
            values("x", *latents)
            | values("cap_feats", text_tokens, config.cap_feat_dim)
            | {"t": torch.tensor([0.3])}
        )
    given = values("encoder_hidden_states", text_tokens, config.joint_attention_dim)
    given |= values("pooled_projections", config.pooled_projection_dim)
    if stem != "Flux":
        return given | values("hidden_states", *latents) | {"timestep": torch.tensor([700.0])}
    given |= values("hidden_states", rows * columns, config.in_channels) | {"timestep": torch.tensor([0.7])}
    return given | ({"guidance": torch.tensor([3.5])} if config.guidance_embeds else {})


def step(model: Any, rows: int, columns: int, text_tokens: int) -> Tensors:
    """Those, and the prediction."""
    given, stem = step_inputs(model, rows, columns, text_tokens), family_of(model).stem
    if stem == "ZImage":
        [prediction] = model(list(given["x"].unsqueeze(2)), given["t"], list(given["cap_feats"])).sample
        return given | {"out_sample": prediction.squeeze(1)[None].contiguous()}
    ids = {}
    if stem == "Flux":
        of_picture = diffusers.FluxPipeline._prepare_latent_image_ids(1, rows, columns, "cpu", torch.float32)
        ids = {"img_ids": of_picture, "txt_ids": torch.zeros(text_tokens, 3)}
    return given | {"out_sample": model(**given, **ids).sample.contiguous()}


def converter(model: Any) -> Callable[[Tensors], Tensors]:
    """diffusers' own, from the makers' names. FLUX.1's has the published width written into it."""
    name = family_of(model).converter
    source = inspect.getsource(getattr(single_file_utils, name))
    scope = dict(vars(single_file_utils))
    exec(source.replace("inner_dim = 3072", f"inner_dim = {getattr(model, 'inner_dim', 0)}"), scope)
    return lambda tensors: dict(scope[name](dict(tensors)))


def original(model: Any) -> Tensors:
    """A transformer's tensors as its makers save them. diffusers' converter checks the result."""
    own, family = model.state_dict(), family_of(model)
    stacks: dict[str, list[torch.Tensor]] = {}
    # The queries come first in a stack, then the keys, the values, and any MLP.
    marks = [r"to_q\.|add_q_", r"to_k\.|add_k_", r"to_v\.|add_v_", ""]
    for name in sorted(own, key=lambda name: [bool(re.search(mark, name)) for mark in marks].index(True)):
        tensor, layer = own[name], name.rsplit(".", 1)[0]
        if (
            re.search(r"norm(_out|1_context)\.linear", name)
            and len(tensor) == 2 * own[f"{layer}.weight"].shape[1]
        ):
            tensor = torch.cat(tensor.chunk(2)[::-1])
        renamed = name
        for pattern, replacement in family.patterns:
            renamed = re.sub(pattern, replacement, renamed)
        stacks.setdefault(renamed, []).append(tensor)
    tensors = {name: torch.cat(stack) for name, stack in stacks.items()}
    torch.testing.assert_close(converter(model)(tensors), dict(own))
    return tensors


def load_original(model: Any, tensors: Tensors) -> None:
    model.load_state_dict(converter(model)(tensors))


def add_lora(model: Any, spelling: str) -> Tensors:
    """Changes every linear layer of a transformer, and gives that change as a LoRA in one spelling."""
    generator = torch.Generator().manual_seed(1)
    tensors = dict(model.state_dict()) if spelling == "diffusers" else original(model)
    file: Tensors = {}
    for name, tensor in tensors.items():
        if tensor.ndim != 2 or not name.endswith(".weight"):
            continue
        layer = name.removesuffix(".weight")
        down = torch.randn(1, tensor.shape[1], generator=generator) / tensor.shape[1] ** 0.5
        up = 0.3 * torch.randn(tensor.shape[0], 1, generator=generator)
        if spelling == "kohya":
            layer = "lora_unet_" + layer.replace(".", "_")
            file |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": 2 * up}
            file[f"{layer}.alpha"] = torch.tensor(0.5)
        else:
            layer = ("transformer." if spelling == "diffusers" else "diffusion_model.") + layer
            file |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
        tensors[name] = tensor + up @ down
    model.load_state_dict(tensors if spelling == "diffusers" else converter(model)(tensors))
    return file
