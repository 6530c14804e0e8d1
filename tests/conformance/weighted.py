"""Prompts with weights, by the rules of AUTOMATIC1111's web UI and of ComfyUI.

Neither tool is a package, so their rules are written out here, apart from diffc's own reading of them.
"""

import re
from typing import Any

import torch

Pieces = list[tuple[str, float]]
Chunk = list[tuple[int, float]]

ROOM = 75
A1111_TOKEN = re.compile(r"\\(?P<escaped>[][()\\]?)|:\s*(?P<weight>[+-]?[.\d]+)\s*\)|[][():]|[^][()\\:]+")


def a1111_pieces(prompt: str) -> Pieces:
    texts: list[str] = []
    weights: list[float] = []
    opened: dict[str, list[int]] = {"(": [], "[": []}

    def scale(start: int, factor: float) -> None:
        weights[start:] = [weight * factor for weight in weights[start:]]

    for match in A1111_TOKEN.finditer(re.sub(r"<\w+:[^>]+>", "", prompt)):
        token = match[0]
        if match["escaped"] is not None:
            texts.append(match["escaped"])
            weights.append(1)
        elif token in opened:
            opened[token].append(len(texts))
        elif token.endswith(")") and opened["("]:
            scale(opened["("].pop(), float(match["weight"] or 1.1))
        elif token == "]" and opened["["]:
            scale(opened["["].pop(), 1 / 1.1)
        else:
            for index, part in enumerate(re.split(r"\b(BREAK)\b", token)):
                texts.append(part)
                weights.append(-1 if index % 2 else 1)
    for bracket, factor in [("(", 1.1), ("[", 1 / 1.1)]:
        for start in opened[bracket]:
            scale(start, factor)

    pieces: Pieces = []
    for text, weight in zip(texts, weights, strict=True):
        if pieces and pieces[-1][1] == weight:
            text = pieces.pop()[0] + text
        pieces.append((text, weight))
    return pieces


def comfy_pieces(prompt: str) -> Pieces:
    def parts(text: str) -> list[str]:
        found, depth = [""], 0
        for character in text:
            if character == "(" and depth == 0:
                found.append("")
            found[-1] += character
            depth += {"(": 1, ")": -1}.get(character, 0)
            if character == ")" and depth == 0:
                found.append("")
        return [part for part in found if part]

    def read(text: str, outer: float) -> Pieces:
        pieces: Pieces = []
        for part in parts(text):
            if not re.fullmatch(r"\(.*\)", part, re.DOTALL):
                pieces.append((part.translate({1: ")", 2: "("}), outer))
                continue
            words, _, number = part[1:-1].rpartition(":")
            try:
                weight = float(number if words else "no number")
            except ValueError:
                words, weight = part[1:-1], outer * 1.1
            pieces += read(words, weight)
        return pieces

    return read(prompt.replace("\\)", "\x01").replace("\\(", "\x02"), 1)


PARSERS = {"a1111": a1111_pieces, "comfy": comfy_pieces}


def chunks(tokenizer: Any, prompt: str, syntax: str) -> list[Chunk]:
    comma = tokenizer.convert_tokens_to_ids(",</w>")
    made: list[Chunk] = [[]]
    for text, weight in PARSERS[syntax](prompt):
        if syntax == "a1111" and (text, weight) == ("BREAK", -1):
            made.append([])
            continue
        ids = tokenizer(text, add_special_tokens=False, verbose=False).input_ids
        if syntax == "comfy" and len(ids) < 8 and len(made[-1]) + len(ids) > ROOM:
            made.append([])
        for token in ids:
            full = made[-1]
            if len(full) == ROOM:
                late_commas = [at for at in range(ROOM - 20, ROOM) if full[at][0] == comma]
                cut = late_commas[-1] + 1 if syntax == "a1111" and late_commas and token != comma else ROOM
                made[-1:] = [full[:cut], full[cut:]]
            made[-1].append((token, weight))
    return made if made[-1] or len(made) == 1 else made[:-1]


def rows(tokenizer: Any, own: list[Chunk], count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and the weights of `count` rows."""
    ids = torch.full((count, ROOM + 2), tokenizer.pad_token_id)
    weights = torch.ones(count, ROOM + 2, 1)
    for row, chunk in enumerate(own + [[]] * (count - len(own))):
        framed = [tokenizer.bos_token_id, *(token for token, _ in chunk), tokenizer.eos_token_id]
        ids[row, : len(framed)] = torch.tensor(framed)
        weights[row, 1 : 1 + len(chunk), 0] = torch.tensor([weight for _, weight in chunk])
    return ids, weights


def arguments(made: Any, job: dict[str, Any]) -> dict[str, torch.Tensor]:
    """A pipeline's arguments for a job's prompt and negative prompt, with its syntax."""
    is_xl, syntax = hasattr(made, "text_encoder_2"), job["prompt-syntax"]
    encoders = [(made.tokenizer, made.text_encoder)]
    if is_xl:
        encoders.append((made.tokenizer_2, made.text_encoder_2))
    texts = {"": job["prompt"], "negative_": job.get("negative", None if is_xl else "")}
    count = max(len(chunks(made.tokenizer, text or "", syntax)) for text in texts.values())

    def states(encoder: Any, ids: torch.Tensor) -> torch.Tensor:
        result = encoder(ids, output_hidden_states=True)
        return result.hidden_states[-2] if is_xl else result[0]

    found = {}
    for prefix, text in texts.items():
        if text is None:
            continue
        parts = []
        for tokenizer, encoder in encoders:
            ids, weights = rows(tokenizer, chunks(tokenizer, text, syntax), count)
            plain = states(encoder, ids)
            if syntax == "a1111":
                scaled = plain * weights
                parts.append(scaled * plain.mean((1, 2), keepdim=True) / scaled.mean((1, 2), keepdim=True))
            else:
                empty = states(encoder, rows(tokenizer, [], 1)[0])
                parts.append(empty + weights * (plain - empty))
        found[f"{prefix}prompt_embeds"] = torch.cat(parts, -1).flatten(0, 1)[None]
        if is_xl:
            found[f"{prefix}pooled_prompt_embeds"] = encoder(ids).text_embeds[:1]
    return found
