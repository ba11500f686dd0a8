"""An `.onnx` file, or its bytes, as a `Model`."""

import io
import os
import stat
from pathlib import Path
from typing import BinaryIO

from tailfuse import _extras, _foreign, _paths
from tailfuse._core import Error
from tailfuse._locks import importing
from tailfuse.onnx import onnx_package, outline, proto, scopes, simplify, support, tensors
from tailfuse.onnx.model import Model

_LARGEST_FILE = (2 << 30) - 1  # Protobuf's limit.
_OLDEST_OPSET = 6  # The converter's step from 6 to 7 refuses symbolic shapes and most broadcasts.
_LFS_POINTER = b"version https://git-lfs"


def _size(file: BinaryIO) -> int:
    if (size := file.seek(0, os.SEEK_END)) > _LARGEST_FILE:
        raise Error("an ONNX file holds less than 2 GiB; larger weights go in external data")
    file.seek(0)
    if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
        raise Error("it is a Git LFS pointer, not the model: run `git lfs pull`")
    return size


def _parse(data: bytes) -> proto.Model:
    if not (model := proto.Model.decode(data)).graph.output:
        raise Error(f"{proto.DAMAGED}: it has no outputs")
    return model


def _opset(model: proto.Model) -> int:
    if (opset := scopes.own_opset(model.opset_import)) is not None:
        return opset
    if not any(node.domain in scopes.OWN_DOMAINS for node in model.graph.node):
        return int(onnx_package.imported().defs.onnx_opset_version())
    if model.ir_version >= 3:
        raise Error(f"{proto.DAMAGED}: it names no opset")
    return 1  # As before opsets had names.


def _upgraded(file: BinaryIO, opset: int) -> proto.Model:
    """The converter takes the whole model, with its weights."""
    onnx = onnx_package.imported()
    file.seek(0)
    try:
        old = onnx.ModelProto.FromString(file.read())
        if scopes.own_opset(old.opset_import) is None:
            old.opset_import.add(version=opset)
        upgraded = onnx.version_converter.convert_version(old, _OLDEST_OPSET)
    except onnx_package.failures() as error:
        raise Error(f"onnx cannot convert it from opset {opset}: {error}") from error
    return _parse(upgraded.SerializeToString())


def _unfolded(store: tensors.Store, source: str) -> Model:
    data = outline.read(store.file, _size(store.file))
    parsed = _parse(data)
    graph, opset = parsed.graph, _opset(parsed)
    if opset < _OLDEST_OPSET:
        graph, opset = _upgraded(store.file, opset).graph, _OLDEST_OPSET
    body = scopes.read(graph, parsed.functions, opset, store)
    imports = (*parsed.opset_import, *(x for each in parsed.functions for x in each.opset_import))
    domains = {x.domain: x.version for x in reversed(imports) if x.domain not in scopes.OWN_DOMAINS}
    return Model(
        source,
        opset,
        body.inputs,
        simplify.pruned(body),
        output_dims=[scopes.port(each).dims for each in graph.output],
        outline=data,
        output_kinds=body.output_kinds,
        domains=list(domains.items()),
    )


def _prepared(model: Model, *, falls_back: bool) -> Model:
    model, verdict = support.judged(model, falls_back=falls_back)
    if not verdict.faults:
        return simplify.folded(model)
    if not falls_back:
        raise Error(f"{verdict}{support.REMEDY}")
    with importing:
        from tailfuse.onnx.fallback import partition

    _extras.require("onnxruntime", ["onnxruntime"], f"{verdict}; the fallback")
    return partition.split(model, takes_constants=True)


def _read(file: BinaryIO, folder: Path | None, source: str, falls_back: bool) -> Model:
    try:
        return _prepared(_unfolded(tensors.Store(file, folder), source), falls_back=falls_back)
    except Error as error:
        raise Error(f"{source}: {_foreign.described(file) or error}") from error


def read_model(path: Path, *, falls_back: bool = False) -> Model:
    with path.open("rb") as file:
        is_regular = stat.S_ISREG(os.fstat(file.fileno()).st_mode)
        seekable = file if is_regular else io.BytesIO(file.read(_LARGEST_FILE + 1))
        return _read(seekable, path.parent, _paths.shown(path), falls_back)


def read_bytes(data: bytes, folder: Path | None = None, *, falls_back: bool = False) -> Model:
    """`folder` holds any external data."""
    return _read(io.BytesIO(data), folder, "<bytes>", falls_back)
