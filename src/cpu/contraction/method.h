// The interface between the contraction algorithms and all else. An algorithm is a folder beside
// this file, with an entry in algorithms.cpp. It offers methods, each one way to compute a layer.
#pragma once

#include <cmath>
#include <memory>
#include <span>

#include "cpu/cost/memory.h"
#include "ir/sliding.h"

namespace tailfuse::cpu {

using Box = std::array<Range, kMaxRank>;

class Contractor;
struct ContractionOperands;
struct PackedWeights;
struct Schedule;
struct Stage;
class TileLayout;
class WeightPacker;

// Where a method does not follow the tiles, it sums products in passes of at most this many.
inline constexpr Index kPassDepth = 256;

// How much a method's loops take at a time. They follow from the tile, and change no result.
struct Loops {
  bool packs_ahead = true;  // Weights are packed once for all tiles, and not by each as it goes.
  Index rows = 1;           // Of one product,
  Index slabs = 1;          // and its slabs of output channels.
  Index depth = kPassDepth;
};

// What a method computes at once: a tile, or with `has_blocks` the block of a whole task.
struct Piece {
  const Machine& machine;
  const Axes& input_strides;
  double input_floats;
  double intake_cycles;  // For each cell of the input.
  Box box{};

  // For packing a box of the input.
  double reading_cycles(const Extents& extents) const {
    double floats = 1;
    for (int axis = 0; axis < length(input_strides); ++axis) floats *= real(extents[axis]);
    return transfer_cycles(extents, input_strides, input_floats, machine) +
           floats / kCell * intake_cycles;
  }
};

struct Cost {
  double per_piece = 0;  // In cycles. It is infinite if the piece needs too much memory.
  double per_call = 0;   // On one thread.
  double scratch_bytes = 0;
  double piece_weight_lines = 0;
  double all_weight_lines = 0;
  bool shares_input = false;  // All tiles along the lanes make one task, which packs it once.
  Loops loops{};              // With which it costs that.
};

// A thread takes neighbouring tiles, and keeps the packed input of the latest. This is how many of
// them, along the lanes, one packing serves.
double tiles_per_packing(const Stage& stage, const Machine& machine);

// Tiles along an axis start at multiples of `span`, less `lead`.
struct Grid {
  Index span = 1;
  Index lead = 0;
};

// What a method can do with sums in registers, where it writes them straight to memory.
enum class Through : std::uint8_t { never, clamps, adds_and_clamps };

class Method {
 public:
  virtual ~Method() = default;

  virtual std::string describe(const Stage& stage) const = 0;
  virtual Cost cost(const Stage& stage, const Piece& piece) const = 0;
  // For a whole call on one thread, whatever the tiles. Tiling every method would take too long, so
  // this picks the few of each `family` that are worth it.
  virtual double rough_cycles(const Stage&, const Machine&) const { return 0; }

  // The room that so many input channels take at a position of the packed input, in floats.
  Index packed_depth(Index channels) const { return ceil_div(channels, channels_per_term); }

  // Whether `pack` runs before the tiles. If not, they read the weights where they lie.
  virtual bool packs(const Stage&) const { return true; }
  virtual PackedWeights pack(const Stage& stage, const WeightPacker& packer, int threads) const;
  virtual std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                                 const ContractionOperands& operands) const = 0;

  // One deviation of its error at the worst output, over the root of the sum of the terms' squares.
  // It is 0 unless the method is fast: unless it trades accuracy for speed.
  double error = 0;
  double unevenness = 1;  // The factor in that which only some outputs suffer in full.
  // A norm's gain is known only afterwards, so a large error before it may cost a second attempt.
  // A method that gains only a few percent gives way there to one with at most this error.
  double error_before_norm = INFINITY;
  int family = 0;
  int channels_per_term = 1;     // That its micro-kernel takes from the room of one float.
  bool shuts_out_later = false;  // Of its algorithm's offer, if the policy allows this one.
  Shape packing{};               // Two of one class with the same pack the same bytes.
  std::array<Grid, kMaxRank> grid{};
  bool has_blocks = false;  // It computes a whole task at once, and tiles only serve the tail.
  bool rounds_by_tile = false;
  bool may_pack_by_tile = true;     // It allows Loops::packs_ahead to be false.
  bool steps_through_depth = true;  // It allows a depth step of less than the whole depth.
  bool reads_in_place = true;       // Where the input's channels lie side by side.
  bool applies_gate = false;        // That of a gated layer, if it reads in place.
  bool pools = false;  // It takes the maxima of the stage's second step, as it makes the sums.
  bool clamps_tiles = false;  // It can clamp its sums even if it never writes through.
  Through through = Through::never;
};

using Methods = std::vector<std::shared_ptr<const Method>>;

struct Algorithm {
  const char* option;  // Its name in the option `rewrites`. Null if it cannot be turned off.
  bool is_fast;
  Methods (*offer)(const Schedule& plan, const Stage& stage);  // None where it does not apply.
  bool rounds_operands = false;  // To their layer's precision. Then it serves Node::must_round.
};

// In order of preference among equals. The first applies to every layer.
std::span<const Algorithm> algorithms();

// One deviation of the error of a serial sum of so many products, in the terms of Method::error.
double sum_error(Index terms);

}  // namespace tailfuse::cpu
