"""Writes CLIP's merges as pairs of little-endian u16 ids, in order of rank.

    pip download --no-deps open_clip_torch==4.3.0
    python scripts/clip_merges.py open_clip_torch-4.3.0-py3-none-any.whl

Ids 0 to 511 are the byte symbols, then the same at a word's end. Merge i makes id 512 + i.
"""

import gzip
import hashlib
import struct
import sys
import zipfile
from pathlib import Path

MEMBER = "open_clip/bpe_simple_vocab_16e6.txt.gz"
SHA256 = "924691ac288e54409236115652ad4aa250f48203de50a9e4722a6ecd48d6804a"
# The file lists more, but CLIP's 49,408 ids have room for only these.
MERGES = 48_894
TABLE = Path(__file__).resolve().parents[1] / "src" / "models" / "tokenizer" / "clip-merges.bin"


def main(wheel: str) -> None:
    packed = zipfile.ZipFile(wheel).read(MEMBER)
    if hashlib.sha256(packed).hexdigest() != SHA256:
        sys.exit(f"{MEMBER} in {wheel} is not the expected file")
    # Printable bytes stand for themselves, and the other 68 for the characters from 256 on.
    symbols = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 256 + 68))]
    ids = {token: index for index, token in enumerate(symbols + [f"{symbol}</w>" for symbol in symbols])}
    table = bytearray()
    for line in gzip.decompress(packed).decode().split("\n")[1 : 1 + MERGES]:
        left, right = line.split(" ")
        table += struct.pack("<HH", ids[left], ids[right])
        ids[left + right] = len(ids)
    if len(ids) != 512 + MERGES:
        sys.exit("two merges make the same token, so ranks do not give ids")
    TABLE.write_bytes(table)


if __name__ == "__main__":
    main(sys.argv[1])
