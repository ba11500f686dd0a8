#include "cuda/emulator/shared_memory.h"

#include <algorithm>
#include <cstring>

#include "base/text.h"
#include "cuda/emulator/fiber.h"
#include "cuda/emulator/instructions.h"

namespace tailfuse::emulator {
namespace {

bool is_ordered(const Actor& actor, int other, int other_lane, std::uint32_t epoch) {
  if (other != actor.warp) return epoch <= actor.clock[other];
  return epoch < actor.clock[other] || (other_lane == actor.lane && other_lane != kWholeWarp);
}

}  // namespace

void join(Clock& into, const Clock& other) {
  for (std::size_t i = 0; i < into.size(); ++i) into[i] = std::max(into[i], other[i]);
}

void SharedMemory::reset(int bytes) {
  data_.assign(bytes / 4, 0xFFFFFFFF);  // NaN in every format.
  words_.assign(bytes / 4, Word{});
  unfenced_.assign(bytes > 0 ? kMostWarps * 32 : 0, {});
}

// `visit` returns what is wrong with the access to a word, or null.
template <class Visit>
void* SharedMemory::for_each_word(unsigned address, int bytes, Visit visit) {
  const std::size_t first = (address - kSharedBase) / 4;
  const char* wrong = nullptr;
  if (address < kSharedBase || first + bytes / 4 > words_.size())
    wrong = "an access is out of bounds";
  if (address % std::min(bytes, 16) != 0) wrong = "an access is misaligned";
  for (int i = 0; wrong == nullptr && i < bytes / 4; ++i) wrong = visit(words_[first + i]);
  if (wrong != nullptr)
    raise_fault(concat(wrong, ", at byte ", address - kSharedBase, " of shared memory"));
  return &data_[first];
}

const char* SharedMemory::forbids_read(const Actor& actor, const Word& word) {
  if (word.awaits_copy) return "a read comes before its asynchronous copy has landed";
  if (word.writer == kNobody) return "a read finds memory that nothing has written";
  if (!is_ordered(actor, word.writer, word.writer_lane, word.written_at))
    return "a read races with a write";
  return nullptr;
}

const char* SharedMemory::forbids_write(const Actor& actor, const Word& word) {
  if (word.awaits_copy) return "a write races with an asynchronous copy";
  if (word.async_reads > 0) return "a write hits an operand of a wgmma that is still running";
  if (word.writer != kNobody && !is_ordered(actor, word.writer, word.writer_lane, word.written_at))
    return "a write races with a write";
  for (int warp = 0; warp < kMostWarps; ++warp) {
    if (!is_ordered(actor, warp, word.reader_lane[warp], word.read_at[warp]))
      return "a write races with a read";
  }
  return nullptr;
}

void SharedMemory::note_read(const Actor& actor, Word& word) {
  const std::uint32_t epoch = actor.clock[actor.warp];
  std::uint8_t& lane = word.reader_lane[actor.warp];
  lane = word.read_at[actor.warp] == epoch && lane != actor.lane ? kWholeWarp : actor.lane;
  word.read_at[actor.warp] = epoch;
}

const void* SharedMemory::read(const Actor& actor, unsigned address, int bytes) {
  return for_each_word(address, bytes, [&](Word& word) {
    note_read(actor, word);
    return forbids_read(actor, word);
  });
}

void SharedMemory::glance(unsigned address, int bytes) {
  for_each_word(address, bytes, [](Word& /*word*/) -> const char* { return nullptr; });
}

void SharedMemory::write(const Actor& actor, unsigned address, const void* from, int bytes) {
  void* const to = for_each_word(address, bytes, [&](Word& word) {
    const char* const wrong = forbids_write(actor, word);
    word.writer = actor.warp;
    word.writer_lane = actor.lane;
    word.written_at = actor.clock[actor.warp];
    word.fenced = false;
    return wrong;
  });
  std::memcpy(to, from, bytes);
  std::vector<unsigned>& unfenced = unfenced_[actor.warp * 32 + actor.lane];
  for (int i = 0; i < bytes / 4; ++i) unfenced.push_back((address - kSharedBase) / 4 + i);
}

void SharedMemory::fence(const Actor& actor) {
  std::vector<unsigned>& unfenced = unfenced_.at(actor.warp * 32 + actor.lane);
  for (const unsigned index : unfenced) {
    Word& word = words_[index];
    if (word.writer != actor.warp || word.writer_lane != actor.lane) continue;
    word.fenced = true;
    word.written_at = actor.clock[actor.warp];  // It is the fence that others must come after.
  }
  unfenced.clear();
}

void SharedMemory::begin_async_read(const Actor& actor, unsigned address, int bytes) {
  for_each_word(address, bytes, [&](Word& word) {
    ++word.async_reads;
    const char* const wrong = forbids_read(actor, word);
    return wrong != nullptr || word.fenced ? wrong : "wgmma reads a write that had no proxy fence";
  });
}

const void* SharedMemory::end_async_read(const Actor& actor, unsigned address, int bytes) {
  return for_each_word(address, bytes, [&](Word& word) -> const char* {
    --word.async_reads;
    note_read(actor, word);
    return nullptr;
  });
}

void SharedMemory::begin_copy(const Actor& actor, unsigned address, int bytes) {
  if (bytes <= 0 || bytes % 16 != 0) raise_fault(concat("a copy of ", bytes, " bytes"));
  for_each_word(address, bytes, [&](Word& word) {
    const char* const wrong = forbids_write(actor, word);
    word.awaits_copy = true;
    return wrong;
  });
}

void SharedMemory::end_copy(unsigned address, const void* from, int bytes, int barrier,
                            std::uint32_t phase, bool async_proxy) {
  void* const to = for_each_word(address, bytes, [&](Word& word) -> const char* {
    word.awaits_copy = false;
    word.writer = kMostWarps + barrier;
    word.written_at = phase;
    word.fenced = async_proxy;
    return nullptr;
  });
  std::memcpy(to, from, bytes);
}

}  // namespace tailfuse::emulator
