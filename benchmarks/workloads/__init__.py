"""Chains from preprocessing and inference code, with the shapes and types that they have there."""

import math
from typing import NamedTuple

from benchmarks.workloads import inference, preprocessing, rows


class Variant(NamedTuple):
    workload: type
    shape: tuple
    options: tuple = ()

    @property
    def size(self):
        return math.prod(self.shape)

    def build(self):
        return self.workload(self.shape, *self.options)


def variants(name, workload, shapes, *option_sets):
    """Names such as image/224x224x3/chw."""
    return {
        "/".join([name, "x".join(map(str, shape)), *options]): Variant(workload, shape, options)
        for shape in shapes
        for options in map(tuple, map(str.split, option_sets or [""]))
    }


CHAINS = {
    **variants("image", preprocessing.Image, [(224, 224, 3), (640, 640, 3), (32, 224, 224, 3)], "hwc", "chw", "bgr"),
    **variants("image", preprocessing.Image, [(640, 640, 3)], "hwc float16", "chw float16", "bgr float16"),
    **variants("ct_window", preprocessing.CtWindow, [(300, 512, 512)], "float32", "uint8", "memmap"),
    **variants("tabular", preprocessing.Tabular, [(1_000_000, 50)], "C", "F"),
    **variants("splade", inference.Splade, [(8, 128, 30522)]),
    **variants("bias_gelu", inference.BiasGelu, [(1024, 3072), (1, 3072)]),
    **variants("swiglu", inference.Swiglu, [(512, 28672)], "float32", "float16", "bfloat16"),
    **variants("yolo/scores", inference.YoloScores, [(80, 80, 3, 85)]),
    **variants("yolo/boxes", inference.YoloBoxes, [(1, 8400, 85)]),
    **variants("small/sigmoid", inference.Sigmoid, [(100,)]),
    **variants("small/bias_relu", inference.BiasRelu, [(200, 100)]),
}

SOFTMAX_SHAPES = [(12, 512, 512), (8, 50257), (100_000, 10)]
NORM_SHAPES = [(512, 4096), (256, 384)]
ROWS = {
    **variants("log_mel", rows.LogMel, [(80, 3001)]),
    **variants("softmax/plain", rows.Softmax, SOFTMAX_SHAPES),
    **variants("softmax/masked", rows.MaskedSoftmax, SOFTMAX_SHAPES),
    **variants("norms/layer", rows.LayerNorm, NORM_SHAPES),
    **variants("norms/rms", rows.RmsNorm, NORM_SHAPES),
    **variants("norms/l2", rows.L2Norm, NORM_SHAPES),
}

WORKLOADS = CHAINS | ROWS
