"""Stable Diffusion's pipelines with seeded weights, and the pictures that diffusers paints with them.

A model is a description's sections. A job is `generate`'s flags, by name.
"""

import functools
import gzip
import importlib.metadata
import math
from typing import Any

import diffusers
import seeded
import torch
import transformers
import weighted
from diffusers.utils import logging
from PIL import Image
from transformers.convert_slow_tokenizer import bytes_to_unicode

logging.set_verbosity_error()
torch.set_grad_enabled(False)

Json = dict[str, Any]

SAMPLERS = {
    "ddpm": "DDPMScheduler",
    "ddim": "DDIMScheduler",
    "pndm": "PNDMScheduler",
    "euler": "EulerDiscreteScheduler",
    "euler-a": "EulerAncestralDiscreteScheduler",
    "dpm++2m": "DPMSolverMultistepScheduler",
    "dpm++2m-karras": "DPMSolverMultistepScheduler",
    "dpm++2m-sde": "DPMSolverMultistepScheduler",
    "unipc": "UniPCMultistepScheduler",
    "deis": "DEISMultistepScheduler",
    "heun": "HeunDiscreteScheduler",
    "lms": "LMSDiscreteScheduler",
    "lcm": "LCMScheduler",
    "tcd": "TCDScheduler",
}
SAMPLER_SETTINGS: dict[str | None, Json] = {
    "dpm++2m-karras": {"use_karras_sigmas": True},
    "dpm++2m-sde": {"algorithm_type": "sde-dpmsolver++"},
}
SIGMAS = ["karras", "exponential", "beta"]


@functools.cache
def clip_vocabulary() -> tuple[dict[str, int], list[tuple[str, ...]]]:
    """Read from OpenCLIP's own file, and not from the table that diffc carries."""
    file = importlib.metadata.distribution("open_clip_torch").locate_file(
        "open_clip/bpe_simple_vocab_16e6.txt.gz"
    )
    with gzip.open(str(file), "rt", encoding="utf-8") as lines:
        merges = [tuple(line.split()) for line in lines][1:48_895]
    symbols = list(bytes_to_unicode().values())
    tokens = [*symbols, *(f"{symbol}</w>" for symbol in symbols), *map("".join, merges)]
    return {token: index for index, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}, merges


def tokenizer(pad: str) -> Any:
    vocab, merges = clip_vocabulary()
    return transformers.CLIPTokenizer(vocab=vocab, merges=merges, pad_token=pad, model_max_length=77)


