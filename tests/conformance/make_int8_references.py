"""Writes the int8 listings and values that `cargo test` compares with, from the formula in PyTorch.

Run it through `tests/conformance/run references`.
"""

import punet
import seeded
from make_references import REFERENCES
from make_sd_references import CASES, SEED
from safetensors.torch import save_file

FOLDER = REFERENCES / "int8"
UNET = CASES["models"]["sdxl"]["unet"] | {"transformer_layers_per_block": 1, "block_out_channels": [64, 64]}

LATE = "up_blocks.0.attentions.1.transformer_blocks.0"
MIXED = {
    "down_blocks.0.downsamplers.0.conv": {"int8", "premul"},
    "down_blocks.1.resnets.0.conv1": {"premul"},
    "mid_block.attentions.0.transformer_blocks.0.attn1.to_k": {"int8", "symmetric"},
    f"{LATE}.attn2.to_k": {"int8", "premul", "grouped", "counted"},
    f"{LATE}.attn2.to_v": {"int8", "premul", "grouped"},
    f"{LATE}.attn2.to_out.0": {"int8", "premul"},
    f"{LATE}.ff.net.0.proj": {"int8", "premul", "counted"},
    "up_blocks.0.upsamplers.0.conv": {"int8", "premul"},
    "up_blocks.1.resnets.1.conv_shortcut": {"int8", "premul"},
}


def whole(layer: str) -> set[str]:
    """As the published listing has its layers."""
    return set() if "embedding" in layer or "time_emb" in layer else {"int8", "premul"}


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    cases: dict[str, punet.Forms] = {"mixed": lambda layer: MIXED.get(layer, set()), "whole": whole}
    for name, forms in cases.items():
        unet = punet.network(UNET, SEED)
        given, listed = punet.inputs(unet), punet.quantised(unet, forms)
        (FOLDER / f"{name}.mlir").write_text(punet.listing(listed, given))
        tensors = {name: seeded.weight(SEED, name, tuple(tensor.shape)) for name, tensor in listed.items()}
        result = punet.guided(punet.load(unet, tensors, forms), given)
        save_file(given | {"out_sample": result}, FOLDER / f"{name}.safetensors")


if __name__ == "__main__":
    main()
