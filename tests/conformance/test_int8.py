"""int8 layers against their formula in PyTorch, and the quantiser against float pictures."""

import json
import random
import re

import diffusers
import iree.runtime
import numpy as np
import pipelines
import punet
import pytest
import torch
from conftest import EXACT, listing, psnr
from make_int8_references import UNET, whole
from make_references import REAL_MODEL, step
from make_sd_references import CASES
from safetensors.torch import load_file, save_file

WIDE = UNET | {
    "block_out_channels": [64, 128],
    "attention_head_dim": [1, 2],
    "transformer_layers_per_block": [1, 2],
}


def write_archive(tensors, path, *, shapes):
    index = iree.runtime.ParameterIndex()
    for name, tensor in tensors.items():
        if shapes:
            iree.runtime.parameter_index_add_numpy_ndarray(index, name, tensor.numpy())
        else:
            index.add_buffer(name, tensor.numpy().tobytes())
    index.create_archive_file(str(path))


def a_few(seed):
    """Five layers in random forms, and one attention with grouped projections."""
    rng, layers = random.Random(seed), punet.modules(punet.network(WIDE, 0))
    choices = [{"int8", "premul"}, {"int8"}, {"premul"}, {"int8", "premul", "symmetric"}, {"int8", "counted"}]
    forms = {
        name: rng.choice(choices)
        for name in rng.sample([n for n in layers if layers[n][0].weight.ndim > 1], 5)
    }
    attention = rng.choice([name.removesuffix(".to_q") for name in layers if name.endswith(".to_q")])
    forms |= {
        f"{attention}.to_{own}": {"int8", "premul", "grouped"} for own in "qkv"[attention.endswith("2") :]
    }
    return lambda layer: forms.get(layer, set())


@pytest.mark.parametrize("seed", [*range(8), "all"])
def test_the_formula(diffc, stage_error, tmp_path, seed):
    forms, unet = whole if seed == "all" else a_few(seed), punet.network(WIDE, 1)
    given, tensors = punet.inputs(unet), punet.quantised(unet, forms)
    expected = given | {"out_sample": punet.guided(punet.load(unet, tensors, forms), given)}
    save_file(tensors, tmp_path / "signed")
    (tmp_path / "signed.mlir").write_text(punet.listing(tensors, given))
    unsigned = punet.unsigned(tensors)
    (tmp_path / "unsigned.mlir").write_text(punet.listing(tensors | unsigned, given))
    write_archive(unsigned, tmp_path / "unsigned", shapes=seed in (0, 2, 4, "all"))
    for name, flags in [("signed", []), ("unsigned", []), ("unsigned", ["--no-pass", "fold-int8"])]:
        diffc("compile", f"{name}.mlir", "--weights", name, "-o", "out", *EXACT, *flags)
        assert stage_error("unet", expected) < (0.1 if seed == "all" else 1e-2)


def test_an_archive_as_the_model_and_as_a_pipelines_unet(diffc, tmp_path):
    model = CASES["models"]["sdxl"] | {"unet": WIDE}
    parts, forms = pipelines.parts(model, 2), a_few(0)
    pipelines.pipeline(parts, CASES["scheduler"]).save_pretrained(tmp_path / "model")
    tensors = punet.quantised(parts["unet"], forms)
    write_archive(punet.unsigned(tensors), tmp_path / "unet.irpa", shapes=True)
    punet.load(parts["unet"], tensors, forms)
    job = {"prompt": "a red kite", "size": "16x16", "steps": 2, "guidance": 2}
    for shift, flags in [(0, ["--timestep-divisor", 160]), (1, [])]:
        parts["unet"].time_proj.downscale_freq_shift = shift
        diffc(
            "generate",
            "model",
            "--unet",
            "unet.irpa",
            "-o",
            "out.png",
            *EXACT,
            *flags,
            *(f"--{k}={v}" for k, v in job.items()),
        )
        assert psnr(tmp_path / "out.png", pipelines.paint(parts, CASES["scheduler"], job)) > 40


@pytest.mark.published
def test_the_published_listing_runs_at_full_width(diffc, tmp_path):
    diffc(
        "compile",
        listing("sdxl-unet-int8.mlir.txt"),
        "--random-weights",
        1,
        "--size",
        "64x64",
        "--target",
        "native",
        "-o",
        "out",
    )
    size = sum(shard.stat().st_size for shard in (tmp_path / "out" / "unet").glob("*.bin"))
    print(f"pack: {size / 1e9:.3f} GB")
    assert size < 2.75e9
    ports = json.loads((tmp_path / "out" / "artifact.json").read_text())["stages"][0]["sizes"][0]["inputs"]
    given = {port["name"]: torch.randn(port["shape"], generator=torch.manual_seed(0)) for port in ports}
    save_file(given | {"timestep": torch.tensor([500])}, tmp_path / "in")
    diffc("run", "out", "--stage", "unet", "--inputs", "in", "-o", "result")
    result = load_file(tmp_path / "result")["out_sample"]
    assert result.isfinite().all()
    assert result.std(dim=(2, 3)).min() > 0.1


def test_the_quantised_ddpm(diffc, tmp_path):
    report = diffc("quantize", REAL_MODEL, "-o", "int8").stdout
    print(report.splitlines()[-2])
    assert float(re.search(r"([\d.]+)% of the FLOPs", report)[1]) >= 90

    # The estimates, against each layer's error on the float network's own activations.
    unet, tensors, ratios = (
        diffusers.UNet2DModel.from_pretrained(REAL_MODEL),
        load_file(tmp_path / "int8"),
        [],
    )
    for layer, estimate in re.findall(r"^(\S+) +\S+% +(\S+)%  int8", report, re.MULTILINE):
        own = {
            name.rsplit(".", 1)[1]: x.float()
            for name, x in tensors.items()
            if name.rsplit(".", 1)[0] == layer
        }

        def compare(module, x, y, own=own, estimate=float(estimate) / 100):
            ratios.append(float((punet.formula(module, own, x[0]) - y).norm() / y.norm()) / estimate)

        unet.get_submodule(layer).register_forward_hook(compare)
    step(unet, 950)
    print(f"measured over estimated error: {np.percentile(ratios, [5, 50, 95]).round(2)}")
    assert 0.5 < np.median(ratios) < 2

    diffc("generate", "int8", "--count", 16, "-o", "out.png")
    pipeline = diffusers.DDIMPipeline.from_pretrained(REAL_MODEL)
    pipeline.set_progress_bar_config(disable=True)
    decibels = []
    for seed in range(16):
        expected = pipeline(generator=torch.manual_seed(seed), num_inference_steps=20).images[0]
        decibels.append(psnr(tmp_path / f"out-{seed:02}.png", expected))
    print(f"mean: {np.mean(decibels):.1f} dB")
    assert np.mean(decibels) > 35
