"""One build of the library in other releases of ONNX Runtime."""
