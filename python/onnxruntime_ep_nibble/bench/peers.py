"""Who can be timed."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Peer:
    backends: tuple[str, ...]
    route: str | None = None  # through an ONNX Runtime session; the others run in PyTorch
    packages: tuple[str, ...] = ()


_BOTH = ("cpu", "cuda")
PEERS = {
    "nibble": Peer((*_BOTH, "xpu"), "ep"),
    "nibble-custom-op": Peer((*_BOTH, "xpu"), "custom_op"),
    "ort": Peer(_BOTH, "ort"),
    "ort-packed": Peer(("cuda",), "ort"),  # MatMulNBits on weights packed ahead of time for ORT's CUDA kernels
    "floor": Peer(_BOTH),  # the device's bandwidth and arithmetic rates
    "cublas": Peer(("cuda",), packages=("torch",)),
    "humming": Peer(("cuda",), packages=("torch", "humming")),
}
