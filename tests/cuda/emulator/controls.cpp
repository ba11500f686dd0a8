#include "cuda/emulator/controls.h"

#include <algorithm>
#include <numeric>

#include "cuda/emulator/global_memory.h"

using tailfuse::emulator::controls;

tailfuse::emulator::Controls& tailfuse::emulator::controls() {
  static Controls instance;
  return instance;
}

void tailfuse_emulator_configure(int capability, int multiprocessors, int shared_bytes,
                                 int reversed) {
  controls() = {.capability = capability,
                .multiprocessors = multiprocessors,
                .shared_bytes = shared_bytes,
                .reversed = reversed != 0};
}

void tailfuse_emulator_plant(const char* text, const char* replacement) {
  controls().edit = {text, replacement};
}

void tailfuse_emulator_adopt(void* address, std::size_t bytes) {
  tailfuse::emulator::adopt_global(address, bytes, 0);
}

void tailfuse_emulator_excerpt(const char* entry, int blocks, int count) {
  auto& excerpt = controls().excerpts[entry] = {blocks, std::vector<int>(count)};
  std::iota(excerpt.chosen.begin(), excerpt.chosen.end(), 0);
}

double tailfuse_emulator_sector_ratio() {
  return 32 * static_cast<double>(controls().stored_sectors) /
         static_cast<double>(controls().stored_bytes);
}

int tailfuse_emulator_launches(const char* entry) {
  return static_cast<int>(
      std::ranges::count(controls().launches, entry, &tailfuse::emulator::LaunchRecord::entry));
}
