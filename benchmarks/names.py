"""Who takes part, and which of them this machine has."""

import os
from importlib.util import find_spec

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
PEERS = ("numpy", "plain", "torch", "onnxruntime", "jax", "numexpr", "numba", "opencv", "bottleneck", "torch.compile")
PEERS += ("openvino", "litert", "pillow", "cykooz", "transformers")
# Yardsticks that do another job than the one being checked, or repeat a job that is checked elsewhere.
BASELINES = ("copy", "np.exp", "np.add", "one-thread", "tenth", "ordinary", "repeated", "small", "np.asarray")
BASELINES += ("kernel", "arguments", "array")

MODULES = {name: [name] for name in ("torch", "jax", "numexpr", "numba", "bottleneck")}
MODULES |= {"onnxruntime": ["onnxruntime", "onnx"], "opencv": ["cv2"], "torch.compile": ["torch"]}
MODULES |= {"openvino": ["openvino", "onnx"], "litert": ["ai_edge_litert"]}
MODULES |= {"pillow": ["PIL"], "cykooz": ["cykooz_resizer"], "transformers": ["transformers"]}


def absent():
    """The contestants that cannot run here, each with the reason."""
    return {
        name: f"{module} is not installed"
        for name, modules in MODULES.items()
        for module in modules
        if not find_spec(module)
    }
