"""Reads an ONNX file and its external weights, which must lie in the model's own folder."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.base.dtypes import DTYPES
from tilewright.base.files import PathLike, reading
from tilewright.errors import TilewrightError
from tilewright.frontend.packing import Codes, spread
from tilewright.ir import Constant

_NARROW: dict[int, tuple[int, bool]] = {  # the bits of each type, and whether it is signed
    onnx.TensorProto.INT4: (4, True),
    onnx.TensorProto.UINT4: (4, False),
    onnx.TensorProto.INT2: (2, True),
    onnx.TensorProto.UINT2: (2, False),
}


def dtype_name(code: int) -> str:
    try:
        name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    except KeyError:
        name = f"type {code}"
    if name not in DTYPES:
        shown = "strings" if name == "object" else name
        raise TilewrightError(f"Tensors of {shown} are not supported. Export the model in float32.")
    return name


def dtype_code(name: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))


class ModelFile:
    """Holds a parsed model. `path` is None for one that was given in memory."""

    def __init__(
        self, model: PathLike | onnx.ModelProto | bytes, data: bytes | None = None
    ) -> None:
        """Parse a model. If its file has been read already, `data` is what that held."""
        self.path: Path | None = None
        self._digest = hashlib.sha256()
        self._hashed: set[object] = set()  # a model may be imported again
        if isinstance(model, onnx.ModelProto):
            self.proto = model
        elif isinstance(model, str | os.PathLike):
            self.path = Path(model).expanduser().absolute()
            with reading(self.path, "Check the path of the model"):
                data = self.path.read_bytes() if data is None else data
            self.proto = self._parse(data)
        elif isinstance(model, bytes):
            self.proto = self._parse(model)
        else:
            raise TilewrightError(f"A model is a path or a ModelProto, not {type(model).__name__}.")
        if not (self.proto.graph.output and self.proto.opset_import):
            raise self._not_onnx("it has no graph outputs or no opset")
        self._functions = {(f.domain, f.name, f.overload): f for f in self.proto.functions}

    @property
    def title(self) -> str:
        return self.path.name if self.path else "The model"

    @property
    def metadata(self) -> dict[str, Any]:
        """Return what the file says of itself, by the names that ONNX Runtime gives those facts."""
        proto = self.proto
        return {
            "producer_name": proto.producer_name,
            "graph_name": proto.graph.name,
            "domain": proto.domain,
            "description": proto.doc_string,
            "graph_description": proto.graph.doc_string,
            "version": proto.model_version,
            "custom_metadata_map": {entry.key: entry.value for entry in proto.metadata_props},
        }

    def function(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        """Return the model's own function that a node calls, if it calls one."""
        return self._functions.get((node.domain, node.op_type, node.overload))

    @property
    def digest(self) -> str:
        """Return the hash of the file, and of all external weights read so far."""
        return self._digest.hexdigest()

    def constant(self, proto: onnx.TensorProto) -> Constant:
        """Return a weight. One of fewer than 8 bits gets a byte for each element."""
        if proto.data_type not in _NARROW:
            return Constant(self.tensor(proto))
        (bits, is_signed), count = _NARROW[proto.data_type], math.prod(proto.dims)
        stored = onnx.TensorProto()
        stored.CopyFrom(proto)
        stored.data_type, stored.dims[:] = onnx.TensorProto.UINT8, [-(-count * bits // 8)]
        codes = spread(self.tensor(stored), bits)[:count].reshape(tuple(proto.dims))
        if is_signed:
            codes = (codes << (8 - bits)).view(np.int8) >> (8 - bits)
        return Codes(np.asarray(codes), bits)

    def tensor(self, proto: onnx.TensorProto) -> np.ndarray:
        dtype = dtype_name(proto.data_type)
        try:
            if proto.data_location == onnx.TensorProto.EXTERNAL:
                return self._external(proto, dtype)
            return onnx.numpy_helper.to_array(proto)
        except ValueError as error:
            raise TilewrightError(
                f"The tensor {proto.name!r} is damaged ({error}). Export the model again."
            ) from error

    def _parse(self, data: bytes) -> onnx.ModelProto:
        if data.startswith(b"version https://git-lfs"):
            raise TilewrightError(
                f"{self.path} is a Git LFS pointer. Fetch the model: git lfs pull."
            )
        self._digest.update(data)
        try:
            return onnx.load_model_from_string(data, format="protobuf")
        except DecodeError as error:
            raise self._not_onnx("it does not parse") from error

    def _not_onnx(self, why: str) -> TilewrightError:
        return TilewrightError(
            f"{self.path or 'The model'} is truncated or not an ONNX model: {why}. "
            "Download or export it again."
        )

    def _external(self, proto: onnx.TensorProto, dtype: str) -> np.ndarray:
        if self.path is None:
            raise TilewrightError(
                f"The weights of {proto.name!r} are in an external file. Pass the model's path."
            )
        fields = {entry.key: entry.value for entry in proto.external_data}
        file = self.path.parent / fields.get("location", "")
        # Download caches link both the model and its weights into one folder of blobs.
        folders = self.path.parent.resolve(), self.path.resolve().parent
        if not any(map(file.resolve().is_relative_to, folders)):
            raise TilewrightError(
                f"The weights of {proto.name!r} are at {str(file)!r}, outside the model's folder. "
                "Save the model with its weights beside it."
            )
        count, offset = math.prod(proto.dims), int(fields.get("offset", 0))
        if not file.is_file():
            raise TilewrightError(f"The weights file {file} is missing. Copy it beside the model.")
        if min(count, offset) < 0 or offset + count * np.dtype(dtype).itemsize > _size(file):
            raise TilewrightError(
                f"The weights file {file} is too short for {proto.name!r}. Download it again."
            )
        array = np.fromfile(file, dtype, count, offset=offset)
        if (key := (file, offset, count, proto.name)) not in self._hashed:
            self._hashed.add(key)
            self._digest.update(array.view(np.uint8).data)  # bfloat16 has no buffer format
        return array.reshape(tuple(proto.dims))


def _size(file: Path) -> int:
    if not os.access(file, os.R_OK):
        raise TilewrightError(f"Cannot read the weights file {file}. Check its permissions.")
    return file.stat().st_size
