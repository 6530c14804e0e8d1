"""Writes the FLUX.2-klein files and values that `cargo test` compares with.

Run it through `tests/conformance/run references`.
"""

import json
import random
from collections.abc import Iterator
from typing import Any

import gguf
import ggufs
import klein
import numpy as np
import seeded
import tokenizers
import torch
from make_references import REFERENCES, ROOT
from make_sd_references import SEED, TEXTS
from PIL import Image
from safetensors.torch import save_file

FOLDER = REFERENCES / "klein"
CASES = json.loads((FOLDER / "cases.json").read_text())

FRAGMENTS = [
    *["a", "red", " kite", "The", "user", "assistant", "it's", "WE'LL", "'\u017f", "'Re", "1", "2048"],
    *["½", "٣", " ", "  ", "     ", "\n", "\n\n", "\r\n", "\t", "\u00a0", "\u3000", "\u2028", "\x85"],
    *["\ufeff", "\x1f", "é", "e\u0301", "\u0301", "Å", "\u212b", "ß", "İ", "ǅ", "ﬁ", "東京", "の", "서울"],
    *["\u1100\u1161", "москва", "مرحبا", "नमस्ते", "สวัสดี", "🪁", "👩\u200d👧", "🇯🇵", "❤\ufe0f", ".", ","],
    *["!?", "...", "#", "(", "'", "\\", "<think>", "<|im_end|>", "<|", "<think", "|>"],
]


def texts(count: int, more_fragments: list[str]) -> Iterator[str]:
    rng = random.Random(0)
    yield from TEXTS
    for _ in range(count):
        pools = [FRAGMENTS, more_fragments or FRAGMENTS]
        yield "".join(rng.choice(rng.choice(pools)) for _ in range(rng.randrange(1, 14)))


def small_tokenizer() -> Any:
    """Qwen's own vocabulary is not in the repository, so this one is trained on the tests' texts."""
    trained = klein.tokenizer({}, [], klein.ADDED_TOKENS).backend_tokenizer
    fresh = tokenizers.Tokenizer(tokenizers.models.BPE())
    fresh.normalizer, fresh.pre_tokenizer = trained.normalizer, trained.pre_tokenizer
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False)
    fresh.train_from_iterator(texts(400, []), trainer)
    model = json.loads(fresh.to_str())["model"]
    return klein.tokenizer(model["vocab"], [tuple(pair) for pair in model["merges"]], klein.ADDED_TOKENS)


def write_vectors(tokenizer: Any, samples: Iterator[str], path: Any) -> None:
    lines = ",\n".join(
        json.dumps({"text": text, "ids": tokenizer.encode(text, add_special_tokens=False)})
        for text in samples
    )
    path.write_text(f"[\n{lines}\n]\n")


def write_lora(made: Any, spelling: str) -> None:
    """Writes a LoRA of every kind of layer in one spelling, and applies it to the pipeline."""
    generator = torch.Generator().manual_seed(1)
    is_own = spelling == "diffusers"
    tensors = made.transformer.state_dict() if is_own else klein.original(made.transformer)
    file: klein.Tensors = {}
    for name, tensor in tensors.items():
        # diffusers reads only the blocks' layers from kohya's files.
        if (
            tensor.ndim < 2
            or ".1." in name.replace("adaLN_modulation.1", "")
            or (spelling == "kohya" and "blocks" not in name)
        ):
            continue
        layer = name.removesuffix(".weight")
        down = torch.randn(2, tensor.shape[1], generator=generator) / tensor.shape[1] ** 0.5
        up = 0.3 * torch.randn(tensor.shape[0], 2, generator=generator)
        if spelling == "kohya":
            layer = "lora_unet_" + layer.replace(".", "_")
            file |= {f"{layer}.lora_down.weight": down, f"{layer}.lora_up.weight": up}
            file[f"{layer}.alpha"] = torch.tensor(1.0)
        else:
            layer = ("transformer." if is_own else "diffusion_model.") + layer
            file |= {f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}
    save_file(file, FOLDER / f"lora-{spelling}.safetensors")
    if spelling != "original":
        made.load_lora_weights(FOLDER / f"lora-{spelling}.safetensors")
        return
    # diffusers swaps the halves of the last modulation in a checkpoint, but not in a LoRA. So this LoRA is
    # added to the checkpoint that it was made for.
    for name, tensor in tensors.items():
        layer = "diffusion_model." + name.removesuffix(".weight")
        if f"{layer}.lora_A.weight" in file:
            tensor += file[f"{layer}.lora_B.weight"] @ file[f"{layer}.lora_A.weight"]
    klein.load_original(made.transformer, tensors)


