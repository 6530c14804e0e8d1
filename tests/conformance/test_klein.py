"""FLUX.2-klein and its encoder: saved folders, Qwen's own vocabulary, real weights, and the real widths."""

import importlib.metadata
import json
import random

import diffusers
import klein
import pytest
import seeded
import torch
import transformers
from conftest import EXACT, check_ids, psnr
from make_klein_references import CASES, FOLDER, small_tokenizer, texts, write_vectors
from make_references import ROOT
from safetensors.torch import save_file
from transformers.convert_slow_tokenizer import TikTokenConverter

REAL_ENCODER = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_TRANSFORMER = json.loads((ROOT / "examples" / "flux2-klein-4b.json").read_text())["transformer"]


def generate(diffc, job, *model):
    flags = [f"--{name}={value}" for name, value in job.items() if name != "references"]
    flags += [f"--reference={FOLDER / name}" for name in job.get("references", [])]
    diffc("generate", *model, *flags, "-o", "out.png", *EXACT)


def random_model(choose):
    head_width, width = choose([8, 24, 64]), choose([20, 48])
    encoder = {
        "hidden_size": width,
        "intermediate_size": choose([12, 50]),
        "num_attention_heads": choose([2, 6]),
        "num_key_value_heads": choose([1, 2]),
        "head_dim": choose([6, 32]),
        "tie_word_embeddings": choose([False, True]),
    }
    transformer = {
        "num_layers": choose([1, 3]),
        "num_single_layers": choose([1, 2]),
        "attention_head_dim": head_width,
        "num_attention_heads": choose([1, 3]),
        "joint_attention_dim": 3 * width,
        "mlp_ratio": choose([1.5, 3]),
        "axes_dims_rope": [2, head_width // 2 - 2, head_width // 2 - 2, 2],
    }
    model = CASES["model"]
    return model | {
        "text_encoder": model["text_encoder"] | encoder,
        "transformer": model["transformer"] | transformer,
    }


@pytest.mark.parametrize("seed", range(4))
def test_saved_pipelines_of_random_shapes(diffc, tmp_path, seed):
    choose = random.Random(seed).choice
    components = klein.parts(random_model(choose), seed) | {"tokenizer": small_tokenizer()}
    made = klein.pipeline(components, is_distilled=seed < 2)
    # The published folders are bf16, and their encoder is in shards.
    made.to(torch.bfloat16).save_pretrained(tmp_path / "model", max_shard_size="200KB")
    made.to(torch.float32)
    # Rounding the model also rounded its frequencies, which no file holds.
    rotary = made.text_encoder.model.rotary_emb
    made.text_encoder.model.rotary_emb = type(rotary)(made.text_encoder.config)

    job = {
        "prompt": "Un café à 東京",
        "size": choose(["20x28", "36x12"]),
        "steps": choose([1, 5]),
        "seed": seed,
    }
    if seed >= 2:
        job["guidance"] = 2.5
    if seed % 2:
        job["references"] = ["wide.png", "tall.png"]
    generate(diffc, job, "model")
    assert psnr(tmp_path / "out.png", klein.paint(made, job, FOLDER)) > 45


def test_a_single_file_in_plain_fp8(diffc, tmp_path):
    made = klein.pipeline(klein.parts(CASES["model"], 3) | {"tokenizer": small_tokenizer()})
    made.save_pretrained(tmp_path / "model")
    file, values = klein.in_fp8(klein.original(made.transformer), is_scaled=False)
    save_file(file, tmp_path / "fp8.safetensors")
    klein.load_original(made.transformer, values)
    job = CASES["jobs"]["distilled"]
    generate(diffc, job, "fp8.safetensors", "--text-encoder=model", "--vae=model", "--tokenizer=model")
    assert psnr(tmp_path / "out.png", klein.paint(made, job, FOLDER)) > 45


@pytest.mark.parametrize("form", ["tokenizer.json", "qwen.tiktoken"])
def test_qwens_own_ids_in_both_runtimes(tmp_path, form):
    file = importlib.metadata.distribution("qwen-agent").locate_file("qwen_agent/utils/qwen.tiktoken")
    vocab, merges = TikTokenConverter().extract_vocab_merges_from_model(str(file))
    # Qwen3 has 21 other added tokens between these, which no text here spells.
    others = [f"<|other {number}|>" for number in range(21)]
    tokenizer = klein.tokenizer(vocab, merges, [*klein.ADDED_TOKENS[:3], *others, *klein.ADDED_TOKENS[3:]])
    assert tokenizer("a red kite<think>").input_ids == [64, 2518, 98119, 151667]

    # Words of the vocabulary itself reach its late merges, in every script that it has.
    words = [tokenizer.decode(token) for token in random.Random(0).sample(range(len(vocab)), 20_000)]
    write_vectors(tokenizer, texts(5000, words), tmp_path / "tokens.json")
    if form == "tokenizer.json":
        tokenizer.save_pretrained(tmp_path / "tokenizer")
    else:
        (tmp_path / "tokenizer").write_bytes(file.read_bytes())
    check_ids("qwen", tmp_path)


def test_the_real_language_model(diffc, stage_error):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_ENCODER)
    model = transformers.AutoModel.from_pretrained(REAL_ENCODER, dtype=torch.float32)
    text = "A red kite hangs above the harbour at dusk, and 3 gulls circle it."
    given = dict(
        tokenizer(text, padding="max_length", max_length=40, padding_side="right", return_tensors="pt")
    )
    expected = given | {"hidden_states": model(**given).last_hidden_state}
    diffc("compile", REAL_ENCODER, "--max-tokens=40", "-o", "out", *EXACT)
    assert stage_error("text_encoder", expected) < 1e-4


