// Maps that feed one another, as one loop over a tile whose lanes lie side by side. They take a
// short strip at a time, so what passes between them stays in L1, and the stores of the last drain
// while the first works on the next strip.
#pragma once

#include "cpu/tile/lookahead.h"

namespace tailfuse::cpu {

class Strips {
 public:
  // Without a tile, it is the result of the latest map with that slot.
  struct Operand {
    const Tile* tile = nullptr;
    int slot = -1;
    bool is_cold = false;  // It lies in memory, and no earlier step has read it.
  };

  Strips(const TileLayout& layout, Lookahead& lookahead) : layout_(layout), lookahead_(lookahead) {}

  void start(const Box& box) {
    box_ = box;
    maps_.clear();
    slots_.clear();
    has_cold_ = false;
  }
  void add(Op op, std::span<const Operand> operands, int slot);
  // Whether a cell of every operand may start at any lane. Then `out` may lie in a tensor whose
  // rows end within a cell.
  bool starts_anywhere() const;
  // With `streams`, the results go past the caches where they fill whole lines.
  void run(const Tile& out, bool is_ragged, bool streams);

 private:
  struct Map {
    void (*kernel)(const Plane&);
    int count;
    int slot;
    std::array<Operand, 3> operands{};
    Plane plane{};
  };

  // So many cells of so many rows. It starts `shift` lanes into the first cell.
  struct Strip {
    Range rows;
    Range cells;
    Index shift = 0;
  };

  Index strip_cells() const;
  void run_from(int level, Box box);
  void run_plane(const Box& box);
  void run_ragged_row(Index row, Index lanes);
  void run_strip(const Strip& strip, float* out, bool streams);

  const TileLayout& layout_;
  Lookahead& lookahead_;
  Box box_{};
  std::vector<Map> maps_;
  std::vector<int> slots_;  // Of all maps but the last. Each has a strip of its own.
  const Tile* out_ = nullptr;
  bool has_cold_ = false;
  bool is_ragged_ = false;
  bool streams_ = false;
};

}  // namespace tailfuse::cpu
