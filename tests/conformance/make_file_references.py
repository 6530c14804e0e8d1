"""Writes a few tensors in each of PyTorch's and IREE's formats, and as safetensors to compare with."""

import argparse
import collections
import os
from typing import Any

import iree.runtime
import torch
from make_references import REFERENCES
from safetensors.torch import save_file

FOLDER = REFERENCES / "files"


class Payload:
    """Unpickling it would make a folder."""

    def __reduce__(self) -> Any:
        return os.mkdir, ("executed",)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    shared = torch.arange(60.0).reshape(3, 4, 5)
    tensors = collections.OrderedDict(
        whole=shared,
        turned=shared.permute(2, 0, 1),
        sliced=shared[1:, ::2, 3],
        expanded=torch.arange(3).expand(2, -1),
        parameter=torch.nn.Parameter(shared[0].half()),
        brain=shared[1].bfloat16(),
        double=torch.tensor(0.1, dtype=torch.float64),
        empty=torch.zeros(0, 3),
    )
    trainer: dict[Any, Any] = {
        "epoch": 2**40,
        "loss": 0.5,
        Payload: {1, 2},
        "hook": Payload(),
        "rng": b"\xff",
    }
    trainer |= {"args": argparse.Namespace(rate=-1), "states": [{0: shared}], "itself": trainer}
    checkpoint = {"state_dict": {"state_dict": tensors, "é": {"inner": shared[2]}}, "trainer": trainer}
    checkpoint["é.inner"] = shared[1]
    torch.save(checkpoint, FOLDER / "older.ckpt", _use_new_zipfile_serialization=False)
    torch.save(checkpoint, FOLDER / "archive.ckpt")
    torch.save(checkpoint, FOLDER / "protocol-5.ckpt", pickle_protocol=5)
    expected = {**tensors, "é.inner": shared[2]}
    save_file({name: x.detach().contiguous().clone() for name, x in expected.items()}, FOLDER / "expected")

    index = iree.runtime.ParameterIndex()
    iree.runtime.parameter_index_add_numpy_ndarray(index, "conv_in.weight", shared.numpy())
    index.add_splat("conv_in.bias", torch.ones(1).numpy(), 12)
    index.create_archive_file(str(FOLDER / "small.irpa"))


if __name__ == "__main__":
    main()
