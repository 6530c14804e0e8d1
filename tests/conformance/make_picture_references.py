"""Writes the picture files that `cargo test` reads, with what Pillow makes of each.

Run it through `tests/conformance/run references`.
"""

import io
import json
import struct
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

REFERENCES = Path(__file__).resolve().parents[1] / "references"
FOLDER = REFERENCES / "pictures"
START_OF_SCAN = b"\xff\xda"


def saved(picture: Any, form: str, **settings: Any) -> bytes:
    file = io.BytesIO()
    picture.save(file, form, **settings)
    return file.getvalue()


def read(contents: bytes) -> Any:
    """The upright picture, or None where Pillow refuses the file."""
    try:
        return ImageOps.exif_transpose(Image.open(io.BytesIO(contents))).convert("RGB")
    except OSError:
        return None


def exif(thumbnail: bytes) -> bytes:
    """Orientation 6, and then a directory that points to the thumbnail."""
    first = struct.pack("<HHHIII", 1, 0x112, 3, 1, 6, 26)
    second = struct.pack("<HHHIIHHIII", 2, 0x201, 4, 1, 56, 0x202, 4, 1, len(thumbnail), 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + first + second + thumbnail


def overwritten(contents: bytes, position: int, patch: bytes) -> bytes:
    return contents[:position] + patch + contents[position + len(patch) :]


def main() -> None:
    picture = Image.open(REFERENCES / "real-ddpm-ddim.png").convert("RGB")
    baseline = saved(picture, "JPEG")
    progressive = saved(picture, "JPEG", progressive=True)
    png = saved(picture, "PNG")
    whole = {
        "baseline.jpg": baseline,
        "progressive.jpg": progressive,
        "thumbnail.jpg": saved(picture, "JPEG", exif=exif(saved(picture.resize((8, 8)), "JPEG"))),
        "restarts.jpg": saved(picture, "JPEG", restart_marker_blocks=1),
        "cmyk.jpg": saved(picture.convert("CMYK"), "JPEG"),
        "trailing.jpg": baseline + b"more \xff\xd8\xff\x05",
        "stray.jpg": baseline.replace(START_OF_SCAN, b"stray\xff\xff" + START_OF_SCAN),
        "two.mpo": saved(picture, "MPO", save_all=True, append_images=[picture.rotate(90)]),
        "plain.png": png,
        "lossy.webp": saved(picture, "WEBP"),
        "lossless.webp": saved(picture, "WEBP", lossless=True),
        "trailing.webp": saved(picture, "WEBP") + b"more",
    }
    damaged = {
        "marker.jpg": overwritten(baseline, len(baseline) - 50, b"\xff\x55"),
        "restarted.jpg": baseline[:-50] + baseline,
        "table.jpg": overwritten(progressive, progressive.rindex(b"\xff\xc4") + 5, b"\xfe" * 16),
        "scan.jpg": overwritten(progressive, progressive.rindex(START_OF_SCAN) + 5, b"\x77"),
        "zeros.png": overwritten(png, len(png) // 2, bytes(64)),
    }

    FOLDER.mkdir(exist_ok=True)
    refused_lengths = {}
    for name, contents in whole.items():
        (FOLDER / name).write_bytes(contents)
        read(contents).save(FOLDER / f"{name}.read.png")
        size = len(contents)
        lengths = [*range(20, size, size // 8), size - 30, size - 3, size - 2, size - 1]
        refused_lengths[name] = [length for length in lengths if read(contents[:length]) is None]
    for name, contents in damaged.items():
        assert read(contents) is None, name
        (FOLDER / name).write_bytes(contents)
    verdicts = {"refused_lengths": refused_lengths, "damaged": list(damaged)}
    (FOLDER / "verdicts.json").write_text(json.dumps(verdicts) + "\n")


if __name__ == "__main__":
    main()
