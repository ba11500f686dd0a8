#include "base/thread_room.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cctype>
#include <charconv>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <vector>

namespace tailfuse {
namespace {

// For the runtime's own records and each thread's first allocations, whose failure is fatal too.
constexpr std::size_t kSpareBytes = std::size_t{2} << 20;

// Read at load time, as the runtime does. 0 is the system's default.
const std::size_t kStackBytes = []() noexcept {
  for (const char* name : {"OMP_STACKSIZE", "GOMP_STACKSIZE"}) {
    const char* const text = std::getenv(name);
    if (const std::size_t bytes = text != nullptr ? stack_bytes(text) : 0) return bytes;
  }
  return std::size_t{0};
}();

struct TrialThread {
  std::mutex* gate = nullptr;
  pthread_t handle{};
  long id = 0;

  bool start() {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    if (kStackBytes > 0) pthread_attr_setstacksize(&attributes, kStackBytes);
    const auto wait_at_gate = [](void* argument) -> void* {
      auto& self = *static_cast<TrialThread*>(argument);
      self.id = syscall(SYS_gettid);
      const std::scoped_lock pass(*self.gate);
      return nullptr;
    };
    const bool started = pthread_create(&handle, &attributes, wait_at_gate, this) == 0;
    pthread_attr_destroy(&attributes);
    return started;
  }

  // A thread counts against the limit on processes until a little after it has been joined.
  void finish() const {
    pthread_join(handle, nullptr);
    for (int turn = 0; turn < 1000 && syscall(SYS_tgkill, getpid(), id, 0) == 0; ++turn)
      std::this_thread::sleep_for(std::chrono::microseconds(20));
  }
};

}  // namespace

int room_for_threads(int wanted) {
  std::mutex gate;
  std::vector<TrialThread> trials(wanted, {.gate = &gate});
  void* const spare =
      mmap(nullptr, kSpareBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (spare == MAP_FAILED) return 0;
  int started = 0;
  {
    const std::scoped_lock closed(gate);
    while (started < wanted && trials[started].start()) ++started;
  }
  for (int i = 0; i < started; ++i) trials[i].finish();
  munmap(spare, kSpareBytes);
  return started;
}

std::size_t stack_bytes(std::string_view text) {
  const auto skip = [&](std::string_view any_of) {
    text.remove_prefix(std::min(text.find_first_not_of(any_of), text.size()));
  };
  skip(" \t+");
  std::size_t count = 0;
  const auto read = std::from_chars(text.data(), text.data() + text.size(), count);
  text.remove_prefix(read.ptr - text.data());
  skip(" \t");
  if (text.empty()) text = "k";
  const auto letter = static_cast<char>(std::tolower(static_cast<unsigned char>(text[0])));
  const std::size_t unit = std::string_view("bkmg").find(letter);
  text.remove_prefix(1);
  skip(" \t");
  if (unit == std::string_view::npos || !text.empty()) return 0;
  std::size_t bytes = 0;
  return __builtin_mul_overflow(count, std::size_t{1} << (10 * unit), &bytes) ? 0 : bytes;
}

}  // namespace tailfuse
