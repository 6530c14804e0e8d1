"""The error of `--precision int4` on real weights, beside llama.cpp's Q4_0 and Q4_K, which are as large.

llama.cpp's own library rounds the same layers that diffc rounds, and PyTorch runs the result.
The argument is the release binary.
"""

import copy
import ctypes
import json
import os
import re
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import gguf
import numpy as np
import skimage.data
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from measuring import measure
from safetensors.torch import load_file, save_file

Tensors = dict[str, torch.Tensor]

TOKENS = 32
PROMPTS = [
    "A red kite hangs above the harbour at dusk, and three gulls circle it.",
    "Portrait of an old fisherman, 85 mm, soft window light, shallow depth of field",
    'A shop sign that reads "OPEN ALL NIGHT" in green neon, reflected in a wet street',
    "Isometric drawing of a tiny library inside a teapot, in watercolour",
]


class Case(NamedTuple):
    name: str
    stage: str
    flags: list[str]
    output: str
    network: Any
    inputs: list[Tensors]
    predict: Callable[[Any, Tensors], torch.Tensor]


def ddpm() -> Case:
    """A photograph, under the noise of four timesteps."""
    name = "google/ddpm-cifar10-32"
    pixels = torch.from_numpy(skimage.data.chelsea()[6:294, 80:368]).permute(2, 0, 1) / 127.5 - 1
    clean = torch.nn.functional.avg_pool2d(pixels[None], 9)
    inputs = []
    for timestep in torch.tensor([[100], [350], [600], [850]]):
        noise = torch.randn(clean.shape, generator=torch.manual_seed(int(timestep)))
        sample = diffusers.DDPMScheduler().add_noise(clean, noise, timestep)
        inputs.append({"sample": sample.contiguous(), "timestep": timestep})
    network = diffusers.UNet2DModel.from_pretrained(name)
    return Case(name, "unet", [], "out_sample", network, inputs, lambda own, given: own(**given).sample)


def language_model() -> Case:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    # Each prompt is repeated until it fills the row, so that no state is that of padding.
    rows = [tokenizer(" ".join([prompt] * 3)).input_ids[:TOKENS] for prompt in PROMPTS]
    return Case(
        name,
        "text_encoder",
        [f"--max-tokens={TOKENS}"],
        "hidden_states",
        transformers.AutoModel.from_pretrained(name, dtype=torch.float32),
        [{"input_ids": torch.tensor([row])} for row in rows],
        lambda own, given: own(**given).last_hidden_state,
    )


def rounded(matrix: torch.Tensor, kind: Type) -> torch.Tensor:
    """Blocks run along a convolution's input channels, as diffc's do. They go on from row to row, since
    few rows are a multiple of Q4_K's 256."""
    ordered = matrix.movedim(1, -1)
    values = np.pad(ordered.flatten().numpy(), (0, -ordered.numel() % 256))
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.zeros((values.size // length, size), np.uint8)
    source, target = ctypes.c_void_p(values.ctypes.data), ctypes.c_void_p(blocks.ctypes.data)
    start, rows, row_length = map(ctypes.c_int64, [0, values.size // 256, 256])
    library = ctypes.CDLL(os.environ["GGML_LIBRARY"])
    library.ggml_quantize_chunk(int(kind), source, target, start, rows, row_length, None)
    unpacked = torch.from_numpy(gguf.dequantize(blocks, kind).flatten()[: ordered.numel()])
    return unpacked.reshape(ordered.shape).movedim(-1, 1)


def with_type(network: Any, formats: dict[str, str], kind: Type) -> Any:
    network = copy.deepcopy(network)
    for name, own in formats.items():
        matrix = network.get_parameter(name)
        matrix.copy_(rounded(matrix, kind if own == "int4" else Type.Q8_0))
    return network


def mean_error(actual: list[torch.Tensor], expected: list[torch.Tensor]) -> float:
    pairs = zip(actual, expected, strict=True)
    return statistics.mean(float((own - exact).norm() / exact.norm()) for own, exact in pairs)


def row(diffc: str, case: Case, folder: Path) -> str:
    out, graphs, given, result = (str(folder / name) for name in ["out", "graphs", "given", "result"])
    flags = ["--precision=int4", "--target=native", "--dump-ir", graphs, *case.flags]
    measure([diffc, "compile", case.name, "-o", out, *flags])
    own = []
    for inputs in case.inputs:
        save_file(inputs, given)
        measure([diffc, "run", out, "--stage", case.stage, "--inputs", given, "-o", result])
        own.append(load_file(result)[case.output].clone())

    graph = next(Path(graphs).glob("*-round-blocks.ir")).read_text()
    formats = dict(re.findall(r'cast\([a-z(]*@"([^"]+)"[^@]*?, (int4|q8_0)\)', graph))
    expected = [case.predict(case.network, inputs) for inputs in case.inputs]
    errors = [mean_error(own, expected)]
    for kind in [Type.Q4_0, Type.Q4_K]:
        network = with_type(case.network, formats, kind)
        errors.append(mean_error([case.predict(network, inputs) for inputs in case.inputs], expected))

    [stage] = json.loads(measure([diffc, "inspect", out, "--json"]).output)["stages"]
    bits = 8 * stage["download_bytes"] / stage["parameters"]
    return f"| `{case.name}` | {bits:.2f} | " + " | ".join(f"{error:.2%}" for error in errors) + " |"


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    print("| Model | Bits for each parameter | `int4` | Q4_0 | Q4_K |\n|---|--:|--:|--:|--:|")
    for case in [ddpm(), language_model()]:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(sys.argv[1], case, Path(scratch)))
