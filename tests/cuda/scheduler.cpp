// Runs a CUDA grid on one host thread, a block at a time.
//
// In a kernel with barriers every CUDA thread is a fiber with a stack of its own. __syncthreads() hands control back,
// and the block's threads are resumed in turn, so none passes a barrier before all have reached it. CuPy's reductions
// therefore run as written, and add in the order that they do on a GPU.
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

constexpr unsigned MAX_BLOCK_SIZE = 1024, STACK_BYTES = 64 << 10;

struct Fiber {
  jmp_buf resume;  // _longjmp, unlike swapcontext, makes no system call
  bool created, finished;
} fibers[MAX_BLOCK_SIZE];

jmp_buf scheduler;
void (*kernel)(void**);
void** arguments;

void yield() {
  if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void serve_forever() {
  for (;;) {
    kernel(arguments);
    fibers[threadIdx.x].finished = true;
    yield();
  }
}

void run_to_next_barrier(Fiber& fiber) {
  if (_setjmp(scheduler)) return;
  if (fiber.created) _longjmp(fiber.resume, 1);
  fiber.created = true;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(STACK_BYTES), 0, STACK_BYTES};
  makecontext(&context, serve_forever, 0);
  setcontext(&context);
}

void run_block_with_barriers() {
  for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].finished = false;
  for (unsigned running = blockDim.x; running;) {
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) {
      Fiber& fiber = fibers[threadIdx.x];
      if (fiber.finished) continue;
      run_to_next_barrier(fiber);
      running -= fiber.finished;
    }
  }
}

void run_block() {
  for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) kernel(arguments);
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

extern "C" void __syncthreads() { yield(); }

extern "C" void run_grid(void (*entry)(void**), void** given, unsigned blocks, unsigned block_size, int barriers,
                         int flushes) {
  FlushSubnormals mode(flushes);
  kernel = entry, arguments = given, gridDim.x = blocks, blockDim.x = block_size;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) barriers ? run_block_with_barriers() : run_block();
}
