"""Real-ESRGAN's networks as the package spandrel has them, with seeded weights."""

import re
from typing import Any

import numpy as np
import seeded
import torch
from PIL import Image
from spandrel.architectures.Compact import Compact
from spandrel.architectures.ESRGAN import ESRGAN

Json = dict[str, Any]


def basicsr_name(name: str, blocks: int) -> str:
    """spandrel numbers an `RRDBNet`'s layers as the first ESRGAN did."""
    name = re.sub(r"model\.1\.sub\.(\d+)\.RDB(\d)\.(conv\d)\.0", r"body.\1.rdb\2.\3", name)
    layers = {"0": "first", f"1.sub.{blocks}": "body", "3": "up1", "6": "up2", "8": "hr", "10": "last"}
    layer, _, kind = name.removeprefix("model.").rpartition(".")
    return f"conv_{layers[layer]}.{kind}" if layer in layers else name


def network(config: Json, seed: int) -> tuple[Any, dict[str, torch.Tensor]]:
    """The network, and its tensors under BasicSR's names."""
    if config["_class_name"] == "SRVGGNetCompact":
        made = Compact(**{key: value for key, value in config.items() if key != "_class_name"})
        return seeded.fill(made, seed), made.state_dict()
    packing = 4 // config["scale"]
    made = ESRGAN(
        in_nc=3 * packing**2,
        num_filters=config["num_feat"],
        num_blocks=config["num_block"],
        shuffle_factor=packing if packing > 1 else None,
    )
    tensors = {}
    for module in made.modules():
        # spandrel's units always grow by the published 32 channels.
        if hasattr(module, "conv5"):
            module.__init__(nf=config["num_feat"], gc=config["num_grow_ch"])
    for name, tensor in made.state_dict().items():
        own = basicsr_name(name, config["num_block"])
        tensors[own] = tensor.copy_(seeded.weight(seed, own, tuple(tensor.shape)))
    return made.eval(), tensors


def enlarge(made: Any, picture: Any) -> Any:
    """The whole picture at once."""
    planes = torch.from_numpy(np.array(picture.convert("RGB"))).permute(2, 0, 1)[None] / 255
    levels = (made(planes)[0].clamp(0, 1) * 255).round().byte()
    return Image.fromarray(levels.permute(1, 2, 0).numpy())
