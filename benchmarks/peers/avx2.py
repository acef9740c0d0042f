"""Holds the peers to AVX2 when `ACTKIT_CPU` holds actkit to it.

ONNX Runtime and LiteRT have no switch, so they keep whatever the processor has.
"""

from numpy._core._multiarray_umath import __cpu_dispatch__

LEVEL = "x86-64-v3"
SWITCHES = {
    # The names of NumPy's targets change between its versions.
    "NPY_DISABLE_CPU_FEATURES": " ".join(name for name in __cpu_dispatch__ if name.startswith(("AVX512", "X86_V4"))),
    "OPENBLAS_CORETYPE": "Haswell",  # beneath NumPy's products
    "ATEN_CPU_CAPABILITY": "avx2",  # torch's kernels, and the vector type of torch.compile's
    "TORCHINDUCTOR_CPP_MARCH": LEVEL,  # in place of -march=native
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",  # beneath torch's exp, log and others
    "ONEDNN_MAX_CPU_ISA": "AVX2",  # beneath torch and OpenVINO
    "OV_CPU_MAX_ISA": "AVX2",  # OpenVINO's other kernels; it must agree with oneDNN's
    "NUMBA_CPU_NAME": LEVEL,
    "NUMBA_CPU_FEATURES": "+avx2",  # or the host's are added to the level's
    "OPENCV_CPU_DISABLE": "AVX512-SKX,AVX512-CLX,AVX512-ICL",
    "OPENCV_IPP": "avx2",
}


def switches(environment):
    """The variables to add to an environment. Each library reads its own once, as it is loaded."""
    if environment.get("ACTKIT_CPU") != LEVEL:
        return {}
    return SWITCHES | {"XLA_FLAGS": f"{environment.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip()}