def parts(model: Json, seed: int) -> Json:
    """A pipeline's components, without its scheduler."""
    made = {
        "unet": seeded.fill(diffusers.UNet2DConditionModel.from_config(model["unet"]), seed),
        "vae": seeded.autoencoder(model["vae"], seed),
    }
    is_xl = "text_encoder_2" in model
    for suffix, network in [
        ("", transformers.CLIPTextModel),
        ("_2", transformers.CLIPTextModelWithProjection),
    ]:
        if config := model.get(f"text_encoder{suffix}"):
            is_open_clip = bool(suffix) or (not is_xl and model["unet"].get("use_linear_projection", False))
            made[f"text_encoder{suffix}"] = seeded.fill(network(transformers.CLIPTextConfig(**config)), seed)
            made[f"tokenizer{suffix}"] = tokenizer("!" if is_open_clip else "<|endoftext|>")
    if is_xl:
        refiner = {} if "text_encoder" in model else {"requires_aesthetics_score": True}
        return {"text_encoder": None, "tokenizer": None} | refiner | made
    return made | {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


def pipeline(components: Json, scheduler: Json, job: Json | None = None, kind: str = "") -> Any:
    """The scheduler goes through the constructor, which in SD 1 and 2 overwrites some of its settings."""
    job = job or {}
    sampler = job.get("sampler")
    settings = scheduler | SAMPLER_SETTINGS.get(sampler, {})
    if "spacing" in job:
        settings["timestep_spacing"] = job["spacing"]
    if "sigmas" in job:
        settings |= {f"use_{name}_sigmas": name == job["sigmas"] for name in SIGMAS}
    if "prediction" in job:
        settings["prediction_type"] = job["prediction"]
    built = getattr(diffusers, SAMPLERS[sampler] if sampler else scheduler["_class_name"]).from_config(
        settings
    )

    family = "StableDiffusionXL" if "text_encoder_2" in components else "StableDiffusion"
    if kind == "Inpaint" and components["unet"].config.in_channels == 4:
        # Such a model is loaded to paint from text, and then given a mask.
        built = getattr(diffusers, f"{family}Pipeline")(**components, scheduler=built).scheduler
    made = getattr(diffusers, job.get("pipeline", f"{family}{kind}Pipeline"))(**components, scheduler=built)
    made.set_progress_bar_config(disable=True)
    return made


def token_ids(tokenizer: Any, prompt: str) -> list[int]:
    return list(tokenizer(prompt, add_special_tokens=False, verbose=False).input_ids)


def chunks(tokenizer: Any, prompt: str, count: int) -> torch.Tensor:
    """A prompt's ids as `count` rows. Each has the start, up to 75 ids, the end, and padding."""
    ids = token_ids(tokenizer, prompt)
    rows = []
    for index in range(count):
        row = [tokenizer.bos_token_id, *ids[75 * index : 75 * (index + 1)], tokenizer.eos_token_id]
        rows.append(row + [tokenizer.pad_token_id] * (77 - len(row)))
    return torch.tensor(rows)


def chunked(made: Any, prompt: str, negative: str | None, count: int) -> Json:
    """A pipeline's arguments for a prompt and a negative prompt that are encoded 75 tokens at a time."""
    arguments = {}
    for prefix, text in [("", prompt), ("negative_", negative)]:
        if not hasattr(made, "text_encoder_2"):
            states = made.text_encoder(chunks(made.tokenizer, text or "", count))[0]
        elif text is None:
            # SDXL's pipeline makes the zeros of an absent negative prompt itself.
            continue
        else:
            first = made.text_encoder(chunks(made.tokenizer, text, count), output_hidden_states=True)
            second = made.text_encoder_2(chunks(made.tokenizer_2, text, count), output_hidden_states=True)
            states = torch.cat([first.hidden_states[-2], second.hidden_states[-2]], dim=-1)
            arguments[f"{prefix}pooled_prompt_embeds"] = second.text_embeds[:1]
        arguments[f"{prefix}prompt_embeds"] = states.flatten(0, 1)[None]
    return arguments


def paint(components: Json, scheduler: Json, job: Json) -> Any:
    """`image` and `mask` are paths."""
    kind = "Inpaint" if "mask" in job else "Img2Img" if "image" in job else ""
    made = pipeline(components, scheduler, job, kind)
    arguments: Json = {"prompt": job["prompt"], "negative_prompt": job.get("negative")}
    longest = max(
        len(token_ids(made.tokenizer or made.tokenizer_2, text or "")) for text in arguments.values()
    )
    if "prompt-syntax" in job:
        arguments = weighted.arguments(made, job)
    elif "clip-skip" in job:
        # diffusers counts the layers that it leaves out beyond the usual, and only for the prompt itself.
        skipped = job["clip-skip"] - (2 if "text_encoder_2" in components else 1)
        names = {0: "prompt_embeds"} | ({2: "pooled_prompt_embeds"} if "text_encoder_2" in components else {})
        # diffusers looks for the final norm where transformers had it before its version 5.
        vars(made.text_encoder)["text_model"] = made.text_encoder
        arguments = {}
        for prefix, text in [("", job["prompt"]), ("negative_", job["negative"])]:
            states = made.encode_prompt(
                prompt=text,
                device="cpu",
                num_images_per_prompt=1,
                do_classifier_free_guidance=False,
                clip_skip=skipped,
            )
            arguments |= {prefix + name: states[index] for index, name in names.items()}
    elif longest > 75:
        arguments = chunked(made, job["prompt"], job.get("negative"), math.ceil(longest / 75))
    width, height = map(int, job["size"].split("x"))
    if kind != "Img2Img":
        arguments |= {"width": width, "height": height}
    if kind:
        image = Image.open(job["image"]).convert("RGB").resize((width, height), Image.Resampling.LANCZOS)
        arguments |= {"image": image, "strength": job.get("strength", 1.0 if "mask" in job else 0.8)}
    if "mask" in job:
        arguments["mask_image"] = Image.open(job["mask"])
    generator = torch.Generator().manual_seed(job.get("seed", 0))
    for flag, name in [("steps", "num_inference_steps"), ("guidance", "guidance_scale")]:
        if flag in job:
            arguments[name] = job[flag]
    return made(generator=generator, **arguments).images[0]


def text_stage(components: Json, stage: str, prompt: str) -> dict[str, torch.Tensor]:
    """A text encoder's input and outputs, under the stage's names."""
    ids = components[stage.replace("text_encoder", "tokenizer")](
        prompt, padding="max_length", return_tensors="pt"
    ).input_ids
    result = components[stage](ids, output_hidden_states=True)
    tensors = {
        "input_ids": ids,
        "hidden_states": result.hidden_states[-2] if "text_encoder_2" in components else result[0],
    }
    return tensors | ({"text_embeds": result.text_embeds} if stage == "text_encoder_2" else {})


def unet_stage(unet: Any, latent: tuple[int, int], tokens: int) -> dict[str, torch.Tensor]:
    """One step's inputs and output, under the stage's names."""
    config, added = unet.config, {}
    if config.addition_embed_type:
        pooled = config.projection_class_embeddings_input_dim - 6 * config.addition_time_embed_dim
        time_ids = torch.tensor([[1024.0, 768, 16, 0, 512, 384]])
        added = {"text_embeds": seeded.uniform(0, "pooled", (1, pooled)), "time_ids": time_ids}
    inputs = {
        "sample": 2 * seeded.uniform(0, "sample", (1, config.in_channels, *latent)),
        "timestep": torch.tensor([681]),
        "encoder_hidden_states": 2 * seeded.uniform(0, "context", (1, tokens, config.cross_attention_dim)),
    }
    return inputs | added | {"out_sample": unet(**inputs, added_cond_kwargs=added).sample.contiguous()}
