"""Chains from preprocessing and inference code, with the shapes and types that they have there."""

import math
from typing import NamedTuple

from benchmarks.workloads import axes, inference, preprocessing, reductions, rows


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

AXIS_DATA = {(8, 50257): "float32", (100_000, 10): "float32", (300, 512, 512): "int16"}


def along_each_axis(name, workload):
    """Names such as minmax/8x50257/float32/axis0."""
    found = {}
    for shape, dtype in AXIS_DATA.items():
        choices = [*(f"axis{axis}" for axis in range(len(shape))), "whole"]
        found |= variants(name, workload, [shape], *(f"{dtype} {choice}" for choice in choices))
    return found


REDUCTIONS = {
    **variants("pooling", reductions.Pooling, [(32, 128, 384)]),
    **variants("per_image", reductions.PerImage, [(640, 640, 3)], "uint8", "float32"),
    **variants("columns", reductions.Columns, [(1_000_000, 50)], "C", "F"),
    **variants("quantise", reductions.Quantise, [(512, 4096)]),
    **along_each_axis("logsumexp", axes.LogSumExp),
    **along_each_axis("minmax", axes.MinMax),
    **along_each_axis("argmax", axes.ArgMax),
    **variants("clips", reductions.Clips, [(16, 80, 3000)]),
}

WORKLOADS = CHAINS | ROWS | REDUCTIONS
