// How the threads of a row kernel combine their partial results.

struct Add { template <class T> INLINE T operator()(T a, T b) const { return a + b; } };
struct Multiply { template <class T> INLINE T operator()(T a, T b) const { return a * b; } };
struct Greatest { template <class T> INLINE T operator()(T a, T b) const { return greater_of(a, b); } };
struct Least { template <class T> INLINE T operator()(T a, T b) const { return lesser_of(a, b); } };

template <class T> struct Found { T value; Index position; };
constexpr Index LAST_POSITION = (1ull << (8 * sizeof(Index) - 1)) - 1;
// Of two candidates, a NaN wins; then the more extreme; then the earlier.
template <bool GREATEST> struct First {
  template <class T> INLINE Found<T> operator()(Found<T> a, Found<T> b) const {
    const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
    const bool is_tie = a.value == b.value || (a_is_nan && b_is_nan);
    const bool b_leads = b_is_nan || (GREATEST ? b.value > a.value : b.value < a.value);
    return (is_tie ? b.position < a.position : b_leads) ? b : a;
  }
};

// A thread's result so far. It takes its terms in iterations, and numbers them within each.
template <class T, class Combine> struct Running {
  T total;
  INLINE void take(int, T term) { total = Combine()(total, term); }
  INLINE void end_iteration() {}
  INLINE T value() const { return total; }
};

template <int N, class Combine, class T> INLINE T in_pairs(T* parts) {
  if constexpr (N == 1) return parts[0];
  else return Combine()(in_pairs<N / 2, Combine>(parts), in_pairs<N - N / 2, Combine>(parts + N / 2));
}

// The same for a sum of floats, whose rounding errors would grow with each term that is added in sequence. An
// iteration's terms are added by eights. A LONG sum has several, and carries their errors along (Knuth's two-sum).
template <class T, int TERMS, bool LONG> struct Sum {
  T parts[(TERMS + 7) / 8], total, error;
  INLINE void take(int at, T term) { parts[at / 8] = at > 0 && at % 8 == 0 ? term : parts[at / 8] + term; }
  INLINE void take_square(int at, T root) { parts[at / 8] = fma(root, root, parts[at / 8]); }
  INLINE void end_iteration() {
    const T term = in_pairs<(TERMS + 7) / 8, Add>(parts), sum = LONG ? total + term : term, taken = sum - total;
    if (LONG) error += (total - (sum - taken)) + (term - taken);
    total = sum;
    memset(parts, 0, sizeof(parts));
  }
  INLINE T value() const { return LONG && error - error == 0 ? total + error : total; }  // an infinity makes it NaN
};

// Combine the values of COUNT threads of a warp that are COLUMNS apart. Each of them gets the same bits.
template <int COLUMNS, int COUNT, class Combine, class T> INLINE T of_warp(T value) {
#pragma unroll
  for (int mask = COLUMNS; mask < COLUMNS * COUNT; mask *= 2) {
    unsigned words[(sizeof(T) + 3) / 4] = {};
    memcpy(words, &value, sizeof(T));
#pragma unroll
    for (unsigned& word : words) word = __shfl_xor_sync(0xffffffffu, word, mask);
    T other;
    memcpy(&other, words, sizeof(T));
    value = Combine()(value, other);
  }
  return value;
}

// All of a kernel's reductions take turns in these. Each slot holds the largest partial result.
template <int COUNT> INLINE uint4* shared_slots() {
  __shared__ uint4 slots[COUNT];
  return slots;
}

// The same for a thread group of any size. One that spans several warps has the whole block, with COLUMNS - 1 others.
template <int COLUMNS, int GROUP, class Combine, class T> INLINE T of_group(T value) {
  if constexpr (COLUMNS * GROUP <= 32) {
    return of_warp<COLUMNS, GROUP, Combine>(value);
  } else {
    constexpr int WARPS = COLUMNS * GROUP / 32, IN_WARP = 32 / COLUMNS, READERS = WARPS < IN_WARP ? WARPS : IN_WARP;
    T* const of_warps = (T*)shared_slots<WARPS * COLUMNS>();
    const unsigned lane = threadIdx.x % 32;
    value = of_warp<COLUMNS, IN_WARP, Combine>(value);
    __syncthreads();  // an earlier reduction's values may still be being read
    if (lane < COLUMNS) of_warps[threadIdx.x / 32 * COLUMNS + lane] = value;
    __syncthreads();
    T parts[WARPS / READERS];
#pragma unroll
    for (int at = 0; at < WARPS / READERS; ++at) parts[at] = of_warps[at * READERS * COLUMNS + lane % (READERS * COLUMNS)];
    return of_warp<COLUMNS, READERS, Combine>(in_pairs<WARPS / READERS, Combine>(parts));
  }
}

// Whether a condition holds in any of the threads that must take a branch together, as they shuffle or wait in it.
template <int COLUMNS, int GROUP> INLINE bool in_any(bool condition) {
  if constexpr (GROUP == 1) return condition;
  else if constexpr (COLUMNS * GROUP <= 32) return __any_sync(0xffffffffu, condition);
  else return __syncthreads_or(condition);
}

// A block of THREADS copies the first `count` of N elements. Both ends are aligned to 16 bytes.
template <int THREADS, int N, class T> INLINE void copy_together(T* to, const T* from, Index count) {
  typedef uint4 Wide;
  constexpr int CHUNKS = N * sizeof(T) / 16, EACH = (CHUNKS + THREADS - 1) / THREADS;
  if (count < N) {
#pragma unroll 1
    for (int at = threadIdx.x; at < count; at += THREADS) to[at] = from[at];
    return;
  }
  Wide chunks[EACH];  // all loads are started before the first is waited for
#pragma unroll
  for (int at = 0; at < EACH; ++at)
    if (at < CHUNKS / THREADS || at * THREADS + threadIdx.x < CHUNKS) chunks[at] = ((const Wide*)from)[at * THREADS + threadIdx.x];
#pragma unroll
  for (int at = 0; at < EACH; ++at)
    if (at < CHUNKS / THREADS || at * THREADS + threadIdx.x < CHUNKS) ((Wide*)to)[at * THREADS + threadIdx.x] = chunks[at];
}

// Short rows with no gaps between them, in shared memory. The block has a thread for each.
template <class T, int LENGTH, int ROWS> struct alignas(16) Tile {
  Lanes<T, LENGTH> at[ROWS];
  INLINE void load(long long array, Index first, Index rows) { copy((T*)at, start(array, first), rows - first); }
  INLINE void store(long long array, Index first, Index rows) { copy(start(array, first), (T*)at, rows - first); }
  static INLINE T* start(long long array, Index row) { return &global<T>(array) + (long long)row * LENGTH; }
  static INLINE void copy(T* to, const T* from, Index rows) { copy_together<ROWS, ROWS * LENGTH>(to, from, rows * LENGTH); }
};
