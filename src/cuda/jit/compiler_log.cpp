#include <charconv>

#include "base/text.h"
#include "cuda/jit/compiler.h"

namespace tailfuse::cuda {
namespace {

// The number that ends just before `label`, from `start` on.
int number_before(const std::string& log, std::size_t start, const char* label) {
  const std::size_t end = log.find(label, start);
  if (end == std::string::npos) return 0;
  const std::size_t begin = log.find_last_not_of("0123456789", end - 1) + 1;
  int number = 0;
  std::from_chars(log.data() + begin, log.data() + end, number);
  return number;
}

}  // namespace

std::optional<KernelUse> kernel_use(const std::string& log, const std::string& entry) {
  const std::size_t start = log.find(concat("Function properties for ", entry, "\n"));
  if (start == std::string::npos) return std::nullopt;
  KernelUse use{.registers = number_before(log, start, " registers"),
                .stack_bytes = number_before(log, start, " bytes stack frame")};
  std::istringstream lines(log);
  for (std::string line; std::getline(lines, line);) {
    use.serialised |= line.find("serialized") != std::string::npos &&
                      line.find(concat("'", entry, "'")) != std::string::npos;
  }
  return use;
}

}  // namespace tailfuse::cuda
