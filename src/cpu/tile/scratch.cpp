#include "cpu/tile/scratch.h"

#include <array>
#include <utility>

#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu {
namespace {

#ifdef __SANITIZE_ADDRESS__
constexpr Index kBlockFloats = 0;  // ASan sees overruns only in its own allocations.
#else
constexpr Index kBlockFloats = Index{1} << 19;  // A huge page.
#endif

thread_local Arena* current_arena = nullptr;

// A thread's buffer of this number goes where it was before, if it can. Writing to memory that is
// still in another core's cache takes several times as long.
Buffer allocate_again(Index floats, std::size_t number) {
  thread_local std::array<const float*, 8> places{};
  if (number >= places.size()) return allocate(floats);
  Buffer buffer = allocate(floats, places[number]);
  places[number] = buffer.get();
  return buffer;
}

}  // namespace

Arena::Use::Use(Arena& arena) : outer_(std::exchange(current_arena, &arena)) {}
Arena::Use::~Use() { current_arena = outer_; }

float* Arena::take(Index floats, const float* outgrown) {
  std::erase_if(large_, [&](const Buffer& each) { return each.get() == outgrown; });
  if (used_ + floats >= kBlockFloats)
    return large_.emplace_back(allocate_again(floats, 1 + large_.size())).get();
  if (!block_) block_ = allocate_again(kBlockFloats, 0);
  return block_.get() + std::exchange(used_, used_ + round_up(floats, kCell));
}

void Arena::end_stage() {
  large_.clear();
  used_ = 0;
  ++stage_;
}

void Arena::end_call() {
  end_stage();
  block_.reset();
}

void Scratch::renew(Index floats) {
  Arena* const arena = current_arena;
  const bool is_live = arena_ != nullptr && arena_->stage_ == stage_;
  // It stays as large as it has been, so that it grows no more in later calls.
  floats = std::max(floats, std::exchange(capacity_, -1));
  own_.reset();
  if (arena != nullptr) {
    data_ = arena->take(floats, is_live ? data_ : nullptr);
    stage_ = arena->stage_;
  } else {
    own_ = allocate(floats);
    data_ = own_.get();
  }
  arena_ = arena;
  capacity_ = floats;
}

}  // namespace tailfuse::cpu
