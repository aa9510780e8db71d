"""A program that says when steps with experts on the host are under way, and ends in the middle of one."""

import ctypes
import os
import signal
import sys
import threading

import onnxruntime_ep_nibble as nibble

folder, how = sys.argv[1:]
model = nibble.load(folder, "cuda", host_experts="0.75")
stream = model.stream([1, 2], ignore_eos=True)
next(stream), next(stream)
if how == "leaked":
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((model, stream)))
elif how == "daemon":
    threading.Thread(target=lambda: list(stream), daemon=True).start()
print("running", flush=True)
if how == "stopped":
    os.kill(os.getpid(), signal.SIGSTOP)
    next(stream), next(stream)
elif how == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
