"""Writes the Stable Diffusion values that `cargo test` compares with, from diffusers and transformers.

Run it through `tests/conformance/run references`.
"""

import json
import random

import add_ons
import pipelines
import weighted
from make_references import REFERENCES, ROOT
from PIL import Image, ImageDraw
from safetensors.torch import save_file

FOLDER = REFERENCES / "stable-diffusion"
CASES = json.loads((FOLDER / "cases.json").read_text())
SEED = json.loads((REFERENCES / "cases.json").read_text())["seed"]

TEXTS = [
    "",
    " A photo of\tan  ASTRONAUT,\r\nriding\u00a0a\u3000horse. ",
    "don't she's WE'LL 'tis rock'n'roll ''s it\u2019s !'s",
    "café cafe\u0301 naïve ÅNGSTRÖM straße İstanbul ΟΔΟΣ ǅ ﬁ",
    "1234 3.14 4k 8K½ ²³ Ⅻ ٣٤",
    "東京の夜 서울 москва مرحبا नमस्ते สวัสดี",
    "🪁 👩\u200d👩\u200d👧 🇯🇵 ❤\ufe0f :-) \u200b\x00\x1f\x7f\x85",
    "wow!!! (masterpiece:1.2), [a|b] &amp; <b> \\ _x_ a!b",
    "a<|endoftext|>b <|startoftext|> !<|endoftext|>!",
    "a" * 41 + " supercalifragilisticexpialidocious " + "-" * 37,
]

PROMPTS = [
    "a (((house:1.3)) [on] a (hill:0.5), sun, (((sky))).",
    "(unbalanced",
    "a \\(literal\\] (smile :) ) <lora:style:0.8> BREAK (é:-1) (:2) (a:1e1)",
]
FRAGMENTS = [
    "(",
    "(",
    ")",
    ")",
    "[",
    "]",
    ":",
    ":1.5)",
    ": -.5 )",
    "\\",
    " BREAK ",
    "BREAK",
    "cat ",
    "é",
    "<a:b>",
    "<",
]


def main() -> None:
    mask = Image.new("L", (16, 16))
    ImageDraw.Draw(mask).ellipse((3, 2, 14, 11), fill=255)
    mask.save(REFERENCES / "mask.png")

    for name, job in CASES["jobs"].items():
        model = CASES["models"][job["model"]]
        parts = pipelines.parts(model | {"unet": model["unet"] | job.get("unet", {})}, SEED)
        files = {flag: REFERENCES / job["flags"][flag] for flag in ("image", "mask") if flag in job["flags"]}
        options = job.get("compile", {})
        if "lora" in options:
            path, weight = options["lora"].split(":")
            add_ons.adapter(parts, FOLDER / path, float(weight))
        if "embedding" in options:
            add_ons.inversion(parts, FOLDER / options["embedding"])
        settings = (
            job["flags"] | files | options | ({"pipeline": job["pipeline"]} if "pipeline" in job else {})
        )
        scheduler = CASES["scheduler"] | job.get("scheduler", {})
        scheduler = {key: value for key, value in scheduler.items() if value is not None}
        pipelines.paint(parts, scheduler, settings).save(FOLDER / f"{name}.png")

    rng = random.Random(0)
    prompts = PROMPTS + ["".join(rng.choices(FRAGMENTS, k=rng.randrange(1, 12))) for _ in range(120)]
    readings = [
        {"text": text} | {name: parse(text) for name, parse in weighted.PARSERS.items()} for text in prompts
    ]
    lines = ",\n".join(json.dumps(reading) for reading in readings)
    (ROOT / "runtime" / "vectors" / "prompts.json").write_text(f"[\n{lines}\n]\n")

    parts = pipelines.parts(CASES["models"]["sdxl"], SEED)
    for stage in ("text_encoder", "text_encoder_2"):
        save_file(pipelines.text_stage(parts, stage, "a red kite!"), FOLDER / f"{stage}.safetensors")
    save_file(pipelines.unet_stage(parts["unet"], (5, 7), 90), FOLDER / "unet.safetensors")

    vectors = []
    for pad in ("<|endoftext|>", "!"):
        tokenizer = pipelines.tokenizer(pad)
        vectors += [
            {"pad": pad, "text": text, "ids": tokenizer(text, add_special_tokens=False).input_ids}
            for text in TEXTS
        ]
    lines = ",\n".join(json.dumps(vector) for vector in vectors)
    (ROOT / "runtime" / "vectors" / "tokens.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
