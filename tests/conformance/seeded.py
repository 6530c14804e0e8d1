"""The weights of `--random-weights`, in PyTorch.

`ir/src/seeded.rs` has the same formula for floats, and `src/models/sharktank/values.rs` for int8 layers.
"""

import math
from typing import Any

import diffusers
import numpy as np
import numpy.typing as npt
import torch

Words = npt.NDArray[np.uint64]

WEIGHT_STEP, INPUT_SCALE = 1 / 512, 32
# The centre and spread of an int8 layer's other tensors. Those around zero are whole numbers.
QUANTISERS = {
    "weight:m": (0, 2),
    "weight:d": (WEIGHT_STEP, WEIGHT_STEP / 4),
    "q_input:scale": (INPUT_SCALE, 0),
    "q_input:rscale": (1 / INPUT_SCALE, 0),
    "bias:qs": (0, 0.125 * INPUT_SCALE / WEIGHT_STEP),
    "bias:d": (WEIGHT_STEP / INPUT_SCALE, 0),
    "premul_input": (1, 0.25),
}


def mix(z: Words) -> Words:
    """SplitMix64's output function."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform(seed: int, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Values in [-1, 1) from the seed, the name's FNV-1a hash and each element's index."""
    name_hash = 0xCBF29CE484222325
    for byte in name.encode():
        name_hash = (name_hash ^ byte) * 0x100000001B3 % 2**64
    start = np.uint64(name_hash) ^ mix(np.array([seed], dtype=np.uint64))
    counters = np.arange(1, math.prod(shape) + 1, dtype=np.uint64)
    top_bits = mix(start + np.uint64(0x9E3779B97F4A7C15) * counters) >> np.uint64(40)
    return torch.from_numpy(top_bits.astype(np.float32)).reshape(shape) / 2**23 - 1


def weight(seed: int, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    values, kind = uniform(seed, name, shape), name.rsplit(".", 1)[-1]
    if kind == "weight:qs":
        zero_points = weight(seed, name.replace(":qs", ":m"), (shape[0], *[1] * (len(shape) - 1)))
        return ((values * math.sqrt(3 / math.prod(shape[1:])) / WEIGHT_STEP).round() + zero_points).clamp(
            -128, 127
        )
    if kind in QUANTISERS:
        centre, spread = QUANTISERS[kind]
        values = centre + spread * values
        return values if centre else values.round()
    if len(shape) > 1:
        return values * math.sqrt(3 / math.prod(shape[1:]))
    return 1 + 0.25 * values if name.endswith(("weight", "running_var")) else 0.125 * values


def fill(model: Any, seed: int) -> Any:
    floats = {name: tensor for name, tensor in model.state_dict().items() if tensor.is_floating_point()}
    for name, tensor in floats.items():
        tensor.copy_(weight(seed, name.removeprefix("text_model."), tuple(tensor.shape)))
    return model.eval()


def unet(config: dict[str, Any], seed: int) -> Any:
    return fill(diffusers.UNet2DModel(**config), seed)


def autoencoder(config: dict[str, Any], seed: int) -> Any:
    return fill(getattr(diffusers, config["_class_name"]).from_config(config), seed)
