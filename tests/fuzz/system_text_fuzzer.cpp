// The readers of what other programs write: cgroup files, the log of NVRTC, and entries of the
// kernel cache. None may throw.
#include <cstdint>
#include <stdexcept>

#include "base/container.h"
#include "cuda/jit/compiler.h"

namespace tailfuse {
namespace {

void check(bool holds, const char* what) {
  if (!holds) throw std::logic_error(what);
}

// Three files, separated by '|': the groups, the mounts, and every file of a group.
void try_container(const std::string& text) {
  const std::size_t first = text.find('|');
  const std::size_t last = text.rfind('|');
  if (first == last) return;
  const ContainerLimits limits = read_container_limits([&](const std::string& path) {
    if (path == "/proc/self/cgroup") return text.substr(0, first);
    if (path == "/proc/self/mountinfo") return text.substr(first + 1, last - first - 1);
    return text.substr(last + 1);
  });
  check(limits.cpus >= 1 && limits.memory_bytes >= 1, "a limit is not positive");
}

void try_log(const std::string& log) {
  const auto use = cuda::kernel_use(log, "k");
  check(!use || (use->registers >= 0 && use->stack_bytes >= 0), "a count is negative");
}

void try_cache_entry(const std::string& bytes) {
  if (const auto found = cuda::decode_entry("k", bytes))
    check(cuda::encode_entry("k", *found) == bytes, "a damaged entry was accepted");
  const cuda::Binary binary{bytes.substr(0, bytes.size() / 2), bytes.substr(bytes.size() / 2)};
  const auto back = cuda::decode_entry("k", cuda::encode_entry("k", binary));
  check(back && back->cubin == binary.cubin && back->log == binary.log, "an entry was changed");
}

}  // namespace
}  // namespace tailfuse

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string text(data, data + size);
  tailfuse::try_container(text);
  tailfuse::try_log(text);
  tailfuse::try_cache_entry(text);
  return 0;
}
