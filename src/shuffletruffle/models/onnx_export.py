"""Exporting a classifier as one ONNX file, with its preprocessing and class names."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from io import StringIO
from pathlib import Path

import torch
from torch import Tensor, nn

from shuffletruffle.errors import UserError, import_extra
from shuffletruffle.files import open_atomic
from shuffletruffle.models.class_names import list_class_names
from shuffletruffle.models.classifier import Classifier
from shuffletruffle.models.onnx_preprocessing import resize_and_crop, sort_patches

OPSET_VERSION = 18
MAX_FILE_BYTES = 2**31  # The limit of a protobuf message.
DYNAMIC_AXES = {0: "batch", 1: "height", 2: "width"}


class OnnxClassifier(nn.Module):
    """Maps uint8 NHWC images of any size to the logits of `model`, with only operators that ONNX has."""

    def __init__(self, model: Classifier) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        pixels = resize_and_crop(images, self.model.blueprint.inputs.framing)
        if self.model.patch_size:
            pixels = sort_patches(pixels, self.model.patch_size)
        return self.model.head(self.model.embed_arranged(pixels))


def export_onnx(model: Classifier, path: Path) -> None:
    """Write `model`, which is on the CPU and in eval mode, to the ONNX file `path`, atomically."""
    require_exportable(model)
    if path.suffix != ".onnx":
        raise UserError(f"the name of the ONNX file must end in .onnx, but is {path}")
    import_extra("onnxscript", "onnx")
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    if path.exists() and not is_earlier_export(path):
        raise UserError(f"{path} exists, and was not written by this command. Move it, or choose another name")
    with open_atomic(path) as file:  # An unwritable `path` fails before the slow conversion.
        program = convert_to_onnx(model)
        ClearMetadataAndDocStringPass()(program.model)  # The nodes have stack traces, with local paths.
        program.model.metadata_props.update(
            classes=json.dumps(list_class_names(model)),
            image_size=json.dumps(model.image_size),
            patch_size=json.dumps(model.patch_size),
        )
        file.write(program.model_proto.SerializeToString())


def is_earlier_export(path: Path) -> bool:
    """Return whether `path` is an ONNX file with the metadata that `export_onnx` adds."""
    import onnx
    from google.protobuf.message import DecodeError

    try:
        keys = {entry.key for entry in onnx.load(path, load_external_data=False).metadata_props}
    except (DecodeError, OSError):
        return False
    return keys >= {"classes", "image_size", "patch_size"}


def require_exportable(model: Classifier) -> None:
    if model.solver:
        raise UserError(
            "the model has a jigsaw solver, whose search cannot be exported to ONNX. "
            "Run `export` without `--onnx` to serve it with MLflow"
        )
    if not model.classes:
        raise UserError("the model outputs embeddings, and has no classes to predict")
    if sum(tensor.nbytes for tensor in model.state_dict().values()) >= MAX_FILE_BYTES:
        raise UserError("the model's weights exceed 2 GiB, which is the limit of an ONNX file")


def convert_to_onnx(model: Classifier) -> "torch.onnx.ONNXProgram":
    example = (torch.zeros(2, 5, 7, 3, dtype=torch.uint8),)
    try:
        with suppress_exporter_output():
            # Unlike `torch.onnx.export`, this raises if the network supports only the example's batch size.
            dynamic_shapes = (dict.fromkeys(DYNAMIC_AXES, torch.export.Dim.DYNAMIC),)
            traced = torch.export.export(OnnxClassifier(model).eval(), example, dynamic_shapes=dynamic_shapes)
            program = torch.onnx.export(
                traced,
                input_names=["images"],
                output_names=["logits"],
                dynamic_shapes=(DYNAMIC_AXES,),
                opset_version=OPSET_VERSION,
                verbose=False,
            )
    except Exception as error:  # The tracer and the converter raise many exception types.
        raise UserError(
            f"cannot convert the network to ONNX: {describe_cause(error)}\n"
            "It must use only ONNX's operators, and neither call `len` on a batch nor branch on a tensor's values"
        ) from error
    assert program
    return program


def describe_cause(error: BaseException) -> str:
    while error.__cause__:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]


@contextmanager
def suppress_exporter_output() -> Iterator[None]:
    """Hide torch's warnings about its own internals, and the partial graph that it prints after an error."""
    with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
        yield
