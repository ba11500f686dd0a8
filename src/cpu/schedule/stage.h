// One pass over memory on the CPU: the steps that each tile runs, and how the tiles are cut.
#pragma once

#include <memory>
#include <optional>

#include "base/axes.h"
#include "cpu/contraction/method.h"

namespace tailfuse::cpu {

inline constexpr int kRowAxis = 2;  // Along which a relay advances.

enum class Action : std::uint8_t {
  load,
  constant,
  gather,
  contract,
  map,
  reduce,
  window,
  rotate,
  routine
};

// When a load makes no copy, but lets its users read the tensor where it lies.
enum class Borrowing : std::uint8_t { never, long_rows, always };

// Produces one node's part of a tile.
struct Step {
  Action action = Action::load;
  Id node = -1;
  std::vector<int> operands{};  // Earlier steps. A contraction or a gather has none.
  std::vector<Sliding> sliding{};
  bool stored = false;
  // A reduction that spans tiles. Each tile stores a partial result, merged when the stage ends.
  bool open = false;
  // The tiles divide `domain` among them, `share` to each. It is the node's shape, or for an open
  // reduction that of its operand.
  Axes domain{};
  Axes share{};
  Axes lead{};            // By how much the first tile falls short of its share.
  Axes scale{};           // How far the windows before this step have shrunk each axis.
  int slot = -1;          // Which of a thread's scratch buffers holds the result.
  int overwrites = -1;    // The operand step whose place the result takes, if any.
  bool kept = false;      // Nothing overwrites the result, so the next tile may reuse it.
  bool absorbed = false;  // The contraction does its work, or a reduction that `squares`.
  bool squares = false;   // A reduction takes the squares of its operand.
  bool only_stores =
      false;               // It would round what its store rounds anyway, so it does nothing else.
  bool in_memory = false;  // It is stored by being computed: the tile lies in its buffer.
  bool in_strips = false;  // It is among the last maps, which may run as one loop.
  Borrowing borrowing = Borrowing::never;
};

// What a stage's first step does to its input while it reads that: gathers, and maps whose other
// operands vary only with the sample and the channel. None of their results reach memory.
struct Intake {
  Id source = -1;
  std::vector<Id> nodes{};  // In order. Each reads the one before, and the first the source.
};

// The first steps of the tail that the micro-kernel takes over while the sums are in registers.
struct Finish {
  int addend = -1;  // A load step.
  Clamp clamp{};
};

struct Contraction {
  Index groups = 1;
  Index depth = 1;           // Input channels of one group.
  Index depth_step = 1;      // How many of them the direct method packs and multiplies at a time.
  Index group_channels = 1;  // Output channels of one group.
  Index taps = 1;
  bool is_linear = false;
  bool is_batched = false;  // It is linear, with a second operand for each matrix of the first.
  bool is_planar = false;   // The lanes hold positions along the last axis, and not channels.
  Dtype precision = Dtype::float32;  // As in Node.
  Dtype weights = Dtype::float32;    // As they lie in memory.
  bool frozen = false;               // Its weights are packed once for all calls.
  // Its intake only multiplies each channel by a gate, which a method may apply in another place.
  bool is_gated = false;
  // The strides of the input and of the result, where it uses them as they lie in memory.
  Axes in_place{};
  Axes through{};
  Finish finish{};
  std::shared_ptr<const Method> method{};
  Loops loops{};

  // Of a linear layer. Fewer may well stay in the cache.
  bool has_large_weights() const { return is_linear && depth * group_channels >= 1 << 15; }
};

struct Stage {
  std::vector<Step> steps{};
  std::optional<Contraction> contraction{};  // It is the first step.
  Intake intake{};
  int lane_axis = 0;
  bool has_whole_rows = false;  // In its tiles, the slabs of a position lie side by side.
  int slots = 0;
  Axes domain{};  // The shape that the first computed step makes or reads.
  Axes tile{};
  Axes tile_counts{};
  Axes task{};  // So many tiles along each axis share work, and so stay on one thread.
  std::vector<Range> bands{};  // If there are any, the tasks of each end before the next start.
  double cycles = 0;           // The cost model's estimate.

  const Contraction& layer() const { return contraction.value(); }
  const Method& method() const { return *layer().method; }
  // Such a stage loads the operands of one op and stores its result, and has no tiles.
  bool is_routine() const { return steps.back().action == Action::routine; }
  bool has_blocks() const { return contraction && method().has_blocks; }
  bool pools_in_method() const { return contraction && method().pools; }
  bool is_fast() const { return contraction && method().error > 0; }
  Grid grid(int axis) const { return contraction ? method().grid[axis] : Grid{}; }

  int rank() const { return length(domain); }
  Index task_count() const { return count_tasks(task); }  // Unless it is a routine.
  Index count_tasks(std::span<const Index> each) const {
    Index count = 1;
    for (int axis = 0; axis < rank(); ++axis) count *= ceil_div(tile_counts[axis], each[axis]);
    return count;
  }
};

// Whether tiles cannot compute it, as they hold only floats, and a box of them at a time.
inline bool needs_routine(const Node& node) {
  return node.kind() == Kind::routine || !node.is_float();
}

inline bool computes(const Step& step) {
  return step.action != Action::load && step.action != Action::constant;
}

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
// `ranges` has one for each step.
void needed_ranges(const ir::Graph& graph, const Stage& stage, int axis, Index index,
                   std::span<Range> ranges);

}  // namespace tailfuse::cpu
