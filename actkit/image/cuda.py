"""Resizing on CuPy's arrays: one launch for all the images, with a thread for each result.

A thread does both passes for its own window. That repeats the first pass two to six times, by the curve's radius, but
nothing is kept in memory between the two.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import cupy
import numpy as np

from actkit.backends.cuda.codegen.printer import C_TYPES, OPTIONS
from actkit.backends.cuda.runtime import uploads
from actkit.image import weights
from actkit.image.weights import Arithmetic, Filter, Job
from actkit.ir.types import DType

_BLOCK_SIZE, _MOST_BLOCKS = 256, 1 << 16
_SOURCE = """
struct Window { int first, count; Weight weights[2]; };  // it has as many weights as its table's pitch allows
struct Dimension { long long length, source_stride, target_stride, table_pitches[2]; };
struct Record {
  const char* source;
  char* target;
  long long size, tables[2], strides[2];  // the pairs are for the first pass and the second
  Dimension dimensions[RANK];  // the one that is contiguous in the target comes first
};

extern "C" __global__ void actkit_resize(const Record* records, const char* tables, const long long blocks) {
  const Record& record = records[blockIdx.x / blocks];
  for (long long at = blockIdx.x % blocks * blockDim.x + threadIdx.x; at < record.size; at += blocks * blockDim.x) {
    const char *source = record.source, *entries[] = {tables + record.tables[0], tables + record.tables[1]};
    char* target = record.target;
    long long rest = at;
    for (const Dimension& each : record.dimensions) {
      const long long position = rest % each.length;
      rest /= each.length;
      source += position * each.source_stride;
      target += position * each.target_stride;
      for (int pass = 0; pass < 2; ++pass) entries[pass] += position * each.table_pitches[pass];
    }
    const Window &inner = *(const Window*)entries[0], &outer = *(const Window*)entries[1];
    const Weight *inner_weights = inner.weights, *outer_weights = outer.weights;
    Weight total = -0.0f;
    for (int line = 0; line < outer.count; ++line) {
      const char* pixels = source + (outer.first + line) * record.strides[1] + inner.first * record.strides[0];
      Weight sum = -0.0f;
      for (int tap = 0; tap < inner.count; ++tap)
        sum += inner_weights[tap] * Weight(*(const Pixel*)(pixels + tap * record.strides[0]));
      total += outer_weights[line] * Weight(TO_MIDDLE(sum));
    }
    *(Pixel*)target = TO_PIXEL(total);
  }
}
"""
_table = weights.cached(weights.table)


def run(filter: Filter, jobs: Sequence[Job]) -> None:
    """The jobs have one number of axes, and their arrays are on the current device."""
    records, tables, offsets = [], bytearray(), dict[Any, int]()
    for source, target, axes in jobs:
        dimensions = [[*each, 0, 0] for each in zip(target.shape, source.strides, target.strides)]
        records += [source.ctypes.data, target.ctypes.data, target.size]
        for number, axis in enumerate(axes):
            table = _table(filter, *axis[1:])
            if offsets.setdefault(axis[1:], len(tables)) == len(tables):
                tables += table.tobytes()
            records.append(offsets[axis[1:]])
            dimensions[axis.number][1], dimensions[axis.number][3 + number] = 0, table.itemsize
        records += [source.strides[axis.number] for axis in axes]
        records += [word for each in sorted(dimensions, key=lambda each: abs(each[2])) for word in each]
    stream, arrays = cupy.cuda.get_current_stream(), (np.array(records, np.int64), np.frombuffer(tables, np.uint8))
    on_device = [uploads.uploaded(array, stream) for array in arrays]
    blocks = min(-(-max(target.size for _, target, _ in jobs) // _BLOCK_SIZE), -(-_MOST_BLOCKS // len(jobs)))
    _kernel(filter.arithmetic, target.ndim)((blocks * len(jobs),), (_BLOCK_SIZE,), (*on_device, blocks))


@cache
def _kernel(arithmetic: Arithmetic, rank: int) -> Any:
    pixel, middle, weight, bits, _, gain = arithmetic

    def stored_as(type: DType) -> str:
        whole = f"(x + {1 << bits - 1}) >> {bits}" if bits else "int(rint(x))"
        return f"{C_TYPES[type]}(x)" if type.is_float else f"min(max({whole}, {type.range[0]}), {type.range[1]})"

    names = {"Pixel": C_TYPES[pixel], "Weight": C_TYPES[weight], "RANK": rank}
    names |= {"TO_MIDDLE(x)": stored_as(middle), "TO_PIXEL(x)": stored_as(pixel)}
    if gain > 1:  # this is `weights.amplified`
        limit, with_errors = (f"Weight({each})" for each in weights.largest_total(arithmetic))
        is_near = f"fabs(x) > {limit} && fabs(x) < {with_errors}"
        names["TO_PIXEL(x)"] = f"Pixel(({is_near} ? x < 0 ? -{limit} : {limit} : x) * {gain})"
    definitions = "".join(f"#define {name} {text}\n" for name, text in names.items())
    return cupy.RawKernel(definitions + _SOURCE, "actkit_resize", OPTIONS)
