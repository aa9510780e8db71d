"""Writes dequantized_files.tar.xz: one small MLP, as ONNX Runtime's quantizer and Olive's pass write its weights.

It needs olive-ai, with what that needs:

    OLIVE_DISABLE_TELEMETRY=1 python -m tests.ops.write_dequantized_files
"""

import itertools
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
from olive.model import ONNXModelHandler
from olive.passes.olive_pass import create_pass_from_dict
from olive.passes.onnx.mnb_to_qdq import MatMulNBitsToQDQ
from onnxruntime.quantization import QuantFormat
from onnxruntime.quantization.matmul_nbits_quantizer import DefaultWeightOnlyQuantConfig, MatMulNBitsQuantizer

from .dequantized import Products

BOTH = (False, True)


def quantized(form, symmetric, inner=16, **settings):
    """The second product has one block, or a part of one."""
    net = Products()
    hidden = net.op("Add", [net.times(net.row(64, inner)), net.row(inner)], np.add)
    net.returning(net.times(net.row(inner, 8), hidden))
    config = DefaultWeightOnlyQuantConfig(32, symmetric, None, form, **settings)
    quantizer = MatMulNBitsQuantizer(onnx.load_from_string(net.model()), algo_config=config)
    quantizer.process()
    return quantizer.model.model


def write_all(folder, scratch):
    for symmetric, whole in itertools.product(BOTH, BOTH):
        model = quantized(QuantFormat.QDQ, symmetric, channel_wised_quantize=whole)
        onnx.save(model, folder / f"ort-symmetric={symmetric}-per_channel={whole}.onnx")
    for bits, symmetric, signed, transposed in itertools.product((4, 8), BOTH, BOTH, BOTH):
        name = f"olive-{bits}-symmetric={symmetric}-signed={signed}-transposed={transposed}.onnx"
        onnx.save(quantized(QuantFormat.QOperator, symmetric, bits=bits), scratch / "source.onnx")
        settings = {"use_signed_int": signed, "use_transpose_op": transposed}
        rewrite = create_pass_from_dict(MatMulNBitsToQDQ, settings, disable_search=True)
        shutil.copy(rewrite.run(ONNXModelHandler(scratch / "source.onnx"), scratch / name).model_path, folder / name)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as files, tempfile.TemporaryDirectory() as temporary:
        write_all(Path(files), Path(temporary))
        shutil.make_archive(str(Path(__file__).with_name("dequantized_files")), "xztar", files)
