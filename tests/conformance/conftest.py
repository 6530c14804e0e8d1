"""Runs the release binary in a scratch folder, and measures its results."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from make_references import ROOT, step
from PIL import Image
from safetensors.torch import load_file, save_file

EXACT = ["--precision", "f32", "--target", "native"]
OUTPUTS = {
    "text_encoder": ["hidden_states"],
    "text_encoder_2": ["hidden_states", "text_embeds"],
    "unet": ["out_sample"],
    "transformer": ["out_sample"],
    "vae_encoder": ["latent_parameters", "latents"],
    "vae_decoder": ["sample"],
}


@pytest.fixture
def diffc(tmp_path):
    def run(*arguments, variant=""):
        variables = os.environ | {"DIFFC_CACHE": str(tmp_path / "cache"), "DIFFC_VARIANT": variant}
        command = [os.environ["DIFFC"], *map(str, arguments)]
        result = subprocess.run(
            command, cwd=tmp_path, env=variables, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stderr
        return result

    return run


@pytest.fixture
def stage_error(diffc, tmp_path):
    """The largest relative L2 error of a stage of the artifact `out`, given its inputs and outputs."""

    def error(stage, tensors, variant=""):
        save_file({name: tensors[name] for name in tensors if name not in OUTPUTS[stage]}, tmp_path / "in")
        diffc("run", "out", "--stage", stage, "--inputs", "in", "-o", "result", variant=variant)
        errors = []
        for name in OUTPUTS[stage]:
            actual, expected = load_file(tmp_path / "result")[name], tensors[name]
            assert actual.shape == expected.shape
            errors.append(float((actual.double() - expected).norm() / expected.double().norm()))
            print(f"relative error of {stage}'s {name}: {errors[-1]:.1e}")
        return max(errors)

    return error


@pytest.fixture
def step_error(stage_error):
    return lambda unet, timestep, variant="": stage_error("unet", step(unet, timestep), variant)


def listing(name):
    if "DIFFC_LISTINGS" not in os.environ:
        pytest.fail(f"set DIFFC_LISTINGS to a folder with {name}")
    return Path(os.environ["DIFFC_LISTINGS"], name).resolve()


def check_ids(name, folder):
    """Runs both runtimes' tests of a tokenizer on a folder that has `tokenizer` and `tokens.json`."""
    variables = os.environ | {f"DIFFC_{name.upper()}_TOKENS": str(folder)}
    node = ["node", "--test", "--test-reporter=tap", f"--test-name-pattern={name}s_ids"]
    for command, passed in [
        (["cargo", "test", "--workspace", "--locked", "--lib", f"{name}s_ids"], "ok. 1 passed"),
        ([*node, "tests/web/tokenizers.test.js"], "# pass 1"),
    ]:
        result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, check=False)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
        assert passed in result.stdout


def psnr(path, expected):
    actual = Image.open(path)
    assert (actual.size, actual.mode) == (expected.size, expected.mode)
    squares = np.mean((np.asarray(actual, float) - np.asarray(expected, float)) ** 2)
    decibels = 10 * np.log10(255**2 / squares) if squares else np.inf
    print(f"PSNR: {decibels:.1f} dB")
    return decibels