@pytest.fixture(scope="module")
def two_blocks():
    config = REAL_TRANSFORMER | {"num_layers": 1, "num_single_layers": 1}
    return seeded.fill(diffusers.Flux2Transformer2DModel.from_config(config), 1)


def step(transformer, context_scale):
    """A step on 3 rows of 5 tokens, with 24 of text."""
    given = {
        "hidden_states": seeded.uniform(0, "latents", (1, 15, 128)),
        "encoder_hidden_states": context_scale * seeded.uniform(0, "context", (1, 24, 7680)),
        "timestep": torch.tensor([0.7]),
    }
    return given | {"out_sample": klein.predict(transformer, given, 3, 5)}


def test_blocks_at_full_width(diffc, stage_error, tmp_path, two_blocks):
    two_blocks.save_pretrained(tmp_path / "model")
    diffc("compile", "model", "--size=80x48", "--max-tokens=24", "--precision=f32", "-o", "out")
    for variant in ["", "hardware"]:
        assert stage_error("transformer", step(two_blocks, 1), variant) < 1e-4


@pytest.mark.parametrize("large", ["residuals", "factors"])
def test_blocks_at_full_width_with_activations_past_f16s_range(
    diffc, stage_error, tmp_path, two_blocks, large
):
    transformer = diffusers.Flux2Transformer2DModel.from_config(two_blocks.config).eval()
    transformer.load_state_dict(two_blocks.state_dict())
    double, single = transformer.transformer_blocks[0], transformer.single_transformer_blocks[0].attn
    if large == "residuals":
        # The gates grow, so each branch is computed within f16's range and then leaves it.
        for name in [
            "double_stream_modulation_img",
            "double_stream_modulation_txt",
            "single_stream_modulation",
        ]:
            transformer.get_parameter(f"{name}.linear.weight").view(-1, 3, 3072, 3072)[:, 2] *= 2**19
        watched = [double.norm2, double.norm2_context, transformer.norm_out]
    else:
        # The gated products grow with the square of this, and the values of attention with it.
        for matrix in [double.ff.linear_in.weight, double.attn.to_v.weight, single.to_qkv_mlp_proj.weight]:
            matrix *= 256
        watched = [transformer.context_embedder, double.ff.linear_out, single.to_out, transformer.norm_out]
    transformer.half().save_pretrained(tmp_path / "model")
    transformer.float()

    largest = []
    for layer in watched:
        layer.register_forward_pre_hook(lambda _, given: largest.append(given[0].abs().max()))
    expected = step(transformer, 1 if large == "residuals" else 1e5)
    assert min(largest) > 65_504

    diffc("compile", "model", "--size=80x48", "--max-tokens=24", "-o", "out")
    # The weights are exact in f16, so only products in f16 leave an error above f32's. Large factors
    # make the stage run again without those, and large residuals must not.
    assert stage_error("transformer", expected) < 1e-4
    least, most = (1e-4, 5e-3) if large == "residuals" else (0, 1e-4)
    assert least < stage_error("transformer", expected, "hardware-half") < most
