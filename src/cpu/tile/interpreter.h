// The interpreter: one thread running a stage's steps over one tile after another, and call after
// call.
#pragma once

#include <optional>

#include "cpu/accuracy/meter.h"
#include "cpu/contraction/contractor.h"
#include "cpu/tile/partials.h"
#include "cpu/tile/reducers.h"
#include "cpu/tile/strips.h"

namespace tailfuse::cpu {

// What the threads of one stage share during one call.
struct StageCall {
  const ir::Graph& graph;
  const Stage& stage;
  const Kernels& kernels;
  const IntakeOperands& intake;
  std::vector<Tensor> tensors{};                    // For each step that loads or stores.
  std::vector<std::optional<Partials>> partials{};  // For each open step.
  const ContractionOperands* contraction = nullptr;
  std::vector<std::pair<int, const Meter*>> meters{};  // And the steps that they read.
  // What each step needs along each axis, by tile and step. Empty where the tiles are too many.
  std::array<std::span<const Range>, kMaxRank> ranges{};
  Index number = 0;  // Of the call.
};

class Interpreter {
 public:
  // `trays` are as in TileLayout.
  Interpreter(const StageCall& call, float* const* trays);

  // Tasks and their tiles go with the lane axis fastest, so that neighbours share their input.
  void run(Index task);
  // All tiles of one sample that have these indices along the rows.
  void run_rows(Index sample, Range rows);
  // What each of the call's meters has read on this thread.
  std::span<const budget::Sizes> sizes() const {
    return number_ == call_.number ? sizes_ : std::span<const budget::Sizes>();
  }

 private:
  struct StepState {
    Tile tile;
    bool is_borrowed = false;  // It lies in a tensor, which no later step may overwrite.
    Reducer reducer;
    Pooler pooler;
  };

  void start_call();
  void run_tiles(const Box& tiles, int level);
  void run_tile();
  Box needed_box(int s) const;
  bool is_empty(const Box& box) const;
  bool contract_and_pool();
  void run_strips(const Box& box);
  bool is_ragged(const Box& box) const;
  bool has_rows_after(int s, const Box& box) const;
  bool borrows(int s, const Box& box) const;
  Box owned_box(int s) const;
  void place(int s, const Box& box);
  void compute(int s, const Box& box);
  void gather(const Tile& tile);
  void map(int s, const Box& box);
  void rotate(int s, const Box& box);
  void reduce(int s);
  void store(int s);

  const StageCall& call_;
  TileLayout layout_;
  Axes index_;
  Index number_ = -1;                            // Of the latest call that it has worked for.
  std::array<const Range*, kMaxRank> ranges_{};  // By axis and step.
  std::array<std::vector<Range>, kMaxRank> own_ranges_;
  std::vector<StepState> states_;
  std::vector<Scratch> slots_;
  std::vector<budget::Sizes> sizes_;
  Reader reader_;
  Lookahead lookahead_;
  Strips strips_;
  int last_in_strips_;
  Index maps_in_strips_;
  bool is_all_strips_;  // They are several, and no other step computes.
  bool only_copies_;
  bool pools_;                      // The contraction tries to run the second step too.
  const Tensor* result_ = nullptr;  // Where the contraction writes, if not to scratch.
  std::unique_ptr<Contractor> contractor_;
};

}  // namespace tailfuse::cpu
