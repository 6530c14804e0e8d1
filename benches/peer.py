"""The peer: one stage of a model on ONNX Runtime's WebGPU provider.

`export MODEL STAGE SIDE TOKENS FILE` writes the ONNX file; a config gets random weights.
`time FILE RUNS` prints figures as `diffc bench --json` does. Only `export` imports PyTorch,
so that it does not count in the peer's memory.
"""

import itertools
import json
import os
import statistics
import sys
import time
from typing import Any

import numpy as np


def transformer(config: str, side: int, tokens: int) -> tuple[Any, dict[str, Any]]:
    """FLUX.2's transformer, and its inputs. Its rotations are constants, since the provider has no f64."""
    import torch
    from diffusers import Flux2KleinPipeline, Flux2Transformer2DModel

    network = Flux2Transformer2DModel.from_config(Flux2Transformer2DModel.load_config(config))
    context = torch.zeros(1, tokens, network.config.joint_attention_dim)
    ids = {
        "img_ids": Flux2KleinPipeline._prepare_latent_ids(torch.zeros(1, 1, side // 16, side // 16))[0],
        "txt_ids": Flux2KleinPipeline._prepare_text_ids(context)[0],
    }
    # The model asks for the picture's rotations, and then for the text's.
    rotations = itertools.cycle([network.pos_embed(own) for own in ids.values()])
    network.pos_embed.forward = lambda _: next(rotations)
    forward = network.forward
    network.forward = lambda state, context, sigma: forward(state, context, sigma, **ids).sample
    state = torch.zeros(1, len(ids["img_ids"]), network.config.in_channels)
    return network, {"state": state, "context": context, "sigma": torch.tensor([0.5])}


def export(model: str, stage: str, side: int, tokens: int, file: str) -> None:
    import torch
    from diffusers import AutoencoderKL, UNet2DConditionModel, UNet2DModel

    # A float timestep keeps every operation on the provider, which has few int64 kernels.
    timestep = torch.tensor([500.0])
    if stage == "transformer":
        network, inputs = transformer(model, side, tokens)
    elif model.endswith(".json") and stage == "unet":
        network = UNet2DConditionModel.from_config(UNet2DConditionModel.load_config(model))
        context = torch.zeros(1, 77, network.config.cross_attention_dim)
        inputs = {"sample": torch.zeros(1, 4, side // 8, side // 8), "timestep": timestep, "context": context}
    elif stage == "unet":
        network = UNet2DModel.from_pretrained(model)
        inputs = {"sample": torch.zeros(1, 3, side, side), "timestep": timestep}
    else:
        if model.endswith(".json"):
            vae = AutoencoderKL.from_config(AutoencoderKL.load_config(model))
        else:
            vae = AutoencoderKL.from_pretrained(model)
        network = torch.nn.Sequential(vae.post_quant_conv, vae.decoder)
        inputs = {"latent_sample": torch.zeros(1, 4, side // 8, side // 8)}
    torch.onnx.export(
        network.eval(),
        tuple(inputs.values()),
        file,
        kwargs={"return_dict": False} if stage == "unet" else {},
        input_names=list(inputs),
        # One file holds at most 2 GiB.
        external_data=stage == "transformer",
    )


def open_session(file: str) -> Any:
    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
    import onnxruntime
    import onnxruntime_ep_webgpu as provider

    onnxruntime.register_execution_provider_library("webgpu", provider.get_library_path())
    devices = [d for d in onnxruntime.get_ep_devices() if d.ep_name == provider.get_ep_name()]
    if not devices:
        sys.exit("ONNX Runtime found no WebGPU adapter; it needs a GPU, or Mesa 26")
    options = onnxruntime.SessionOptions()
    options.add_provider_for_devices(devices[:1], {})
    # Work that fell back to the CPU would not be the WebGPU provider's.
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    return onnxruntime.InferenceSession(file, options)


def measure(file: str, runs: int) -> dict[str, Any]:
    start = time.perf_counter()
    session = open_session(file)
    load_ms = (time.perf_counter() - start) * 1e3
    uniform = np.random.default_rng(0).uniform
    inputs = {port.name: uniform(-1, 1, port.shape).astype(np.float32) for port in session.get_inputs()}
    if "timestep" in inputs:
        inputs["timestep"][:] = 500

    def run() -> float:
        start = time.perf_counter()
        session.run(None, inputs)
        return (time.perf_counter() - start) * 1e3

    first_ms = run()
    median_ms = statistics.median(run() for _ in range(runs))
    return {"load_ms": load_ms, "first_ms": first_ms, "median_ms": median_ms}


if __name__ == "__main__":
    if sys.argv[1] == "export":
        export(sys.argv[2], sys.argv[3], int(sys.argv[4]), int(sys.argv[5]), sys.argv[6])
    else:
        print(json.dumps(measure(sys.argv[2], int(sys.argv[3]))))
