// A thread's working memory. All stages of a call use the same addresses, which so stay in its
// caches.
#pragma once

#include <cstdint>
#include <vector>

#include "base/pool.h"

namespace tailfuse::cpu {

// One worker's memory. What a stage takes from it is void when the stage ends.
class alignas(64) Arena {
 public:
  // While it lives, the calling thread's Scratch comes from this arena.
  class Use {
   public:
    explicit Use(Arena& arena);
    ~Use();
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;

   private:
    Arena* outer_;
  };

  // What was taken as `outgrown`, if anything, is no longer needed.
  float* take(Index floats, const float* outgrown = nullptr);
  void end_stage();
  void end_call();

 private:
  friend class Scratch;

  Buffer block_;
  Index used_ = 0;
  std::vector<Buffer> large_;  // What the block has no room for.
  std::uint64_t stage_ = 1;
};

// A buffer that grows on demand, losing its contents. It keeps to one arena, or to none.
class Scratch {
 public:
  float* reserve(Index floats) {
    if (floats > capacity_ || (arena_ != nullptr && arena_->stage_ != stage_)) renew(floats);
    return data_;
  }

 private:
  void renew(Index floats);

  float* data_ = nullptr;
  Index capacity_ = -1;
  const Arena* arena_ = nullptr;
  std::uint64_t stage_ = 0;
  Buffer own_;
};

}  // namespace tailfuse::cpu
