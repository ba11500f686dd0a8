// How a graph of primitives runs: its stages, their tiles, and where each value lives.
#pragma once

#include <optional>
#include <string>

#include "plan/policy.h"
#include "plan/winograd.h"

namespace tailfuse::plan {

// A tile is an array of cells, each a block of 16 neighbours along the stage's lane axis.
inline constexpr Index kLanes = 16;

// Where an algorithm does not follow the tiles, it sums products in passes of at most this many.
inline constexpr Index kPassDepth = 256;

// With streamed weights, up to so many rows are multiplied by dot products.
inline constexpr Index kMostDotRows = 8;

// Up to so many output channels, a convolution has terms in the lanes.
inline constexpr Index kMostNarrowChannels = 4;

struct Machine {
  Index l1_bytes = Index{32} << 10;
  Index l2_bytes = Index{512} << 10;
  int vector_width = 8;
  int panel_blocks = 1;   // Blocks of output channels that the micro-kernel likes to take at once.
  int accumulators = 12;  // The vectors of sums that it keeps in registers.
  int cores = 1;
  int threads = 1;
  bool cold_weights = false;  // The graph has more than stay in the caches from call to call.

  // What bears on rounding is chosen for this, so that the thread count has no say.
  Machine with_all_cores() const {
    Machine all = *this;
    all.threads = cores;
    return all;
  }
};

// Buffers are numbered: the graph's sources, its outputs, then the workspaces.
struct Placement {
  int buffer = -1;
  Shape strides{};
  Index offset = 0;
  // If there are any, they stand for the stride of axis 1. Such a value is stored, and never read.
  Shape channel_offsets{};
};

enum class Action : std::uint8_t { load, constant, gather, contract, map, reduce, window };

// Produces one node's part of a tile.
struct Step {
  Action action = Action::load;
  ir::Id node = -1;
  std::vector<int> operands{};  // Earlier steps. A contraction or a gather has none.
  std::vector<Sliding> sliding{};
  bool stored = false;
  // A reduction that spans tiles. Each tile stores a partial result, merged when the stage ends.
  bool open = false;
  // The tiles divide `domain` among them, `share` to each. It is the node's shape, or for an open
  // reduction that of its operand.
  Shape domain{};
  Shape share{};
  Shape lead{};            // By how much the first tile falls short of its share.
  Shape scale{};           // How far the windows before this step have shrunk each axis.
  int slot = -1;           // Which of a thread's scratch buffers holds the result.
  int overwrites = -1;     // The operand step whose place the result takes, if any.
  bool kept = false;       // Nothing overwrites the result, so the next tile may reuse it.
  bool absorbed = false;   // The contraction does its work.
  bool in_memory = false;  // It is stored by being computed: the tile lies in its buffer.
};

// What a stage's first step does to its input while it reads that: gathers, and maps whose other
// operands vary only with the sample and the channel. None of their results reach memory.
struct Head {
  ir::Id source = -1;
  std::vector<ir::Id> nodes{};  // In order. Each reads the one before, and the first the source.
};

// What the lanes of the direct method's multiply-adds hold.
enum class Lanes : std::uint8_t {
  outputs,  // Output channels, which all take one input.
  groups,   // Output channels of narrow groups, each with an input of its own.
  inputs,   // Terms of one sum, for a convolution with very few output channels.
};

// The first steps of the tail that the micro-kernel takes over while the sums are in registers.
struct Finish {
  int addend = -1;  // A load step.
  bool clamps = false;
  float low = 0;
  float high = 0;
};

struct Contraction {
  Index groups = 1;
  Index depth = 1;           // Input channels of one group.
  Index depth_block = 1;     // How many of them are packed and multiplied at a time.
  Index group_channels = 1;  // Output channels of one group.
  Index taps = 1;
  // Whether weights that are not frozen get packed once for all tiles, or by each as it goes.
  bool packs_ahead = true;
  bool frozen = false;
  Lanes lanes = Lanes::outputs;
  // The strides of the input and of the result, where it uses them as they lie in memory.
  Shape in_place{};
  Shape through{};
  Finish finish{};
  bool fetches_input =
      false;  // It reads in place with a stride, which the hardware does not follow.

