// What NVRTC gives a kernel for free, written for g++. It is precompiled together with CuPy's own headers.
#include <assert.h>
#include <math.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include <utility>

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_types.h>

#define __CUDACC_VER_MAJOR__ 13
#define EXPORT extern "C" __attribute__((externally_visible))

// These live in scheduler.cpp. One block runs at a time, so a static variable is that block's shared memory.
extern "C" uint3 threadIdx, blockIdx, blockDim, gridDim;
extern "C" int __syncthreads_or(int condition);
extern "C" const unsigned* offer_to_warp(unsigned word);  // returns the words of all its threads
#undef __shared__
#define __shared__ alignas(16) static
#undef __launch_bounds__
#define __launch_bounds__(...)

inline void __syncthreads() { __syncthreads_or(0); }
inline unsigned __shfl_xor_sync(unsigned, unsigned word, int mask) { return offer_to_warp(word)[threadIdx.x % 32 ^ mask]; }
inline bool __any_sync(unsigned, bool condition) {
  const unsigned* votes = offer_to_warp(condition);
  for (int lane = 0; lane < 32; ++lane) condition |= votes[lane];
  return condition;
}
inline void* __cvta_global_to_generic(size_t address) { return (void*)address; }

template <class To, class From>
inline To same_bits(From from) {
  return __builtin_bit_cast(To, from);
}
inline float __int_as_float(int x) { return same_bits<float>(x); }
inline float __uint_as_float(unsigned x) { return same_bits<float>(x); }
inline int __float_as_int(float x) { return same_bits<int>(x); }
inline unsigned __float_as_uint(float x) { return same_bits<unsigned>(x); }
inline double __longlong_as_double(long long x) { return same_bits<double>(x); }
inline long long __double_as_longlong(double x) { return same_bits<long long>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline float rsqrt(float x) { return 1 / sqrtf(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }

// The instructions that kernels name in `asm`. The approximate ones are as wrong as the PTX manual allows, upwards or
// downwards by a hash of the operand, except in the special cases that it lists.
inline int error_sign(float x) { return __float_as_uint(x) * 0x9e3779b1u >> 31 ? 1 : -1; }
inline float flushed(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float moved(float y, int ulps) {
  const float result = __int_as_float(__float_as_int(y) + ulps);
  return isnormal(y) && isnormal(result) ? result : flushed(y);
}
inline float ex2_approx_ftz_f32(float x) { return flushed(x) == 0 ? 1 : moved(exp2((double)x), 2 * error_sign(x)); }
inline float rcp_approx_ftz_f32(float x) { return moved(1 / flushed(x), error_sign(x)); }
inline float lg2_approx_ftz_f32(float x) {
  const double y = log2((double)flushed(x));
  return isfinite(y) ? y + error_sign(x) * 0x1p-22 * fmax(1, fabs(y)) : y;
}
inline float mov_b32(unsigned short upper) { return __uint_as_float(unsigned(upper) << 16); }
inline float max_NaN_ftz_f32(float a, float b) {
  return a != a || b != b ? NAN : flushed(a > b || (a == b && signbit(b)) ? a : b);
}
inline float min_NaN_ftz_f32(float a, float b) { return -max_NaN_ftz_f32(-a, -b); }

#define MIN_AND_MAX(T, smaller, larger)         \
  inline T min(T a, T b) { return smaller; }    \
  inline T max(T a, T b) { return larger; }
MIN_AND_MAX(float, fminf(a, b), fmaxf(a, b))
MIN_AND_MAX(double, fmin(a, b), fmax(a, b))
MIN_AND_MAX(int, a < b ? a : b, a > b ? a : b)
MIN_AND_MAX(unsigned, a < b ? a : b, a > b ? a : b)
MIN_AND_MAX(long long, a < b ? a : b, a > b ? a : b)
MIN_AND_MAX(unsigned long long, a < b ? a : b, a > b ? a : b)

// CuPy's preambles overload on complex numbers. Its own class needs nvcc, and no test computes with one.
template <class T>
struct complex {
  complex(T real = 0, T imag = 0);
  T real() const;
  T imag() const;
};

#include <cupy/carray.cuh>
#include <cupy/float16.cuh>
#include <cupy/bfloat16.cuh>

// CUDA passes a kernel's arguments as an array of pointers to them.
template <class... Parameters, size_t... Index>
inline void call_kernel(void (*kernel)(Parameters...), void** arguments, std::index_sequence<Index...>) {
  kernel(*static_cast<Parameters*>(arguments[Index])...);
}
template <class... Parameters>
inline void call_kernel(void (*kernel)(Parameters...), void** arguments) {
  call_kernel(kernel, arguments, std::index_sequence_for<Parameters...>());
}
