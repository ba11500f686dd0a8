#include "cuda/emulator/barriers.h"

#include <utility>

#include "cuda/emulator/fiber.h"
#include "cuda/emulator/instructions.h"

namespace tailfuse::emulator {

void Barriers::init(const Actor& actor, unsigned address, int arrivals) {
  const std::uint64_t opaque = 0;
  memory_.write(actor, address, &opaque, sizeof opaque);
  const auto number = static_cast<int>(barriers_.size());
  if (number == kMostBarriers) raise_fault("the emulator has no room for more barriers");
  barriers_[address] = {.number = number, .arrivals = arrivals, .missing = arrivals};
}

Barriers::Barrier& Barriers::find(const Actor& actor, unsigned address) {
  memory_.read(actor, address, sizeof(std::uint64_t));
  const auto found = barriers_.find(address);
  if (found == barriers_.end()) raise_fault("a barrier is used that was never initialised");
  return found->second;
}

Barriers::Barrier& Barriers::find_open(const Actor& actor, unsigned address) {
  Barrier& barrier = find(actor, address);
  if (barrier.missing == 0) raise_fault("a barrier is used again while its copies are in flight");
  return barrier;
}

void Barriers::arrive(const Actor& actor, unsigned address) {
  Barrier& barrier = find_open(actor, address);
  Clock over = actor.clock;
  --over[actor.warp];
  join(barrier.gathered, over);
  if (--barrier.missing == 0 && barrier.copies.empty()) complete(barrier);
}

void Barriers::complete(Barrier& barrier) {
  barrier.gathered[kMostWarps + barrier.number] = ++barrier.phases;
  for (const Copy& copy : std::exchange(barrier.copies, {})) {
    memory_.end_copy(copy.to, copy.from, copy.bytes, barrier.number, barrier.phases, copy.bulk);
    --copies_in_flight_;
  }
  barrier.published = barrier.gathered;
  barrier.missing = barrier.arrivals;
}

bool Barriers::try_wait(int warp, Clock& clock, unsigned address, int parity) {
  Barrier& barrier = find({warp, kWholeWarp, clock}, address);
  if (static_cast<int>(barrier.phases % 2) == parity) {
    if (barrier.missing > 0) return false;
    complete(barrier);
  }
  join(clock, barrier.published);
  return true;
}

Barriers::Copy Barriers::start(const Actor& actor, const Copy& copy) {
  check_global(copy.from, copy.bytes);
  memory_.begin_copy(actor, copy.to, copy.bytes);
  ++copies_in_flight_;
  return copy;
}

void Barriers::copy_bulk(const Actor& actor, unsigned to, const void* from, int bytes,
                         unsigned barrier) {
  find_open(actor, barrier).copies.push_back(start(actor, {to, from, bytes, true}));
}

void Barriers::copy_packet(const Actor& actor, unsigned to, const void* from) {
  untracked_[actor.warp * 32 + actor.lane].push_back(start(actor, {to, from, 16, false}));
}

void Barriers::track_copies(const Actor& actor, unsigned barrier) {
  std::vector<Copy>& copies = find_open(actor, barrier).copies;
  for (const Copy& copy : std::exchange(untracked_[actor.warp * 32 + actor.lane], {}))
    copies.push_back(copy);
}

}  // namespace tailfuse::emulator
