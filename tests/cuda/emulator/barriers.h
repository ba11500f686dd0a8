// A block's mbarriers, and the asynchronous copies that they track. A copy lands as late as it may:
// when a warp cannot go on without it.
#pragma once

#include <map>

#include "cuda/emulator/shared_memory.h"

namespace tailfuse::emulator {

class Barriers {
 public:
  explicit Barriers(SharedMemory& memory) : memory_(memory) {}

  void init(const Actor& actor, unsigned address, int arrivals);
  // Publishes what the warp did before it last synchronised.
  void arrive(const Actor& actor, unsigned address);
  // If the phase of that parity is over, adds what it published to `clock`.
  bool try_wait(int warp, Clock& clock, unsigned address, int parity);

  void copy_bulk(const Actor& actor, unsigned to, const void* from, int bytes, unsigned barrier);
  void copy_packet(const Actor& actor, unsigned to, const void* from);
  void track_copies(const Actor& actor, unsigned barrier);
  bool has_copies_in_flight() const { return copies_in_flight_ > 0; }

 private:
  struct Copy {
    unsigned to;
    const void* from;
    int bytes;
    bool bulk;
  };
  struct Barrier {
    int number = 0;
    int arrivals = 0;
    int missing = 0;
    std::uint32_t phases = 0;  // That are over.
    Clock gathered{};
    Clock published{};
    std::vector<Copy> copies{};
  };

  Barrier& find(const Actor& actor, unsigned address);
  Barrier& find_open(const Actor& actor, unsigned address);
  Copy start(const Actor& actor, const Copy& copy);
  void complete(Barrier& barrier);

  SharedMemory& memory_;
  std::map<unsigned, Barrier> barriers_;
  std::map<int, std::vector<Copy>> untracked_;  // By thread.
  int copies_in_flight_ = 0;
};

}  // namespace tailfuse::emulator
