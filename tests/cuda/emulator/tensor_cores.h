// The matrix instructions of one warp. Like the hardware, each adds 16 products to its sum and
// rounds toward zero.
#pragma once

#include <deque>
#include <map>

#include "cuda/emulator/instructions.h"
#include "cuda/emulator/shared_memory.h"

namespace tailfuse::emulator {

using Requests = std::array<Request, 32>;

void load_blocks(SharedMemory& memory, const Actor& warp, const Requests& lanes);
void mma(const Requests& lanes);

// A wgmma runs only when it is waited for. Until then its accumulator registers hold NaN, and the
// words that it will read are locked.
class WgmmaQueue {
 public:
  void fence() { fenced_ = true; }
  void issue(SharedMemory& memory, const Actor& warp, const Requests& lanes);
  void commit();
  void wait(SharedMemory& memory, const Actor& warp, int still_running);
  bool is_idle() const { return sums_.empty(); }

 private:
  struct Sums {
    std::array<float*, 32> registers{};
    int columns = 0;
    int pending = 0;
    std::vector<float> values{};
  };

  std::map<void*, Sums> sums_;  // By the first lane's registers.
  std::vector<Request> uncommitted_;
  std::deque<std::vector<Request>> groups_;
  bool fenced_ = false;
};

}  // namespace tailfuse::emulator
