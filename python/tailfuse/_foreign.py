"""Files of other frameworks that get taken for models, and what to do with each."""

import os
from pathlib import Path
from typing import BinaryIO

from tailfuse import _paths
from tailfuse._core import Error

_ZIP = b"PK\x03\x04"
_OLD_CHECKPOINT = b"\x80\x02\x8a\x0al\xfc\x9cF\xf9 j\xa8P\x19"  # A pickle of torch.save's number.
_END_BYTES = 1 << 20  # A zip file lists its members at its end.

_REMEDY = (
    'run it with torch.compile(model, backend="tailfuse"), '
    'or write an ONNX model with torch.onnx.export(model, inputs, "net.onnx")'
)
_EXPORTED = (
    f"it is an archive of torch.export: take torch.export.load(path).module(), and {_REMEDY}"
)
_SCRIPTED = f"it is a TorchScript archive: take the model that it was made from, and {_REMEDY}"
_CHECKPOINT = f"it is a PyTorch checkpoint, with no graph: load it into its model, and {_REMEDY}"
_ORT = "it is in ONNX Runtime's own format: load the .onnx model that it was made from"
_MEMBERS = {  # The first that an archive has decides.
    b"archive_format": _EXPORTED,
    b"serialized_exported_program.json": _EXPORTED,
    b"/constants.pkl": _SCRIPTED,
    b"/data.pkl": _CHECKPOINT,
}
_SUFFIXES = {".pt2": _EXPORTED, ".pt": _CHECKPOINT, ".pth": _CHECKPOINT, ".ort": _ORT}


def described(file: BinaryIO, suffix: str = "") -> str | None:
    """For a file that could not be read as a model. Nothing in it is unpickled."""
    file.seek(0)
    head = file.read(len(_OLD_CHECKPOINT))
    if head == _OLD_CHECKPOINT:
        return _CHECKPOINT
    if head[4:8] == b"ORTM":
        return _ORT
    file.seek(max(file.seek(0, os.SEEK_END) - _END_BYTES, 0))
    end = file.read(_END_BYTES) if head.startswith(_ZIP) else b""
    found = (what for member, what in _MEMBERS.items() if member in end)
    return next(found, _SUFFIXES.get(suffix.lower()))


def refuse(path: Path) -> None:
    """Raises if the file is one of these."""
    if path.is_file():  # A pipe can be read only once.
        with path.open("rb") as file:
            if what := described(file, path.suffix):
                raise Error(f"{_paths.shown(path)}: {what}") from None
