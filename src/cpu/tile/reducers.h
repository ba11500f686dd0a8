// Reductions and windows within a tile.
#pragma once

#include "cpu/tile/lookahead.h"

namespace tailfuse::cpu {

// One thread's part of one reduce step.
class Reducer {
 public:
  // Combines `box` of `in` into `out`. `centre` is null for a reduction without one.
  void run(const TileLayout& layout, const Node& node, const Step& step, const Tile& out,
           const Tile& in, const Box& box, const Tile* centre, Lookahead& lookahead);

 private:
  std::vector<Index> offsets_;
  Scratch per_lane_;
};

// One thread's part of one window step.
class Pooler {
 public:
  void run(const TileLayout& layout, const Node& node, const Step& step, const Tile& out,
           const Tile& in, Lookahead& lookahead);

 private:
  // Neighbouring outputs along an axis whose windows are alike and evenly spaced.
  struct Segment {
    Range out;
    Index input = 0;  // Of the first output's first tap.
    Index spacing = 0;
    Index taps = 0;
    Index divisor = 0;
  };

  static void find_segments(const Node& node, const Sliding& sliding, Range out,
                            std::vector<Segment>& found);

  Box box_{};  // What segments_ covers.
  std::array<std::vector<Segment>, kMaxRank> segments_;
  Shape counts_;
  Shape choice_;
  std::vector<Index> offsets_;
};

}  // namespace tailfuse::cpu
