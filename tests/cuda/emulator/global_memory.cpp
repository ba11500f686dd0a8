#include "cuda/emulator/global_memory.h"

#include <sys/mman.h>

#include <array>
#include <cstring>
#include <map>

#include "base/text.h"
#include "cuda/emulator/fiber.h"
#include "cuda/emulator/instructions.h"

namespace tailfuse::emulator {
namespace {

constexpr std::size_t kMostPoisoned = std::size_t{64} << 20;
constexpr std::size_t kGapBytes = 4096;  // So that no allocation ends where another begins.

struct Allocation {
  std::uintptr_t begin = 0;
  std::size_t bytes = 0;
  int device = 0;
  bool adopted = false;

  bool holds(std::uintptr_t address, std::size_t count) const {
    return address >= begin && count <= bytes && address - begin <= bytes - count;
  }
};

std::multimap<std::uintptr_t, Allocation> allocations;
std::array<Allocation, 4> recent;
std::size_t next_recent = 0;

// Adopted ranges may overlap, so any that begins earlier may be the one.
const Allocation* find(std::uintptr_t address, std::size_t bytes) {
  for (auto at = allocations.upper_bound(address); at != allocations.begin();) {
    if ((--at)->second.holds(address, bytes)) return &at->second;
  }
  return nullptr;
}

}  // namespace

void* allocate_global(std::size_t bytes, int device) {
  void* const data = mmap(nullptr, bytes + kGapBytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (data == MAP_FAILED) return nullptr;
  if (bytes <= kMostPoisoned) std::memset(data, 0xFF, bytes);
  const auto begin = reinterpret_cast<std::uintptr_t>(data);
  allocations.emplace(begin, Allocation{begin, bytes, device, false});
  return data;
}

void adopt_global(void* address, std::size_t bytes, int device) {
  const auto begin = reinterpret_cast<std::uintptr_t>(address);
  allocations.emplace(begin, Allocation{begin, bytes, device, true});
}

bool free_global(void* address) {
  const auto found = allocations.find(reinterpret_cast<std::uintptr_t>(address));
  if (found == allocations.end()) return false;
  if (!found->second.adopted) munmap(address, found->second.bytes + kGapBytes);
  allocations.erase(found);
  recent = {};
  return true;
}

int owner_of(const void* address, std::size_t bytes) {
  const Allocation* allocation = find(reinterpret_cast<std::uintptr_t>(address), bytes);
  return allocation != nullptr ? allocation->device : -1;
}

std::size_t live_allocations() { return allocations.size(); }

void check_global(const void* address, int bytes) {
  const auto at = reinterpret_cast<std::uintptr_t>(address);
  if ((at & (std::min(bytes, 16) - 1)) != 0)
    raise_fault(concat("a misaligned access to ", bytes, " bytes of global memory"));
  for (const Allocation& allocation : recent) {
    if (allocation.holds(at, bytes)) return;
  }
  const Allocation* allocation = find(at, bytes);
  if (allocation == nullptr)
    raise_fault(concat("an access to ", bytes, " bytes of global memory is out of bounds"));
  recent[next_recent++ % recent.size()] = *allocation;
}

}  // namespace tailfuse::emulator
