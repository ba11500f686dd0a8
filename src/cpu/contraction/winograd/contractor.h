// Winograd's algorithm on a tile: one matrix product for each point of each phase, whose results
// are transformed while they are still in the near caches.
#pragma once

#include <optional>

#include "cpu/contraction/direct/contractor.h"
#include "cpu/contraction/paired/inside.h"
#include "cpu/contraction/winograd/algorithm.h"
#include "cpu/contraction/winograd/input.h"
#include "cpu/contraction/winograd/screen.h"

namespace tailfuse::cpu::winograd {

class PatchContractor final : public Contractor {
 public:
  PatchContractor(const TileLayout& layout, const Stage& stage, const ContractionOperands& operands,
                  const Winograd& method);

  void fill(const Tile& tile) override;
  void restart() override;

 private:
  // A transformed axis. The last is level 0, whose points are outermost.
  struct Level {
    int axis = 0;
    Cut cut;
    Index inner_outputs = 1;  // The product of the outputs of deeper levels.
    Index phase = 0;          // The current one.
    Scratch scratch{};
    float* results = nullptr;  // [point][outputs of deeper levels][slab][row][16]
  };

  // Along the direct axis, or a chunk of a long kernel.
  struct Tap {
    Index slice = 0;
    Index row = 0;
    Index weights = 0;
  };

  bool next_phase();
  void schedule(int level, Index point, Index slot);

  void fill_group(const Tile& tile, Index group);
  void place_patches(const Tile& tile);
  void find_taps(const Taps& taps);
  void find_runs();
  Index divert_failures(const Tile& tile, Index index, const Taps& taps);
  void multiply_panel(const Tile& tile, Index start);
  Transform collect(int level);
  void multiply_points(Index count, float* out, Index out_per_point);
  void share_out_fetches();
  void multiply_in_pairs(Index number, float* out);
  void scatter(const Tile& tile, Index start, const Transform& transform);

  const Form& form_;
  const OwnKernels& own_;
  const paired::OwnKernels* pairs_;  // Null for plain products.
  Index weights_per_tap_;
  Index weights_per_slab_;
  int direct_axis_ = -1;
  std::vector<Level> levels_;
  // Every point of every phase in the order of their products, and the first again. The inputs are
  // counted in points, and in floats for the current grid.
  std::vector<CellPoint> schedule_;
  std::vector<CellPoint> points_;

  PatchGrid grid_;
  Index group_ = -1;  // With the grid, what input_ holds.
  PatchInput input_;
  Screen screen_;
  std::optional<direct::DirectContractor> direct_;

  std::vector<Patch> placed_;
  std::vector<Patch> patches_;  // The same, less those that fail the screen.
  std::vector<Tap> taps_;
  std::vector<CellRun> runs_;
  paired::FetchList fetches_{layout_.kernels().vector_width};

  Range rows_;   // Of the current products.
  Range slabs_;  // Likewise.
  RowSplit split_;
  Index next_point_ = 0;
};

}  // namespace tailfuse::cpu::winograd
