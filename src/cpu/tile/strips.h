// Maps that follow one another, as one loop over a tile whose lanes lie side by side. They take a
// short strip at a time, so what passes between them stays in L1, and the stores of the last drain
// while the first works on the next strip.
#pragma once

#include "cpu/tile/lookahead.h"

namespace tailfuse::cpu {

class Strips {
 public:
  explicit Strips(const TileLayout& layout) : layout_(layout) {}

  void start(const Box& box) {
    box_ = box;
    maps_.clear();
  }
  // A null operand is the result of the map before.
  void add(Op op, std::span<const Tile* const> operands);
  // With `streams`, the results go past the caches where they fill whole lines.
  void run(const Tile& out, bool streams, Lookahead& lookahead);

 private:
  struct Map {
    void (*kernel)(const Plane&);
    int count;
    std::array<const Tile*, 3> operands{};
    Plane plane{};
  };

  void run_from(int level, Box box, const Tile& out, bool streams, Lookahead& lookahead);
  void run_plane(const Box& box, const Tile& out, bool streams, Lookahead& lookahead);

  const TileLayout& layout_;
  Box box_{};
  std::vector<Map> maps_;
};

}  // namespace tailfuse::cpu
