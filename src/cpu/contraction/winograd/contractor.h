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

  void fill(const Tile& tile) override { fill_groups(tile, tile.box, kUnpooled); }
  bool fill_pooled(const Tile& pooled, const Box& box) override {
    return fill_groups(pooled, box, window_);
  }
  void restart() override;

 private:
  // A transformed axis. The last is level 0, whose points are outermost.
  struct Level {
    int axis = 0;
    Cut cut;
    Index inner_outputs = 1;  // The product of the outputs of deeper levels.
    Index phase = 0;          // The current one.
  };

  // Along the direct axis, or a chunk of a long kernel.
  struct Tap {
    Index slice = 0;
    Index row = 0;
    Index weights = 0;
  };

  bool next_phase();
  void schedule(int level, Index point, Index slot);

  bool fill_groups(const Tile& tile, const Box& box, const Window& window);
  bool prepare_input(const Box& box, Index group, Index samples);
  void fill_group(const Tile& tile, const Window& window);
  void place_patches(const Tile& tile, const Window& window);
  void find_taps(const Taps& taps);
  void find_runs();
  Index divert_failures(const Tile& tile, Index index, const Taps& taps);
  const float* find_weights(Range all);
  void multiply_panel(const Tile& tile, Index start, const Window& window);
  void list_lines(const Tile& tile, const Window& window);
  void finish_turn(const Tile& tile, Index start, const Window& window, float* results);
  Transform transform_of(int level, Index in_step) const;
  Transform collect(int level, float* results);
  void multiply(Index count, float* out, Index out_per_point);
  void multiply_points(Index count, float* out, Index out_per_point);
  void multiply_in_pairs(Index count, float* out, Index out_per_point);

  const Winograd& method_;
  const Form& form_;
  const Window& window_;
  const OwnKernels& own_;
  const paired::OwnKernels* pairs_;  // Null for plain products.
  bool is_distant_;                  // Whether its input comes from memory.
  Index weights_per_tap_;
  Index weights_per_slab_;
  int direct_axis_ = -1;
  std::vector<Level> levels_;
  int last_levels_;  // So many are transformed back at once, into the tile.
  // Every point of every phase in the order of their products, and the first again. The inputs are
  // counted in points, and in floats for the current grid.
  std::vector<CellPoint> schedule_;
  std::vector<CellPoint> points_;

  Scratch own_weights_;  // Unless they are packed ahead,
  Range own_slabs_;      // for these,
  Index next_slab_ = 0;  // up to this one.
  Scratch between_;

  PatchGrid grid_;
  Box transformed_{};     // The patches that input_ holds, and their group.
  Index first_lane_ = 0;  // Of the current sample there.
  PatchInput input_;
  Screen screen_;
  std::optional<direct::DirectContractor> direct_;

  std::vector<Patch> placed_;
  std::vector<Patch> patches_;  // The same, less those that fail the screen.
  std::vector<Tap> taps_;
  std::vector<CellRun> runs_;
  std::vector<Line> lines_;
  paired::FetchList fetches_{layout_.kernels().vector_width};

  // [point][outputs of deeper levels][slab][row][16], for each level where its last has its own.
  Scratch results_;
  Range slabs_;                     // Of the current products,
  Range rows_;                      // as are these,
  const float* weights_ = nullptr;  // and these.
  paired::CellRows<float> turn_;
  RowSplit split_;
  Index next_point_ = 0;
};

}  // namespace tailfuse::cpu::winograd
