"""Reads .onnx files, with the optional `onnx` package. Only `to_module` needs the compiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from compiler_plugin.errors import CompileError

#: `TensorProto.DataType`s that IREE's importer lacks.
_FLOAT4E2M1, _FLOAT8E8M0 = 23, 24


def is_onnx(source: bytes) -> bool:
    """A model begins with the tag of its `ir_version`, a byte that begins no MLIR."""
    return source.startswith(b"\x08")


def self_contained(source: bytes, path: Path) -> bytes:
    """The model with the weights that it keeps in other files, so that caching sees them too."""
    if b"\n\x08location" not in source:  # the key under which a tensor names its file
        return source
    with _onnx() as onnx:
        model = onnx.load_model_from_string(source)
        onnx.load_external_data_for_model(model, str(path.parent))
        return bytes(model.SerializeToString())


def to_module(source: bytes) -> Any:
    """The model as `torch.operator`s, in the current context."""
    with _onnx() as onnx:
        from iree.compiler import ir
        from iree.compiler.extras import onnx_importer

        model = onnx.load_model_from_string(source)
        attributes = [each for node in model.graph.node for each in node.attribute]
        for tensor in (*model.graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
            if onnx.external_data_helper.uses_external_data(tensor):
                raise CompileError(
                    "this ONNX model keeps its weights in other files; pass its Path"
                )
            if not tensor.HasField("raw_data"):  # the importer reads FP8 in no other form
                array = onnx.numpy_helper.to_array(tensor)
                tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
        onnx.checker.check_model(model)
        inferred = onnx.shape_inference.infer_shapes(model, strict_mode=True, data_prop=True)
        known = onnx_importer.ELEM_TYPE_TO_IR_TYPE_CB
        known.setdefault(_FLOAT4E2M1, ir.Float4E2M1FNType.get)
        known.setdefault(_FLOAT8E8M0, ir.Float8E8M0FNUType.get)
        information = onnx_importer.ModelInfo(inferred)
        module = information.create_module(context=ir.Context.current)
        graph = information.main_graph
        onnx_importer.NodeImporter.define_function(graph, module.operation).import_all()
    module.operation.verify()
    return module


@contextmanager
def _onnx() -> Iterator[Any]:
    try:
        import onnx
    except ImportError:
        raise CompileError("an ONNX model needs the onnx package: pip install onnx") from None
    try:
        yield onnx
    except (CompileError, ImportError):
        raise
    except Exception as error:  # protobuf's, onnx's and the importer's have no common base
        detail = str(error).strip().partition("\n")[0]
        raise CompileError(f"cannot read the ONNX model: {detail}") from None
