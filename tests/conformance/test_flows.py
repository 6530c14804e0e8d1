"""FLUX.1, Z-Image and SD 3 in each form and precision, and T5 with its real weights and vocabulary."""

import json
import random
import shutil
from pathlib import Path

import flows
import huggingface_hub
import klein
import pytest
import spellings
import torch
import transformers
from conftest import EXACT, check_ids, psnr
from make_flow_references import CASES, FOLDER, T5_FRAGMENTS, small_tokenizers
from make_klein_references import texts, write_vectors
from safetensors.torch import save_file

REAL_T5 = "google/flan-t5-small"
FAMILIES = list(CASES["models"])
JOB = CASES["jobs"]["text"] | {"size": "20x28"}


@pytest.fixture(scope="module")
def tokenizers():
    return small_tokenizers()


def generate(diffc, job, *arguments, variant=""):
    flags = [
        f"--{name}={FOLDER / value if name in ('image', 'mask') else value}" for name, value in job.items()
    ]
    diffc("generate", *arguments, *flags, "-o", "out.png", variant=variant)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        (
            "flux1",
            {
                "transformer": {"guidance_embeds": False},
                "scheduler": {"use_dynamic_shifting": False, "shift": 1},
            },
        ),
        ("flux1", {"scheduler": {"base_shift": 1.5, "max_image_seq_len": 300}}),
        ("z_image", {"transformer": {"dim": 48, "n_heads": 3, "n_refiner_layers": 2, "qk_norm": False}}),
        ("z_image", {"scheduler": {"shift": 6}}),
        ("sd3", {"transformer": {"qk_norm": None, "dual_attention_layers": [], "num_layers": 3}}),
        ("sd3", {"scheduler": {"use_dynamic_shifting": True}, "text_encoder_3": None}),
    ],
)
def test_saved_pipelines(diffc, tmp_path, tokenizers, family, changes):
    model = dict(CASES["models"][family])
    for section, settings in changes.items():
        model[section] = settings and model[section] | settings
    components = flows.parts(model, 1, tokenizers)
    flows.pipeline(components).save_pretrained(tmp_path / "model")
    # Z-Image's 32 tokens need no filling.
    job = JOB | ({"negative": "a grey blur", "size": "32x16"} if family != "flux1" else {})
    generate(diffc, job, "model", *EXACT)
    assert psnr(tmp_path / "out.png", flows.paint(components, job, FOLDER)) > 45


@pytest.mark.parametrize("family", FAMILIES)
def test_narrower_weights_and_products(diffc, tmp_path, tokenizers, family):
    components = flows.parts(CASES["models"][family], 2, tokenizers)
    flows.pipeline(components).save_pretrained(tmp_path / "model")
    job = JOB | {"max-tokens": 64}
    expected = flows.paint(components, job, FOLDER)
    # Rounding leaves about 6 dB for each bit of a weight, and a small model has no redundancy to absorb it.
    for precision, variant, least in [
        ("f16", "", 35),
        ("f16", "hardware-half", 35),
        ("int8", "", 25),
        ("int4", "", 12),
    ]:
        generate(diffc, job, "model", "--precision", precision, "--target=portable", variant=variant)
        assert psnr(tmp_path / "out.png", expected) > least


def bundle(components):
    """Every part, as ComfyUI's all-in-one files have them."""
    is_sd3 = "text_encoder_3" in components
    tensors = spellings.ldm(components["vae"], "first_stage_model." if is_sd3 else "vae.")
    for key in ["text_encoder", "text_encoder_2", "text_encoder_3"]:
        if (encoder := components.get(key)) is None:
            continue
        name = {"t5": "t5xxl", "qwen3": "qwen3_4b"}.get(encoder.config.model_type)
        name = name or ("clip_l" if key == "text_encoder" else "clip_g")
        prefix = f"text_encoders.{name}.transformer." + ("model." if name == "qwen3_4b" else "")
        tensors |= {prefix + own: tensor.clone() for own, tensor in encoder.state_dict().items()}
    return tensors


@pytest.mark.parametrize("is_scaled", [False, True])
@pytest.mark.parametrize("family", FAMILIES)
def test_all_in_one_files_in_fp8(diffc, tmp_path, tokenizers, family, is_scaled):
    components = flows.parts(CASES["models"][family], 3, tokenizers)
    file, values = klein.in_fp8(flows.original(components["transformer"]), is_scaled)
    flows.load_original(components["transformer"], values)
    tensors = bundle(components) | {f"model.diffusion_model.{name}": own for name, own in file.items()}
    if family == "sd3" and is_scaled:
        del tensors["text_encoders.clip_l.transformer.text_projection.weight"]
        components["text_encoder"].text_projection.weight.copy_(torch.eye(24))
    save_file(tensors, tmp_path / "model.safetensors")
    tokenizers["qwen3" if family == "z_image" else "t5"].save_pretrained(tmp_path / "tokenizer")
    job = JOB | {"max-tokens": 64}
    generate(diffc, job, "model.safetensors", "--tokenizer=tokenizer", *EXACT)
    assert psnr(tmp_path / "out.png", flows.paint(components, job, FOLDER)) > 45


@pytest.mark.parametrize("spelling", ["diffusers", "original"])
@pytest.mark.parametrize("family", FAMILIES)
def test_loras(diffc, stage_error, tmp_path, family, spelling):
    model = flows.transformer(CASES["models"][family]["transformer"], 4)
    model.save_pretrained(tmp_path / "model")
    save_file(flows.add_lora(model, spelling), tmp_path / "lora.safetensors")
    diffc(
        "compile", "model", "--lora=lora.safetensors", "--size=48x80", "--max-tokens=5", "-o", "out", *EXACT
    )
    assert stage_error("transformer", flows.step(model, 5, 3, 77 + 5 if family == "sd3" else 5)) < 1e-4


@pytest.mark.parametrize(("precision", "most"), [("f32", 1e-4), ("f16", 5e-3)])
def test_the_real_t5(diffc, stage_error, precision, most):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_T5)
    model = transformers.T5EncoderModel.from_pretrained(REAL_T5, dtype=torch.float32)
    ids = tokenizer("a red kite", padding="max_length", max_length=256, return_tensors="pt").input_ids
    result = model(ids, output_hidden_states=True)
    assert result.hidden_states[-2].abs().max() > 65_504
    diffc("compile", REAL_T5, "--max-tokens=256", "--precision", precision, "-o", "out")
    for variant in ["", "hardware"]:
        expected = {"input_ids": ids, "hidden_states": result.last_hidden_state}
        assert stage_error("text_encoder", expected, variant) < most


@pytest.mark.parametrize("form", ["tokenizer.json", "spiece.model"])
def test_t5s_own_ids_in_both_runtimes(tmp_path, form):
    tokenizer = transformers.AutoTokenizer.from_pretrained(REAL_T5)
    file = huggingface_hub.hf_hub_download(REAL_T5, form)
    pieces = json.loads(Path(huggingface_hub.hf_hub_download(REAL_T5, "tokenizer.json")).read_text())[
        "model"
    ]["vocab"]
    words = [text.replace("▁", " ") for text, _ in random.Random(0).sample(pieces, 5000)]
    write_vectors(tokenizer, texts(5000, words + T5_FRAGMENTS * 50), tmp_path / "tokens.json")
    (tmp_path / "tokenizer").mkdir()
    shutil.copy(file, tmp_path / "tokenizer" / form)
    check_ids("t5", tmp_path)