def write_block_vectors() -> None:
    """Two blocks of each type, and their values."""
    rng = np.random.default_rng(0)
    lines = []
    for kind in [*ggufs.SHORT_TYPES, *ggufs.LONG_TYPES]:
        shape = (2, gguf.GGML_QUANT_SIZES[kind][0])
        if kind in ggufs.LONG_TYPES:
            blocks = ggufs.random_blocks(kind, shape, rng)
        else:
            blocks = gguf.quantize(rng.normal(size=shape).astype(np.float32), kind)
        values = gguf.dequantize(blocks, kind).astype("<f4")
        lines.append(f"{kind.name.lower()} {blocks.tobytes().hex()} {values.tobytes().hex()}\n")
    (ROOT / "ir" / "tests" / "blocks.txt").write_text("".join(lines))


def write_fuzzers_sample() -> None:
    """A whole language model, small enough that most of its file is the header."""
    sizes = {
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "vocab_size": 8,
        "head_dim": 4,
    }
    model = CASES["model"] | {"text_encoder": CASES["model"]["text_encoder"] | sizes}
    encoder = klein.parts(model, SEED)["text_encoder"].model
    tokenizer = klein.tokenizer({"a": 0, "Ġ": 1, "Ġa": 2}, [("Ġ", "a")], klein.ADDED_TOKENS)
    ggufs.write_qwen3(FOLDER / "small.gguf", encoder, tokenizer, ggufs.in_turn())


def write_stages(made: Any) -> None:
    """The encoder's and the transformer's tensors, for a short row and 4 rows of 6 tokens."""
    prompt = made.tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    ids = made.tokenizer(prompt, padding="max_length", max_length=24, return_tensors="pt").input_ids
    assert ids[0, -1] == made.tokenizer.pad_token_id
    states = made.encode_prompt("a", max_sequence_length=24)[0].contiguous()
    save_file({"input_ids": ids, "hidden_states": states}, FOLDER / "text_encoder.safetensors")
    given = {
        "hidden_states": seeded.uniform(0, "latents", (1, 24, 16)),
        "encoder_hidden_states": states,
        "timestep": torch.tensor([0.7]),
    }
    given["out_sample"] = klein.predict(made.transformer, given, 4, 6)
    save_file(given, FOLDER / "transformer.safetensors")


def main() -> None:
    write_block_vectors()
    write_fuzzers_sample()
    tokenizer = small_tokenizer()
    (FOLDER / "tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str() + "\n")
    write_vectors(tokenizer, texts(150, []), FOLDER / "tokens.json")
    photograph = Image.open(REFERENCES / "real-ddpm-ddim.png")
    # Neither is a whole number of tokens, so both are cropped.
    photograph.resize((75, 66)).save(FOLDER / "wide.png")
    photograph.rotate(90).resize((64, 70)).save(FOLDER / "tall.png")

    def fresh(is_distilled: bool = True) -> Any:
        return klein.pipeline(klein.parts(CASES["model"], SEED) | {"tokenizer": tokenizer}, is_distilled)

    def save(made: Any, name: str, job: str = "distilled") -> None:
        klein.paint(made, CASES["jobs"][job], FOLDER).save(FOLDER / f"{name}.png")

    write_stages(fresh())
    for name, job in CASES["jobs"].items():
        save(fresh("guidance" not in job), name, name)
    for spelling in ["diffusers", "original", "kohya"]:
        made = fresh()
        write_lora(made, spelling)
        save(made, f"lora-{spelling}")

    made = fresh()
    file, values = klein.in_fp8(
        {name: own.bfloat16().float() for name, own in klein.original(made.transformer).items()}, True
    )
    narrow = {
        name: own.bfloat16() if own.dtype == torch.float32 and own.ndim else own for name, own in file.items()
    }
    save_file(
        {f"model.diffusion_model.{name}": own for name, own in narrow.items()}, FOLDER / "fp8.safetensors"
    )
    klein.load_original(made.transformer, values)
    save(made, "fp8")

    made = fresh()
    values = ggufs.write_transformer(
        FOLDER / "transformer.gguf", klein.original(made.transformer), ggufs.in_turn()
    )
    klein.load_original(made.transformer, values)
    encoder = made.text_encoder.model
    encoder.load_state_dict(ggufs.write_qwen3(FOLDER / "qwen3.gguf", encoder, tokenizer, ggufs.in_turn()))
    halves = {name: own.half() for name, own in made.vae.state_dict().items() if own.is_floating_point()}
    decoder = {name: own for name, own in halves.items() if not name.startswith(("encoder.", "quant_conv."))}
    save_file(decoder, FOLDER / "decoder.safetensors")
    made.vae.load_state_dict(halves, strict=False)
    save(made, "gguf")


if __name__ == "__main__":
    main()
