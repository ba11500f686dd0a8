// The micro-kernels of attention. Its two products are the direct method's, or paired.
#pragma once

#include "cpu/kernels/kernels.h"

namespace tailfuse::cpu::attention {

// Of the keys so far, for the 16 queries of a slab.
struct alignas(64) Running {
  float largest[kCell];  // Of the scores, but never -Inf.
  float total[kCell];    // Of exp(score - largest).
  float rescale[kCell];  // What the latest keys have done to the earlier ones' weights.
};

// A mask hides a key from a query where it lies between these, or else where it lies outside.
struct Hiding {
  float low = 0;
  float high = 0;
  bool is_inside = true;
};

// Rows of memory to prefetch. A kernel moves it on by what it has fetched.
struct Fetch {
  const float* row = nullptr;
  std::int64_t rows = 0;
  std::int64_t per_row = 0;
  std::int64_t floats = 0;  // Of each.
};

// A cell for each key.
struct Scores {
  float* cells = nullptr;
  std::int64_t keys = 0;
  std::int64_t slab = 0;  // Its number in the block.
};

// Dense rows of whole cells, and a number for each of their features.
struct Features {
  float* rows = nullptr;
  std::int64_t count = 0;
  std::int64_t width = 0;
  float* each = nullptr;
};

struct OwnKernels {
  // Turns the scores into exp(score - largest).
  void (*weigh)(Scores, Running& running, Fetch& ahead);
  // The same for finite scores, as a slab of columns for paired products. Its head lies before
  // them.
  void (*weigh_pairs)(Scores, Running& running, Fetch& ahead);
  // Centres each feature, and divides it by its RMS, which it notes.
  void (*standardise)(const Features&);
  // Notes the share of each feature's values that are tiny beside its RMS. With NaN or Inf, all
  // are.
  void (*count_tiny)(const Features&);
  // How many keys in a row are hidden from all lanes, with `per_key` floats from one to the next.
  std::int64_t (*count_hidden)(const float* mask, std::int64_t keys, std::int64_t per_key,
                               Hiding hiding);
  // sums = rescale * sums + the sum of weights[key * 16] * values[key], for a width of whole cells.
  void (*add_rows)(float* sums, std::int64_t width, float rescale, const float* weights,
                   const float* values, std::int64_t keys, std::int64_t per_key);
};

}  // namespace tailfuse::cpu::attention
