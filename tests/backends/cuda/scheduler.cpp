// Runs a CUDA grid on one host thread, a block at a time.
//
// In a kernel whose threads wait for each other, every CUDA thread is a fiber with a stack of its own. A shuffle or a
// barrier hands control back here. Each warp runs as far as it can before the next one starts, and each of its threads
// likewise, so they are as far apart as CUDA allows. A missing barrier then shows in one of the two directions.
#include <setjmp.h>
#include <stdlib.h>
#include <ucontext.h>
#include <vector_types.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

extern "C" {
uint3 threadIdx, blockIdx, blockDim = {1, 1, 1}, gridDim = {1, 1, 1};
}

namespace {

constexpr unsigned WARP = 32, MAX_BLOCK_SIZE = 1024, STACK_BYTES = 64 << 10;

enum State { READY, AT_SHUFFLE, AT_BARRIER, FINISHED };
enum Order { FORWARDS, BACKWARDS, BY_TURNS };  // the last changes direction from one block to the next

struct Fiber {
  jmp_buf resume;  // _longjmp, unlike swapcontext, makes no system call
  bool created;
  State state;
  unsigned offered;
} fibers[MAX_BLOCK_SIZE];

jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;
bool backwards, any_at_barrier;
unsigned exchanged[WARP];  // what the running warp's threads offered at their last shuffle

unsigned nth(unsigned turn, unsigned count) { return backwards ? count - 1 - turn : turn; }

void wait(State state, unsigned offered) {
  Fiber& fiber = fibers[threadIdx.x];
  fiber.state = state, fiber.offered = offered;
  if (!_setjmp(fiber.resume)) _longjmp(scheduler, 1);
}

void serve_forever() {
  for (;;) {
    kernel(arguments);
    wait(FINISHED, 0);
  }
}

void run_until_it_waits(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.created) _longjmp(fiber.resume, 1);
  fiber.created = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, serve_forever, 0);
  setcontext(&context);
}

// Returns whether all of its threads came to each of its shuffles.
bool run_warp_to_barrier(unsigned first) {
  const unsigned count = blockDim.x - first < WARP ? blockDim.x - first : WARP;
  for (bool is_whole = true;;) {
    unsigned shuffling = 0;
    for (unsigned turn = 0; turn < count; ++turn) {
      Fiber& fiber = fibers[threadIdx.x = first + nth(turn, count)];
      if (fiber.state == READY || fiber.state == AT_SHUFFLE) run_until_it_waits(fiber);
      shuffling += fiber.state == AT_SHUFFLE;
    }
    if (!shuffling) return is_whole;
    is_whole &= shuffling == WARP;
    for (unsigned lane = 0; lane < count; ++lane) exchanged[lane] = fibers[first + lane].offered;
  }
}

bool run_block_as_fibers() {
  const unsigned warps = (blockDim.x + WARP - 1) / WARP;
  bool is_whole = true;
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].state = READY;
  for (unsigned waiting = blockDim.x; waiting;) {
    for (unsigned turn = 0; turn < warps; ++turn) is_whole &= run_warp_to_barrier(nth(turn, warps) * WARP);
    waiting = 0, any_at_barrier = false;
    for (Fiber* fiber = fibers; fiber < fibers + blockDim.x; ++fiber)
      if (fiber->state == AT_BARRIER) fiber->state = READY, any_at_barrier |= fiber->offered, ++waiting;
  }
  return is_whole;
}

bool run_block() {
  for (unsigned turn = 0; turn < blockDim.x; ++turn) threadIdx.x = nth(turn, blockDim.x), kernel(arguments);
  return true;
}

// CuPy compiles with -ftz=true, which the processor's flush-to-zero and denormals-are-zero modes imitate.
struct FlushSubnormals {
#ifdef __x86_64__
  unsigned before = _mm_getcsr();
  explicit FlushSubnormals(bool wanted) { _mm_setcsr(wanted ? before | 0x8040 : before); }
  ~FlushSubnormals() { _mm_setcsr(before); }
#else
  explicit FlushSubnormals(bool) {}
#endif
};

}  // namespace

extern "C" int __syncthreads_or(int condition) { return wait(AT_BARRIER, condition != 0), any_at_barrier; }
extern "C" const unsigned* offer_to_warp(unsigned word) { return wait(AT_SHUFFLE, word), exchanged; }

// Returns whether every shuffle had a whole warp.
extern "C" int run_grid(void (*entry)(void**), void** given, unsigned blocks, unsigned block_size, int waits,
                        int flushes, Order order) {
  FlushSubnormals mode(flushes);
  kernel = entry, arguments = given, gridDim.x = blocks, blockDim.x = block_size;
  bool is_whole = true;
  for (unsigned turn = 0; turn < blocks; ++turn) {
    blockIdx.x = order == BACKWARDS ? blocks - 1 - turn : turn;
    backwards = order == BY_TURNS ? turn % 2 : order == BACKWARDS;
    is_whole &= waits ? run_block_as_fibers() : run_block();
  }
  return is_whole;
}