  std::vector<WinogradAxis> winograd{};  // For each axis, or else empty.
  Index patches_at_once = 36;            // The rows of one of its products,
  Index blocks_at_once = 1;              // and the blocks of output channels.

  int strassen_levels = 0;
  bool streams_weights = false;  // As Strassen does, but with one plain product.
  // Of both: the input channels for one sweep over a block's columns.
  Index sweep_depth = kPassDepth;

  // Whether it trades accuracy for speed.
  bool is_fast() const { return !winograd.empty() || strassen_levels > 0; }
  Contraction as_direct() const {
    Contraction direct = *this;
    direct.winograd.clear();
    direct.strassen_levels = 0;
    direct.streams_weights = false;
    if (lanes == Lanes::inputs) direct.lanes = Lanes::outputs;
    return direct;
  }
};

// One pass over memory: every tile runs all the steps.
struct Stage {
  std::vector<Step> steps{};
  std::optional<Contraction> contraction{};  // It is the first step.
  Head head{};
  int lane_axis = 0;
  int slots = 0;
  Shape domain{};  // The shape that the first computed step makes or reads.
  Shape tile{};
  Shape tile_counts{};
  Shape task{};  // So many tiles along each axis share work, and so stay on one thread.
  std::vector<Range> bands{};  // If there are any, the tasks of each end before the next start.
  double cycles = 0;           // The cost model's estimate.

  // Whether the contraction is computed for a whole task at once, and tiles only serve the tail.
  bool has_blocks() const {
    return contraction && (contraction->strassen_levels > 0 || contraction->streams_weights);
  }

  bool is_fast() const { return contraction && contraction->is_fast(); }

  int rank() const { return length(domain); }
  Index task_count() const {
    Index count = 1;
    for (int axis = 0; axis < rank(); ++axis) count *= ceil_div(tile_counts[axis], task[axis]);
    return count;
  }
};

// A workspace may share memory with the one that its first stage reads last, if it starts at least
// so many floats below that one's start, or so many above.
struct Overlap {
  int input = -1;
  Index below = 1;
  Index above = 1;
};

struct Workspace {
  Index floats = 0;
  int first_stage = 0;
  int last_stage = 0;
  Index offset = 0;  // In the one allocation that holds them all.
  Overlap overlap{};
};

struct Plan {
  ir::Graph graph;
  std::vector<Placement> placements;  // For each node. Values that stay in tiles have no buffer.
  std::vector<Workspace> workspaces;
  std::vector<Stage> stages;
  ir::Id last_contraction = -1;
  int first_workspace = 0;
  Index workspace_floats = 0;
  Machine machine{};  // On the CPU, what it was made for, and under which policy.
  Policy policy{};
};

inline bool computes(const Step& step) {
  return step.action != Action::load && step.action != Action::constant;
}

// `strides` holds those of the graph's sources, then those of its outputs.
Plan make_plan(const ir::Graph& graph, const std::vector<Shape>& strides, const Machine& machine,
               const Policy& policy = {});

std::string describe(const Plan& plan);
std::string describe_algorithm(const Stage& stage);

// The part of the step's domain that belongs to the tile at `index` along `axis`.
inline Range owned_range(const Step& step, int axis, Index index) {
  const Index begin = index * step.share[axis] - step.lead[axis];
  const Range range = {std::max<Index>(begin, 0),
                       std::min(begin + step.share[axis], step.domain[axis])};
  return range.empty() ? Range{} : range;
}

inline Index owner_count(const Step& step, int axis) {
  return ceil_div(step.domain[axis] + step.lead[axis], step.share[axis]);
}

// What a reduce step combines along one of its axes.
inline Range reduced_range(const Stage& stage, const Step& step, int axis, Index index) {
  return step.open ? owned_range(step, axis, index)
                   : Range{0, stage.steps[step.operands[0]].domain[axis]};
}

// What each step must compute along `axis` for the tile at `index`: its own part and any halo.
void needed_ranges(const ir::Graph& graph, const Stage& stage, int axis, Index index,
                   std::vector<Range>& ranges);

}  // namespace tailfuse::plan
