// A block's shared memory, which knows for every word who last wrote and read it. Vector clocks
// tell whether an access is ordered after those, so a race is found whichever way it happens to go.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

namespace tailfuse::emulator {

inline constexpr int kMostWarps = 12;
inline constexpr int kMostBarriers = 20;
inline constexpr int kWholeWarp = 32;  // As a lane.

// The latest epoch of each warp, and phase of each barrier, whose accesses are known to be over. A
// warp's own entry is its present epoch, which ends when its lanes synchronise.
using Clock = std::array<std::uint32_t, kMostWarps + kMostBarriers>;

void join(Clock& into, const Clock& other);

struct Actor {
  int warp;
  int lane;
  const Clock& clock;
};

class SharedMemory {
 public:
  void reset(int bytes);

  const void* read(const Actor& actor, unsigned address, int bytes);
  // A read whose result is dropped: it may race, but must be in bounds.
  void glance(unsigned address, int bytes);
  void write(const Actor& actor, unsigned address, const void* from, int bytes);

  // The tensor cores and the copy engine see a thread's write only after its proxy fence.
  void fence(const Actor& actor);
  void begin_async_read(const Actor& actor, unsigned address, int bytes);
  const void* end_async_read(const Actor& actor, unsigned address, int bytes);

  // Between the two, any access is a fault. The data counts as written by the barrier's `phase`.
  void begin_copy(const Actor& actor, unsigned address, int bytes);
  void end_copy(unsigned address, const void* from, int bytes, int barrier, std::uint32_t phase,
                bool async_proxy);

 private:
  static constexpr std::uint8_t kNobody = 255;

  struct Word {
    std::uint8_t writer = kNobody;  // An entry of the clocks.
    std::uint8_t writer_lane = 0;
    bool fenced = false;
    bool awaits_copy = false;
    std::uint32_t async_reads = 0;
    std::uint32_t written_at = 0;
    std::array<std::uint32_t, kMostWarps> read_at{};
    std::array<std::uint8_t, kMostWarps> reader_lane{};
  };

  template <class Visit>
  void* for_each_word(unsigned address, int bytes, Visit visit);
  static const char* forbids_read(const Actor& actor, const Word& word);
  static const char* forbids_write(const Actor& actor, const Word& word);
  static void note_read(const Actor& actor, Word& word);

  std::vector<std::uint32_t> data_;
  std::vector<Word> words_;
  std::vector<std::vector<unsigned>> unfenced_;  // For each thread, the words that it has written.
};

}  // namespace tailfuse::emulator
