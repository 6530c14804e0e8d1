"""Writes the FLUX.1, Z-Image, SD 3 and T5 files and values that `cargo test` compares with.

Run it through `tests/conformance/run references`.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import flows
import ggufs
import sentencepiece
import torch
import transformers
from make_klein_references import small_tokenizer, texts, write_vectors
from make_references import REFERENCES
from make_sd_references import SEED
from PIL import Image, ImageDraw
from safetensors.torch import save_file
from sentencepiece import sentencepiece_model_pb2

FOLDER = REFERENCES / "flows"
CASES = json.loads((FOLDER / "cases.json").read_text())

T5_FRAGMENTS = [
    "</s>",
    "<pad>",
    "<unk>",
    "<extra_id_7>",
    "▁",
    "▁▁a",
    "{",
    "}",
    "\u200b",
    "\x00",
    "\uff12",
    "\u2122",
]
# A few of NFKC's rules, and those by which T5 turns other signs into spaces.
RULES = {
    "\n": " ",
    "\u200b": " ",
    "\u00a0": " ",
    "ﬁ": "fi",
    "\uff12": "2",
    "e\u0301": "é",
    "½": "1/2",
    "\x1f": "",
}


def write_pieces() -> None:
    """T5's own vocabulary is not in the repository, so this one is trained on the tests' texts."""

    def spell(text: str) -> str:
        return " ".join(f"{ord(letter):X}" for letter in text)

    with tempfile.TemporaryDirectory() as scratch, (FOLDER / "spiece.model").open("wb") as file:
        rules = Path(scratch, "rules.tsv")
        rules.write_text("".join(f"{spell(text)}\t{spell(normal)}\n" for text, normal in RULES.items()))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=texts(400, []),
            model_writer=file,
            vocab_size=250,
            character_coverage=0.98,
            normalization_rule_tsv=str(rules),
            num_threads=1,
            minloglevel=2,
            **{"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1},
        )
    # The rules' path would differ from run to run.
    model = sentencepiece_model_pb2.ModelProto.FromString((FOLDER / "spiece.model").read_bytes())
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    (FOLDER / "spiece.model").write_bytes(model.SerializeToString())


def small_tokenizers() -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "spiece.model").write_bytes((FOLDER / "spiece.model").read_bytes())
        t5 = transformers.T5Tokenizer.from_pretrained(scratch)
    qwen = small_tokenizer()
    qwen.chat_template = flows.CHAT_TEMPLATE
    return {"t5": t5, "qwen3": qwen}


def write_t5(tokenizer: Any) -> None:
    (FOLDER / "t5-tokenizer.json").write_text(tokenizer.backend_tokenizer.to_str() + "\n")
    write_vectors(tokenizer, texts(150, T5_FRAGMENTS), FOLDER / "tokens.json")
    encoder = flows.encoder(CASES["models"]["flux1"]["text_encoder_2"], SEED)
    values = ggufs.write_t5(FOLDER / "t5.gguf", encoder, FOLDER / "spiece.model", ggufs.in_turn())
    encoder.load_state_dict(values | {"encoder.embed_tokens.weight": values["shared.weight"]})
    # So many tokens reach the longest kind of distance.
    ids = torch.randint(512, (1, 100), generator=torch.manual_seed(0))
    save_file({"input_ids": ids, "hidden_states": encoder(ids).last_hidden_state}, FOLDER / "t5.safetensors")


def write_steps(name: str, config: dict[str, Any]) -> None:
    """A step of a GGUF in the makers' names, and one of the seeded model with a LoRA in kohya's."""
    tokens = 77 + 3 if name == "sd3" else 3
    model = flows.transformer(config, SEED)
    flows.load_original(
        model, ggufs.write_transformer(FOLDER / f"{name}.gguf", flows.original(model), ggufs.in_turn())
    )
    save_file(flows.step(model, 4, 6, tokens), FOLDER / f"{name}-gguf.safetensors")
    model = flows.transformer(config, SEED)
    save_file(flows.add_lora(model, "kohya"), FOLDER / f"{name}.lora")
    save_file(flows.step(model, 4, 6, tokens), FOLDER / f"{name}-lora.safetensors")


def main() -> None:
    write_pieces()
    tokenizers = small_tokenizers()
    write_t5(tokenizers["t5"])
    Image.open(REFERENCES / "real-ddpm-ddim.png").resize((24, 16)).save(FOLDER / "start.png")
    hole = Image.new("L", (24, 16))
    ImageDraw.Draw(hole).rectangle((6, 2, 15, 11), fill=255)
    hole.save(FOLDER / "hole.png")

    shared = {"size": CASES["size"], "max-tokens": CASES["max_tokens"]}
    for name, model in CASES["models"].items():
        write_steps(name, model["transformer"])
        components = flows.parts(model, SEED, tokenizers)
        for job_name, job in CASES["jobs"].items():
            flows.paint(components, job | shared, FOLDER).save(FOLDER / f"{name}-{job_name}.png")
    without_t5 = components | {"text_encoder_3": None, "tokenizer_3": None}
    flows.paint(without_t5, CASES["jobs"]["text"] | shared, FOLDER).save(FOLDER / "sd3-without-t5.png")


if __name__ == "__main__":
    main()
