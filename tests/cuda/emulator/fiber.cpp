// swapcontext makes a system call each time, so ucontext only starts a fiber, and the compiler's
// own jumps switch between them.
#include "cuda/emulator/fiber.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdlib>
#include <new>
#include <optional>
#include <utility>

namespace tailfuse::emulator {
namespace {

constexpr std::size_t kStackBytes = 256 << 10;
constexpr std::size_t kGuardBytes = 64 << 10;

std::array<void*, 8> scheduler;
void** running_context = nullptr;
std::optional<Fault> raised;

// A jump may not share a function with its setjmp, and callers must assume that it keeps no more
// registers than any call does.
[[noreturn, gnu::noipa]] void jump(void** context) { __builtin_longjmp(context, 1); }

[[gnu::noipa]] void switch_between(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

[[gnu::noipa]] void start(const ucontext_t& context) {
  if (__builtin_setjmp(scheduler.data()) == 0) setcontext(&context);
}

}  // namespace

void raise_fault(std::string message) {
  if (running_context == nullptr) throw Fault{std::move(message)};
  raised = Fault{std::move(message)};
  jump(scheduler.data());
}

Fiber::Fiber()
    : stack_(mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                  MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0)) {
  if (stack_ == MAP_FAILED) throw std::bad_alloc();
  mprotect(stack_, kGuardBytes, PROT_NONE);
}

Fiber::~Fiber() { munmap(stack_, kStackBytes); }

void Fiber::restart(void (*entry)()) { entry_ = entry; }

void Fiber::resume() {
  running_context = context_.data();
  if (entry_ == nullptr) {
    switch_between(scheduler.data(), running_context);
  } else {
    // Stacks that all ended at the same offset in a page would share a few cache sets.
    static std::size_t stagger = 0;
    stagger = (stagger + 448) % 16384;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {.ss_sp = stack_, .ss_flags = 0, .ss_size = kStackBytes - stagger};
    makecontext(&context, std::exchange(entry_, nullptr), 0);
    start(context);
  }
  running_context = nullptr;
  if (raised) throw *std::exchange(raised, std::nullopt);
}

void Fiber::suspend() { switch_between(running_context, scheduler.data()); }

}  // namespace tailfuse::emulator
