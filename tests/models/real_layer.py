"""Captures one of Granite's QMoE nodes with the activations of a real prompt, and checks it against the reference.

Opt-in, since capturing downloads the model. A captured folder is small and checking it needs only NumPy, onnx, ONNX
Runtime and the plugin, so it can be taken to a machine that has a GPU. docs/models.md has the commands.
"""

import argparse
import os
import sys
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import onnxruntime_ep_nibble
from nibble_models.folder import GRAPH_FILE
from nibble_models.placement import describe_nodes
from onnxruntime_ep_nibble.nodes.reference import Node, evaluate, tolerance, worst_row_error

from .running import first_step, plain_session

ACTIVATIONS_FILE = "activations.npz"


def capture(export, tokens, layer, destination):
    model = onnx.load(export / GRAPH_FILE)
    node = [node for node in model.graph.node if node.op_type == "QMoE"][layer]
    fed = list(node.input[:2])
    model.graph.output.extend(helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in fed)
    x, logits = plain_session(model.SerializeToString()).run(fed, first_step(export, tokens))

    node.input[:2] = ["x", "logits"]
    activations = {"x": x[0], "logits": logits}
    inputs = [
        helper.make_tensor_value_info(k, TensorProto.FLOAT, ["tokens", v.shape[1]]) for k, v in activations.items()
    ]
    output = helper.make_tensor_value_info(node.output[0], TensorProto.FLOAT, None)
    weights = [tensor for tensor in model.graph.initializer if tensor.name in node.input]
    graph = helper.make_graph([node], "layer", inputs, [output], weights)
    destination.mkdir(parents=True)
    single = helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version)
    onnx.save(single, destination / GRAPH_FILE)
    np.savez(destination / ACTIVATIONS_FILE, **activations)


def check(folder, device):
    """Runs the last 1, 4, 16, 64 and all tokens, since the kernel depends on their number."""
    model = onnx.load(folder / GRAPH_FILE)
    activations = dict(np.load(folder / ACTIVATIONS_FILE))
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    expected = evaluate(Node.from_onnx(model.graph.node[0], weights | activations))

    session = onnxruntime_ep_nibble.session(folder / GRAPH_FILE, device)
    provider, nodes = session.get_providers()[0], describe_nodes(session)
    limit = tolerance(activations["x"].dtype, on_gpu="Cpu" not in provider)
    print(f"{provider} runs {nodes}; the limit on a row's error is {limit:.0e}")
    passed = nodes == "1 of 1 QMoE"
    for count in sorted({min(count, len(expected)) for count in (1, 4, 16, 64, len(expected))}):
        (found,) = session.run(None, {name: rows[-count:] for name, rows in activations.items()})
        error = worst_row_error(found, expected[-count:])
        print(f"{count:4} tokens: worst row error {error:.1e}")
        passed &= error <= limit
    print("passed" if passed else "FAILED")
    return passed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["capture", "check"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layer", type=int, default=12, help="the layer to capture (default: %(default)s)")
    parser.add_argument("--device", default="auto", help="the device to check (default: %(default)s)")
    arguments = parser.parse_args()
    if arguments.action == "check":
        return 0 if check(arguments.folder, arguments.device) else 1

    # Imported here, so that checking does not need their libraries.
    from nibble_models.chat import Chat
    from nibble_models.hub import DEFAULT_MODEL, find_export

    export = find_export(DEFAULT_MODEL)
    prompt = "Summarize this text.\n\n" + Path(__file__).with_name("prose.txt").read_text(encoding="utf-8")
    capture(export, Chat(export).encode(prompt), arguments.layer, arguments.folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
