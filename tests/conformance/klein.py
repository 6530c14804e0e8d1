"""FLUX.2-klein with seeded weights, the pictures that diffusers paints with it, and its tensors' other names.

A model is a description's sections. A job is `generate`'s flags, by name.
"""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import diffusers
import seeded
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_flux2_transformer_checkpoint_to_diffusers
from PIL import Image

torch.set_grad_enabled(False)

Json = dict[str, Any]
Tensors = dict[str, torch.Tensor]

ADDED_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", "<think>", "</think>"]
# What Qwen3's template gives for one message of the user's, with thinking turned off.
CHAT_TEMPLATE = (
    "{{ '<|im_start|>user\\n' + messages[0].content + '<|im_end|>\\n<|im_start|>assistant\\n' }}"
    "{{ '<think>\\n\\n</think>\\n\\n' }}"
)

ORIGINAL_PATTERNS = [
    ("^x_embedder", "img_in"),
    ("^context_embedder", "txt_in"),
    (r"^time_guidance_embed\.timestep_embedder\.linear_1", "time_in.in_layer"),
    (r"^time_guidance_embed\.timestep_embedder\.linear_2", "time_in.out_layer"),
    (r"^norm_out\.linear", "final_layer.adaLN_modulation.1"),
    ("^proj_out", "final_layer.linear"),
    (r"^(\w+_modulation\w*)\.linear", r"\1.lin"),
    (r"^single_transformer_blocks(\.\d+)\.attn", r"single_blocks\1"),
    ("to_qkv_mlp_proj", "linear1"),
    (r"to_out\.weight", "linear2.weight"),
    ("^transformer_blocks", "double_blocks"),
    (r"attn\.(add_q_proj|to_add_out|norm_added_.)", r"txt_attn.\1"),
    (r"\.attn\.", ".img_attn."),
    ("to_q|add_q_proj", "qkv"),
    (r"to_out\.0|to_add_out", "proj"),
    (r"norm_(added_)?q\.weight", "norm.query_norm.scale"),
    (r"norm_(added_)?k\.weight", "norm.key_norm.scale"),
    (r"ff\.", "img_mlp."),
    ("ff_context", "txt_mlp"),
    ("linear_in", "0"),
    ("linear_out", "2"),
]
STACKED = {"to_q": ["to_k", "to_v"], "add_q_proj": ["add_k_proj", "add_v_proj"]}


def tokenizer(vocab: dict[str, int], merges: Sequence[tuple[str, ...]], added: list[str]) -> Any:
    """The first added token pads."""
    made = transformers.Qwen2Tokenizer(vocab=vocab | {added[0]: len(vocab)}, merges=list(merges))
    made.add_tokens([transformers.AddedToken(text, normalized=False) for text in added[1:]])
    made.chat_template = CHAT_TEMPLATE
    return made


def parts(model: Json, seed: int) -> Json:
    """A pipeline's components, without its tokenizer."""
    encoder = transformers.Qwen3ForCausalLM(transformers.AutoConfig.for_model(**model["text_encoder"]))
    seeded.fill(encoder.model, seed)
    return {
        "text_encoder": encoder.eval(),
        "transformer": seeded.fill(diffusers.Flux2Transformer2DModel.from_config(model["transformer"]), seed),
        "vae": seeded.autoencoder(model["vae"], seed),
        "scheduler": diffusers.FlowMatchEulerDiscreteScheduler.from_config(model["scheduler"]),
    }


def pipeline(components: Json, is_distilled: bool = True) -> Any:
    made = diffusers.Flux2KleinPipeline(**components, is_distilled=is_distilled)
    made.set_progress_bar_config(disable=True)
    return made


def paint(made: Any, job: Json, folder: Path) -> Any:
    """`folder` has the references."""
    arguments: Json = {"prompt": job["prompt"], "num_inference_steps": job["steps"]}
    if "size" in job:
        arguments["width"], arguments["height"] = map(int, job["size"].split("x"))
    if "references" in job:
        arguments["image"] = [Image.open(folder / name).convert("RGB") for name in job["references"]]
    if "max-tokens" in job:
        arguments["max_sequence_length"] = job["max-tokens"]
    generator = torch.Generator().manual_seed(job.get("seed", 0))
    return made(generator=generator, guidance_scale=job.get("guidance", 1), **arguments).images[0]


def original_name(name: str) -> str:
    for pattern, replacement in ORIGINAL_PATTERNS:
        name = re.sub(pattern, replacement, name)
    return name


def original(transformer: Any) -> Tensors:
    """The transformer's tensors as Black Forest Labs saves them. diffusers' converter checks the names."""
    own = transformer.state_dict()
    tensors = {}
    for name, tensor in own.items():
        layer = name.split(".")[-2]
        if layer in STACKED:
            tensor = torch.cat([tensor, *(own[name.replace(layer, other)] for other in STACKED[layer])])
        elif name == "norm_out.linear.weight":
            tensor = torch.cat(tensor.chunk(2)[::-1])
        elif any(layer in others for others in STACKED.values()):
            continue
        tensors[original_name(name)] = tensor.clone()
    torch.testing.assert_close(convert_flux2_transformer_checkpoint_to_diffusers(dict(tensors)), dict(own))
    return tensors


def load_original(transformer: Any, tensors: Tensors) -> None:
    transformer.load_state_dict(convert_flux2_transformer_checkpoint_to_diffusers(dict(tensors)))


def in_fp8(tensors: Tensors, is_scaled: bool) -> tuple[Tensors, Tensors]:
    """A file whose blocks' matrices are E4M3, as ComfyUI saves one, and the values that it stands for."""
    file, values = dict(tensors), dict(tensors)
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and re.search(r"(blocks|layers)\.", name):
            scale = tensor.abs().max() / 448 if is_scaled else torch.tensor(1.0)
            file[name] = (tensor / scale).to(torch.float8_e4m3fn)
            values[name] = file[name].float() * scale
            if is_scaled:
                file[f"{name}_scale"] = scale
    return file, values


def positions(rows: int, columns: int, text_tokens: int) -> Tensors:
    """The ids that the pipeline gives the transformer, for the picture's tokens and the text's."""
    maker = diffusers.Flux2KleinPipeline
    return {
        "img_ids": maker._prepare_latent_ids(torch.zeros(1, 1, rows, columns)),
        "txt_ids": maker._prepare_text_ids(torch.zeros(1, text_tokens, 1)),
    }


def predict(transformer: Any, given: Tensors, rows: int, columns: int) -> torch.Tensor:
    ids = positions(rows, columns, given["encoder_hidden_states"].shape[1])
    return transformer(**given, **ids).sample
