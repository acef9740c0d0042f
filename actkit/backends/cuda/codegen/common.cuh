// What every kernel uses. `Index` is defined before this: the type of counts and offsets.
#define INLINE __device__ __forceinline__

template <class To, class From> INLINE To bit_cast(From from) {
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

// Neighbouring elements, which move in as few instructions as their size allows.
template <class T, int N, int BYTES = (sizeof(T) * N) & -(sizeof(T) * N)>
struct alignas(BYTES < 16 ? BYTES : 16) Lanes { T at[N]; };

// An address is passed as an integer. This tells the compiler which memory it lies in.
template <class T> INLINE T& global(long long address) { return *(T*)__cvta_global_to_generic(address); }

// Lanes move as words. Given their own type, the compiler may shuffle the halves of a word about.
template <class T, int BYTES = alignof(T)> struct AsWords { typedef T Type; };
template <class T> struct AsWords<T, 4> { typedef Lanes<unsigned, sizeof(T) / 4> Type; };
template <class T> struct AsWords<T, 8> { typedef Lanes<uint2, sizeof(T) / 8> Type; };
template <class T> struct AsWords<T, 16> { typedef Lanes<uint4, sizeof(T) / 16> Type; };
template <class T> INLINE void load_wide(T& value, long long address) {
  value = bit_cast<T>(global<typename AsWords<T>::Type>(address));
}
template <class T> INLINE void store_words(long long address, T words) { global<T>(address) = words; }
#ifdef __CUDA_ARCH__  // Left to itself, the compiler often splits these stores, and each part then touches every sector.
template <int N> INLINE void store_words(long long address, Lanes<uint4, N> words) {
#pragma unroll
  for (int at = 0; at < N; ++at) {
    const uint4 part = words.at[at];
    asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};"
                 :: "l"(address + 16 * at), "r"(part.x), "r"(part.y), "r"(part.z), "r"(part.w) : "memory");
  }
}
INLINE void store_words(long long address, Lanes<uint2, 1> words) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" :: "l"(address), "r"(words.at[0].x), "r"(words.at[0].y) : "memory");
}
#endif
template <class T> INLINE void store_wide(long long address, T value) {
  store_words(address, bit_cast<typename AsWords<T>::Type>(value));
}

// One instruction for either half of a word, where a shift takes two for the upper half.
INLINE float from_bfloat16(unsigned short x) { float y; asm("mov.b32 %0, {0, %1};" : "=f"(y) : "h"(x)); return y; }

template <class T> INLINE T load_bytes(long long address) {
  T value;
  for (int byte = 0; byte < sizeof(T); ++byte) ((char*)&value)[byte] = global<char>(address + byte);
  return value;
}
template <class T> INLINE void store_bytes(long long address, T value) {
  if constexpr (sizeof(T) == 2) {
    // CUDA 13.0's ptxas would take the low byte of a newly rounded half by converting its value to an integer.
    const unsigned word = bit_cast<unsigned>(from_bfloat16(bit_cast<unsigned short>(value)));
    global<char>(address) = word >> 16, global<char>(address + 1) = word >> 24;
  } else {
    for (int byte = 0; byte < sizeof(T); ++byte) global<char>(address + byte) = ((char*)&value)[byte];
  }
}

// `inverse` is 2**62/length, rounded up. For operands under 2**31 its error is too small to change the quotient.
INLINE Index quotient(Index position, Index length, long long inverse) {
  if (sizeof(Index) > 4) return position / length;
  const unsigned low = inverse, high = inverse >> 32;
  return ((unsigned long long)(unsigned)position * high + __umulhi(position, low)) >> 30;
}

// The bytes from an array's first element to the one at this position in a loop. The axes come fastest first, each as
// its stride, length and inverse, but the last needs only its stride.
INLINE Index offset(Index position, Index stride) { return position * stride; }
template <class... Outer>
INLINE Index offset(Index position, Index stride, Index length, long long inverse, Outer... outer) {
  const Index rest = quotient(position, length, inverse);
  return (position - rest * length) * stride + offset(rest, outer...);
}

INLINE float ex2(float x) { float y; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE float lg2(float x) { float y; asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }
INLINE float rcp(float x) { float y; asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); return y; }

// Each is NaN if either operand is. -0 counts as less than 0, so that the order of the operands makes no difference.
template <class T> INLINE bool has_sign(T x) { return bit_cast<Lanes<signed char, sizeof(T)>>(x).at[sizeof(T) - 1] < 0; }
template <class T> INLINE T greater_of(T a, T b) { return a > b || a != a || (a == b && has_sign(b)) ? a : b; }
template <class T> INLINE T lesser_of(T a, T b) { return a < b || a != a || (a == b && has_sign(a)) ? a : b; }
#if __CUDA_ARCH__ >= 800
INLINE float greater_of(float a, float b) { float y; asm("max.NaN.ftz.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
INLINE float lesser_of(float a, float b) { float y; asm("min.NaN.ftz.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b)); return y; }
#endif
