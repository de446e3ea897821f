"""Reads an ONNX file and its external weights, which must lie in the model's own folder."""

import hashlib
import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from tilewright.base.dtypes import DTYPES, NARROW, limits_of
from tilewright.base.files import PathLike, reading
from tilewright.base.weights import WeightFiles, WeightFolder
from tilewright.errors import TilewrightError
from tilewright.frontend import narrow
from tilewright.ir.graph import Value


def any_dtype_name(code: int) -> str:
    """Return the name of an element type, which may be a narrow one."""
    try:
        name = onnx.helper.tensor_dtype_to_np_dtype(code).name
    except KeyError:
        name = f"type {code}"
    if name not in (*DTYPES, *NARROW):
        shown = "strings" if name == "object" else name
        raise TilewrightError(f"Tensors of {shown} are not supported. Export the model in float32.")
    return name


def dtype_name(code: int) -> str:
    """Return the name of an element type that kernels can store."""
    if (name := any_dtype_name(code)) in NARROW:
        raise TilewrightError(
            f"Tensors of {name} are supported only as weights, and as what Cast and QuantizeLinear "
            f"give within a model. Export this one as {NARROW[name]}, and cast it."
        )
    return name


def dtype_code(name: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(name))


class ModelFile:
    """Holds a parsed model. `path` is None for one that was given in memory."""

    def __init__(
        self,
        model: PathLike | onnx.ModelProto | bytes,
        data: bytes | None = None,
        weights: WeightFiles | None = None,
    ) -> None:
        """Parse a model. `data` is the file's contents, if the caller has already read them.

        External weights come from `weights`, or else from the model's folder.
        """
        self.path: Path | None = None
        self._digest = hashlib.sha256()
        self._hashed: set[object] = set()  # weights are hashed once, even if imported again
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
        self._weights = weights or (WeightFolder.beside(self.path) if self.path else None)
        self._graph, self._initializers = self.proto.graph, dict[str, Value]()
        self._functions = {(f.domain, f.name, f.overload): f for f in self.proto.functions}

    @property
    def title(self) -> str:
        return self.path.name if self.path else "The model"

    @property
    def metadata(self) -> dict[str, Any]:
        """Return the model's metadata, under the names that ONNX Runtime uses."""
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

    def initializers(self, graph: onnx.GraphProto) -> dict[str, Value]:
        """Return a graph's weights. Those of the main graph are read once for all its imports."""
        if graph is self._graph and self._initializers:
            return self._initializers
        weights = {tensor.name: self.constant(tensor) for tensor in graph.initializer}
        self._initializers = weights if graph is self._graph else self._initializers
        return weights

    def constant(self, proto: onnx.TensorProto) -> Value:
        return narrow.constant(self.tensor(proto))

    def tensor(self, proto: onnx.TensorProto) -> np.ndarray:
        dtype, is_external = any_dtype_name(proto.data_type), proto.data_location == proto.EXTERNAL
        try:
            if is_external and dtype in NARROW:
                proto = self._with_packed_data(proto, dtype)
            elif is_external:
                return self._external(proto, dtype)
            return onnx.numpy_helper.to_array(proto)
        except ValueError as error:
            raise TilewrightError(
                f"The tensor {proto.name!r} is damaged: its data does not fit its type and shape. "
                "Export the model again."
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

    def _with_packed_data(self, proto: onnx.TensorProto, dtype: str) -> onnx.TensorProto:
        """Return a copy of an external tensor of a narrow type, with its packed bytes inlined."""
        bits = limits_of(dtype).bits
        count = -(-math.prod(proto.dims) * bits // 8)
        octets = onnx.TensorProto(name=proto.name, dims=[count], external_data=proto.external_data)
        data = self._external(octets, "uint8").tobytes()
        return onnx.TensorProto(data_type=proto.data_type, dims=proto.dims, raw_data=data)

    def _external(self, proto: onnx.TensorProto, dtype: str) -> np.ndarray:
        if self._weights is None:
            raise TilewrightError(
                f"The weights of {proto.name!r} are in an external file. Pass the model's path."
            )
        fields = {entry.key: entry.value for entry in proto.external_data}
        place = proto.name, fields.get("location", ""), int(fields.get("offset", 0))
        data = self._weights.read(*place, math.prod(proto.dims) * np.dtype(dtype).itemsize)
        if (key := (*place, data.size)) not in self._hashed:
            self._hashed.add(key)
            self._digest.update(data.data)
        return data.view(dtype).reshape(tuple(proto.dims))
