// How much of a tail can run on the registers of a given tile.
#pragma once

#include <map>

#include "cuda/schedule/growth.h"
#include "cuda/schedule/views.h"

namespace tailfuse::cuda {

// Where the threads keep one node's value. See kernels/tail.h.
struct Held {
  Layout layout{};
  Shape domain{};  // What the layout covers. A row's statistic has its row's.
  int span = 1;    // Column slots that share a value.
  // A reduction across tiles: each stores its part, and a later launch merges them. That launch
  // also works out the maps of the result alone, which count as open too.
  bool open = false;
};

struct TileTail {
  Stage stage;
  std::map<Id, Held> held;
  Axes tiles{};           // Along n, d, h and w, enough for all that is stored.
  int staging_bytes = 0;  // Of a warp.

  // Estimates for the cost model.
  double instructions = 0;    // Of one thread, for one tile.
  double stored_bytes = 0;    // By the whole stage. A sector that is written in part counts twice.
  double deferred_bytes = 0;  // What later stages must move because the tail ends early.
};

// `layout` is that of the sums of contraction `seed`.
TileTail fuse_tail(const Progress& progress, Id seed, const Layout& layout);

// How many tiles of `layout` cover its extent.
Axes tile_counts(const Layout& layout);

}  // namespace tailfuse::cuda
