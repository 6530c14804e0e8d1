"""GGUF files, written and unpacked by the `gguf` package."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt
import torch
from gguf import GGMLQuantizationType as Type
from sentencepiece import sentencepiece_model_pb2

Tensors = dict[str, torch.Tensor]
Bytes = npt.NDArray[np.uint8]

SHORT_TYPES = [Type.Q8_0, Type.Q4_0, Type.Q4_1, Type.Q5_0, Type.Q5_1]
# The package does not write these. Each has the places of its block's factor and offset, which are f16.
LONG_TYPES = {Type.Q2_K: [80, 82], Type.Q3_K: [108], Type.Q4_K: [0, 2], Type.Q5_K: [0, 2], Type.Q6_K: [208]}


def random_blocks(kind: Type, shape: tuple[int, ...], rng: np.random.Generator) -> Bytes:
    """Blocks of random bits, whose weights have about the mean and the spread of a seeded matrix."""
    length, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (shape[0] * shape[1] // length, size), dtype=np.uint8)

    def values_with(heads: Any) -> Any:
        for place, head in zip(LONG_TYPES[kind], heads, strict=False):
            blocks[:, place : place + 2] = np.full((len(blocks), 1), head, np.float16).view(np.uint8)
        return gguf.dequantize(blocks, kind)

    offset = -values_with([1, 0]).mean() / values_with([0, 1]).mean() if len(LONG_TYPES[kind]) > 1 else 0
    factors = rng.uniform(0.7, 1.3, (len(blocks), 1)) / values_with([1, offset]).std() / shape[1] ** 0.5
    values_with([factors, factors * offset])
    return blocks.reshape(shape[0], -1)


def in_turn() -> Callable[[torch.Tensor], Type]:
    """Gives matrices every type in turn, as far as their rows allow."""
    short, long = [*SHORT_TYPES, Type.F16, Type.BF16], list(LONG_TYPES)

    def choose(tensor: torch.Tensor) -> Type:
        if tensor.ndim != 2 or tensor.shape[1] % 32:
            return Type.F32
        types = short if tensor.shape[1] % 256 else long
        types.append(types.pop(0))
        return types[-1]

    return choose


def write(
    writer: gguf.GGUFWriter, tensors: Tensors, choose: Callable[[torch.Tensor], Type], names: dict[str, str]
) -> Tensors:
    """Finishes a file, in which a tensor may have another name. Gives the values that the file holds."""
    rng = np.random.default_rng(0)
    values = {}
    for name, tensor in tensors.items():
        kind = choose(tensor)
        if kind in LONG_TYPES:
            stored = random_blocks(kind, tuple(tensor.shape), rng)
        else:
            stored = gguf.quantize(tensor.numpy(), kind)
        writer.add_tensor(names.get(name, name), stored, raw_dtype=kind)
        values[name] = torch.from_numpy(gguf.dequantize(stored, kind).copy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def write_transformer(path: Path, tensors: Tensors, choose: Callable[[torch.Tensor], Type]) -> Tensors:
    return write(gguf.GGUFWriter(path, "flux"), tensors, choose, {})


def write_qwen3(path: Path, model: Any, tokenizer: Any, choose: Callable[[torch.Tensor], Type]) -> Tensors:
    """As llama.cpp's converter writes a `Qwen3Model` and its tokenizer."""
    config = model.config
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    texts = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    added = tokenizer.get_added_vocab()
    merges = json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(texts)
    writer.add_token_types(
        [gguf.TokenType.CONTROL if text in added else gguf.TokenType.NORMAL for text in texts]
    )
    writer.add_token_merges([" ".join(pair) for pair in merges])
    spelling = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, config.num_hidden_layers)
    tensors = model.state_dict()
    names = {name: str(spelling.get_name(f"model.{name}", try_suffixes=[".weight"])) for name in tensors}
    return write(writer, tensors, choose, names)


def write_t5(path: Path, model: Any, pieces: Path, choose: Callable[[torch.Tensor], Type]) -> Tensors:
    """As llama.cpp's converter writes a `T5EncoderModel`, with the tokenizer of a `spiece.model`."""
    proto = sentencepiece_model_pb2.ModelProto.FromString(pieces.read_bytes())
    spare = range(len(proto.pieces), model.config.vocab_size)
    writer = gguf.GGUFWriter(path, "t5encoder")
    writer.add_tokenizer_model("t5")
    writer.add_tokenizer_pre("default")
    writer.add_token_list([piece.piece for piece in proto.pieces] + [f"[PAD{index}]" for index in spare])
    writer.add_token_scores([piece.score for piece in proto.pieces] + [-10_000.0 for _ in spare])
    writer.add_token_types([piece.type for piece in proto.pieces] + [gguf.TokenType.UNUSED for _ in spare])
    writer.add_precompiled_charsmap(proto.normalizer_spec.precompiled_charsmap)
    spelling = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, model.config.num_layers)
    tensors = {name: own for name, own in model.state_dict().items() if "embed_tokens" not in name}
    names = {name: str(spelling.get_name(name, try_suffixes=[".weight"])) for name in tensors}
    return write(writer, tensors, choose, names)
