// The AVX-512 instructions that actkit names, one lane at a time, as Intel's manual describes them. See avx512.py.
#include <math.h>
#include <stdint.h>
#include <string.h>

static double scalef(double x, double power) {
  if (isnan(power)) return power;
  if (isinf(power)) return isnan(x) ? (power > 0 ? INFINITY : 0) : x * (power > 0 ? INFINITY : 0);
  return ldexp(x, floor(fmax(-5000, fmin(power, 5000))));
}

// The low two bits of `control` choose the interval. The next drops the sign, and the last refuses a negative number.
static double getmant(double x, int control) {
  if (isnan(x) || (x < 0 && control & 8)) return NAN;
  const double sign = signbit(x) && !(control & 4) ? -1 : 1;
  if (x == 0 || isinf(x)) return sign;
  const int exponent = ilogb(x), interval = control & 3;
  const double m = ldexp(fabs(x), -exponent);
  return sign * ((interval == 1 && exponent & 1) || interval == 2 || (interval == 3 && m >= 1.5) ? m / 2 : m);
}

// A processor's estimate has other bits than this one, but no greater error.
static double rsqrt14(double x) {
  int exponent;
  const double fraction = frexp(1 / sqrt(x), &exponent);
  return ldexp(trunc(ldexp(fraction, 15)), exponent - 15);
}

#define EACH(T, value) for (unsigned i = 0; i < 64 / sizeof(T); ++i) y[i] = value
#define FOR_TYPE(T, kind)                                                                  \
  void mask_scalef_##kind##_512(T* y, T* x, T* power) { EACH(T, scalef(x[i], power[i])); } \
  void mask_getexp_##kind##_512(T* y, T* x) { EACH(T, logb(x[i])); }                       \
  void mask_getmant_##kind##_512(T* y, T* x, int* how) { EACH(T, getmant(x[i], *how)); }   \
  void rsqrt14_##kind##_512(T* y, T* x) { EACH(T, rsqrt14(x[i])); }
FOR_TYPE(float, ps)
FOR_TYPE(double, pd)

void vpermi2var_ps_512(float* y, float* low, int* at, float* high) { EACH(float, (at[i] & 16 ? high : low)[at[i] & 15]); }
void pshuf_b_512(char* y, char* table, signed char* at) { EACH(char, at[i] < 0 ? 0 : table[(i & 48) + (at[i] & 15)]); }

static int clamp(int x, int low, int high) { return x < low ? low : x > high ? high : x; }
#define PAIRS(a, b) (a[2 * i] * b[2 * i] + a[2 * i + 1] * b[2 * i + 1])
#define PACKED(n) (i & n ? b : a)[i / (2 * n) * n + i % n]  // each 128 bits take n numbers from each operand
void pmaddw_d_512(int* y, short* a, short* b) { EACH(int, PAIRS(a, b)); }
void pmaddubs_w_512(short* y, uint8_t* a, int8_t* b) { EACH(short, clamp(PAIRS(a, b), -32768, 32767)); }
void pmul_hr_sw_512(short* y, short* a, short* b) { EACH(short, (a[i] * b[i] + 0x4000) >> 15); }
void packssdw_512(short* y, int* a, int* b) { EACH(short, clamp(PACKED(4), -32768, 32767)); }
void packuswb_512(uint8_t* y, short* a, short* b) { EACH(uint8_t, clamp(PACKED(8), 0, 255)); }

// Only the class of subnormals is ever asked for.
void fpclass_ps_512(uint16_t* y, float* x) {
  *y = 0;
  for (int i = 0; i < 16; ++i) *y |= (fpclassify(x[i]) == FP_SUBNORMAL) << i;
}

static uint16_t to_bfloat16(float x) {
  uint32_t bits;
  memcpy(&bits, &x, 4);
  if (isnan(x)) return bits >> 16 | 0x40;
  return bits & 0x7f800000 ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : bits >> 16 & 0x8000;
}
void cvtneps2bf16_512(uint16_t* y, float* x) { EACH(float, to_bfloat16(x[i])); }
