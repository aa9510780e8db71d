"""What a test runs on: a back end, or a stand-in that the process's environment has put in a GPU's place."""

import onnxruntime as ort

from onnxruntime_ep_nibble import _runtime

STAND_INS = {"mock": "cuda", "emulator": "xpu"}


class Target(_runtime.Target):
    @property
    def kind(self):
        return STAND_INS.get(self.backend, self.backend)

    def require(self):
        if self.backend == "mock" and _runtime.ORT_CUDA in ort.get_available_providers():
            raise _runtime.UnavailableError("onnxruntime-gpu would put the mock's tensors on a real GPU")
        super().require()

    def variants(self):
        """The kernel variants that the device can run."""
        return self.device().ep_metadata["variants"].split(",")
