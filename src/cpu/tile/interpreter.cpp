#include "cpu/tile/interpreter.h"

#include <utility>

#include "base/interruption.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu {

Interpreter::Interpreter(const StageCall& call)
    : call_(call),
      layout_(call.layout),
      index_(layout_.rank(), -1),
      ranges_(layout_.rank()),
      states_(call.stage.steps.size()),
      slots_(call.stage.slots),
      sizes_(call.meters.size()),
      reader_(layout_, call.intake) {
  for (int s = 0; s < length(states_); ++s) {
    if (call.stage.steps[s].in_memory) result_ = call.tensors[s];
  }
  if (call.contraction != nullptr)
    contractor_ = call.stage.method().contractor(layout_, call.stage, *call.contraction);
}

void Interpreter::run(Index task) {
  const Stage& stage = call_.stage;
  Box tiles{};
  for (int level = layout_.rank(); level > 0; --level) {
    const int axis = layout_.axis_at(level % layout_.rank());
    const Index count = ceil_div(stage.tile_counts[axis], stage.task[axis]);
    const Index first = task % count * stage.task[axis];
    tiles[axis] = {first, std::min(first + stage.task[axis], stage.tile_counts[axis])};
    task /= count;
  }
  run_tiles(tiles, 1);
}

void Interpreter::run_tiles(const Box& tiles, int level) {
  if (level > layout_.rank()) return run_tile();
  const int axis = layout_.axis_at(level % layout_.rank());
  for (Index index = tiles[axis].begin; index < tiles[axis].end; ++index) {
    if (std::exchange(index_[axis], index) != index)
      needed_ranges(call_.graph, call_.stage, axis, index, ranges_[axis]);
    run_tiles(tiles, level + 1);
  }
}

void Interpreter::run_tile() {
  check_interruption();  // A task may be a thread's whole share of a stage.
  for (int s = 0; s < length(states_); ++s) {
    Box box{};
    bool empty = false;
    for (int axis = 0; axis < layout_.rank(); ++axis) {
      box[axis] = ranges_[axis][s];
      empty = empty || box[axis].empty();
    }
    const Step& step = call_.stage.steps[s];
    if (empty || (step.kept && box == states_[s].tile.box)) continue;
    compute(s, box);
    for (int i = 0; i < length(sizes_); ++i) {
      const auto [read, meter] = call_.meters[i];
      if (read == s) meter->read(layout_, states_[s].tile, sizes_[i]);
    }
    if (step.stored && !step.in_memory) store(s);
  }
}

void Interpreter::compute(int s, const Box& box) {
  const Step& step = call_.stage.steps[s];
  const Node& node = call_.graph[step.node];
  StepState& state = states_[s];
  if (step.overwrites >= 0) {
    const Tile& old = states_[step.overwrites].tile;
    state.tile = {layout_.locate(old, box), box, old.stride};
  } else if (s == 0 && result_.data != nullptr) {
    state.tile = layout_.in_memory(box, result_);
  } else if (!step.absorbed) {
    state.tile = layout_.make(box, step.open ? node.shape : step.domain, slots_[step.slot]);
  }
  if (step.absorbed) return;
  switch (step.action) {
    case Action::constant:
      std::fill_n(state.tile.data, kCell, static_cast<float>(node.value));
      break;
    case Action::load:
      layout_.load(state.tile, call_.tensors[s]);
      break;
    case Action::gather:
      gather(state.tile);
      break;
    case Action::contract:
      contractor_->fill(state.tile);
      break;
    case Action::map:
      map(s, box);
      break;
    case Action::reduce:
      reduce(s);
      break;
    case Action::window:
      state.pooler.run(layout_, node, step, state.tile, states_[step.operands[0]].tile);
      break;
  }
}

void Interpreter::gather(const Tile& tile) {
  const int lane = layout_.lane_axis();
  Box slab = tile.box;
  for (Index first = tile.box[lane].begin; first < tile.box[lane].end; first += kCell) {
    slab[lane] = {first, std::min(first + kCell, tile.box[lane].end)};
    reader_.read_cells(slab, layout_.locate(tile, slab), tile.stride);
  }
}

void Interpreter::map(int s, const Box& box) {
  const Step& step = call_.stage.steps[s];
  const Tile& out = states_[s].tile;
  std::array<const float*, 3> in{};
  for (int i = 0; i < length(step.operands); ++i)
    in[i] = layout_.locate(states_[step.operands[i]].tile, box);
  Nest nest;
  // A tile in memory has its slabs innermost.
  const int turn = result_.data != nullptr ? 1 : 0;
  for (int level = turn; level < layout_.rank() + turn; ++level) {
    const int axis = layout_.axis_at(level < layout_.rank() ? level : 0);
    Loop loop{layout_.cells_along(box, axis), {out.stride[axis]}};
    for (int i = 0; i < length(step.operands); ++i)
      loop.stride[i + 1] = states_[step.operands[i]].tile.stride[axis];
    nest.push(loop);
  }
  nest.run(out.data, in, layout_.kernels().map[static_cast<int>(call_.graph[step.node].op)]);
}

void Interpreter::reduce(int s) {
  const Step& step = call_.stage.steps[s];
  const Node& node = call_.graph[step.node];
  Box box = states_[s].tile.box;
  for (const Index reduced : node.attributes.axes) {
    const auto axis = static_cast<int>(reduced);
    box[axis] = reduced_range(call_.stage, step, axis, index_[axis]);
  }
  const Tile* centre = step.operands.size() > 1 ? &states_[step.operands[1]].tile : nullptr;
  states_[s].reducer.run(layout_, node, states_[s].tile, states_[step.operands[0]].tile, box,
                         centre);
}

void Interpreter::store(int s) {
  const Tile& tile = states_[s].tile;
  if (const auto& partials = call_.partials[s])
    return layout_.store(tile, tile.box, partials->part(index_));
  Box owned{};
  for (int axis = 0; axis < layout_.rank(); ++axis) {
    owned[axis] = owned_range(call_.stage.steps[s], axis, index_[axis]);
    if (owned[axis].empty()) return;
  }
  layout_.store(tile, owned, call_.tensors[s]);
}

}  // namespace tailfuse::cpu
