#include "cpu/tile/interpreter.h"

#include <functional>
#include <utility>

#include "base/interruption.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu {

static constexpr Index kLongRow = 512;

static Index count_passes(const Stage& stage) {
  return std::ranges::count_if(stage.steps, [&](const Step& step) {
    const bool reduces = (step.action == Action::reduce || step.action == Action::window) &&
                         stage.steps[step.operands[0]].domain == stage.domain;
    return reduces || (step.action == Action::map && step.domain == stage.domain &&
                       !step.only_stores && !step.absorbed);
  });
}

// Whether the stage would widen a tensor only to round it again, as when a cache of 16 bits grows.
static bool only_copies(const StageCall& call) {
  const std::vector<Step>& steps = call.stage.steps;
  const auto is_plain = [&](const Tensor& tensor) {
    return tensor.data.dtype == call.tensors[1].data.dtype && tensor.channel_offsets == nullptr &&
           (*tensor.strides)[call.stage.lane_axis] == 1 && !tensor.is_huge &&
           !tensor.has_spare_channels;
  };
  return steps.size() == 2 && steps[0].action == Action::load && steps[1].only_stores &&
         steps[0].domain == steps[1].domain && call.meters.empty() &&
         std::ranges::all_of(call.tensors, is_plain);
}

Interpreter::Interpreter(const StageCall& call, float* const* trays)
    : call_(call),
      layout_(call.kernels, call.stage, trays),
      index_(layout_.rank(), -1),
      states_(call.stage.steps.size()),
      slots_(call.stage.slots),
      sizes_(call.meters.size()),
      reader_(layout_, call.intake),
      lookahead_(count_passes(call.stage)),
      strips_(layout_, lookahead_),
      last_in_strips_(length(states_) - (call.stage.steps.back().only_stores ? 2 : 1)),
      maps_in_strips_(std::ranges::count_if(call.stage.steps, &Step::in_strips)),
      is_all_strips_(maps_in_strips_ > 1 &&
                     maps_in_strips_ == std::ranges::count_if(call.stage.steps,
                                                              [](const Step& step) {
                                                                return computes(step) &&
                                                                       !step.only_stores;
                                                              })),
      only_copies_(only_copies(call)),
      pools_(call.stage.pools_in_method() &&
             std::ranges::count(call.meters, 0, &std::pair<int, const Meter*>::first) == 0) {}

void Interpreter::start_call() {
  number_ = call_.number;
  for (int s = 0; s < length(states_); ++s) {
    states_[s].tile.box = {};
    if (call_.stage.steps[s].in_memory) result_ = &call_.tensors[s];
  }
  std::ranges::fill(sizes_, budget::Sizes{});
  if (contractor_) {
    contractor_->restart();
  } else if (call_.contraction != nullptr) {
    contractor_ = call_.stage.method().contractor(layout_, call_.stage, *call_.contraction);
  }
}

void Interpreter::run(Index task) {
  if (number_ != call_.number) start_call();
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

void Interpreter::run_rows(Index sample, Range rows) {
  if (number_ != call_.number) start_call();
  Box tiles{};
  for (int axis = 0; axis < layout_.rank(); ++axis) tiles[axis].end = call_.stage.tile_counts[axis];
  tiles[0] = {sample, sample + 1};
  tiles[kRowAxis] = rows;
  run_tiles(tiles, 1);
}

void Interpreter::run_tiles(const Box& tiles, int level) {
  if (level > layout_.rank()) return run_tile();
  const int axis = layout_.axis_at(level % layout_.rank());
  for (Index index = tiles[axis].begin; index < tiles[axis].end; ++index) {
    if (!call_.ranges[axis].empty()) {
      ranges_[axis] = &call_.ranges[axis][index * length(states_)];
    } else if (index_[axis] != index) {
      own_ranges_[axis].resize(states_.size());
      needed_ranges(call_.graph, call_.stage, axis, index, own_ranges_[axis]);
      ranges_[axis] = own_ranges_[axis].data();
    }
    index_[axis] = index;
    run_tiles(tiles, level + 1);
  }
}

void Interpreter::run_tile() {
  check_interruption();  // A task may be a thread's whole share of a stage.
  if (only_copies_) {
    if (const Box box = owned_box(1); !is_empty(box))
      layout_.copy_as_is(box, call_.tensors[0], call_.tensors[1]);
    return;
  }
  lookahead_.stop();
  const bool is_pooled = pools_ && contract_and_pool();
  for (int s = is_pooled ? 1 : 0; s < length(states_); ++s) {
    const Box box = needed_box(s);
    const Step& step = call_.stage.steps[s];
    if (is_empty(box) || (step.kept && box == states_[s].tile.box)) continue;
    const bool may_be_in_strips = step.in_strips && call_.meters.empty();
    if (may_be_in_strips && s < last_in_strips_) continue;
    if (may_be_in_strips && (maps_in_strips_ > 1 || is_ragged(box))) {
      run_strips(box);
    } else if (s > 1 || !is_pooled) {
      compute(s, box);
    }
    for (int i = 0; i < length(sizes_); ++i) {
      const auto [read, meter] = call_.meters[i];
      if (read == s) meter->read(layout_, states_[s].tile, sizes_[i]);
    }
    if (step.stored && !step.in_memory && !states_[s].is_borrowed) store(s);
  }
}

Box Interpreter::needed_box(int s) const {
  Box box{};
  for (int axis = 0; axis < layout_.rank(); ++axis) box[axis] = ranges_[axis][s];
  return box;
}

bool Interpreter::is_empty(const Box& box) const {
  return std::any_of(box.begin(), box.begin() + layout_.rank(), std::mem_fn(&Range::empty));
}

bool Interpreter::contract_and_pool() {
  const Box pooled = needed_box(1);
  if (is_empty(pooled)) return false;
  place(1, pooled);
  return contractor_->fill_pooled(states_[1].tile, needed_box(0));
}

void Interpreter::run_strips(const Box& box) {
  const std::vector<Step>& steps = call_.stage.steps;
  strips_.start(box);
  for (int s = 0; s <= last_in_strips_; ++s) {
    const Step& step = steps[s];
    if (!step.in_strips) continue;
    place(s, box);
    std::array<Strips::Operand, 3> operands{};
    for (int i = 0; i < length(step.operands); ++i) {
      const int from = step.operands[i];
      operands[i] = {steps[from].in_strips ? nullptr : &states_[from].tile, steps[from].slot,
                     is_all_strips_ && states_[from].is_borrowed && !steps[from].kept};
    }
    strips_.add(call_.graph[step.node].op, std::span(operands).first(step.operands.size()),
                step.slot);
  }
  StepState& last = states_[last_in_strips_];
  const Tensor& result = call_.tensors[last_in_strips_];
  const bool lands_ragged = is_ragged(box) && strips_.starts_anywhere();
  if (lands_ragged) {
    last.tile = layout_.in_memory(box, result);
    last.is_borrowed = true;
  }
  strips_.run(last.tile, lands_ragged, last.is_borrowed && result.is_huge);
}

// Whether the last step in strips stores long rows that end within a cell.
bool Interpreter::is_ragged(const Box& box) const {
  const Tensor& result = call_.tensors[last_in_strips_];
  return call_.stage.steps[last_in_strips_].stored && box[layout_.lane_axis()].size() >= kLongRow &&
         layout_.has_adjacent_lanes(result) && !layout_.lies_in_cells(box, result) &&
         box == owned_box(last_in_strips_);
}

Box Interpreter::owned_box(int s) const {
  Box owned{};
  for (int axis = 0; axis < layout_.rank(); ++axis)
    owned[axis] = owned_range(call_.stage.steps[s], axis, index_[axis]);
  return owned;
}

// Whether the box has long rows of an input, and the spare lanes of each can be the next one's
// first.
bool Interpreter::has_rows_after(int s, const Box& box) const {
  const Node& node = call_.graph[call_.stage.steps[s].node];
  const Shape& strides = *call_.tensors[s].strides;
  const int lane = layout_.lane_axis();
  if (node.op != Op::input || !layout_.has_adjacent_lanes(call_.tensors[s]) ||
      box[lane].size() < kLongRow / 2)
    return false;
  bool ends_early = false;
  for (int axis = layout_.rank() - 1; axis >= 0; --axis) {
    const Index inner = axis + 1 < layout_.rank() ? strides[axis + 1] * node.shape[axis + 1] : 1;
    if (strides[axis] != inner) return false;
    ends_early = ends_early || (axis < lane && box[axis].end < node.shape[axis]);
  }
  return ends_early;
}

// Whether the step's tile can lie in the tensor that it loads or stores, which spares the copy.
bool Interpreter::borrows(int s, const Box& box) const {
  const Step& step = call_.stage.steps[s];
  const bool lands = step.action == Action::map && step.stored && !step.in_memory;
  if (step.absorbed || (!lands && step.borrowing == Borrowing::never)) return false;
  if (!layout_.lies_in_cells(box, call_.tensors[s])) return !lands && has_rows_after(s, box);
  if (lands) return box == owned_box(s);
  const Index lanes = round_up(box[layout_.lane_axis()].size(), kCell);
  return step.borrowing == Borrowing::always || lanes >= kLongRow ||
         contains(*call_.tensors[s].strides, lanes);
}

// Finds room for the step's tile.
void Interpreter::place(int s, const Box& box) {
  const Step& step = call_.stage.steps[s];
  const Node& node = call_.graph[step.node];
  StepState& state = states_[s];
  state.is_borrowed = borrows(s, box);
  if (state.is_borrowed) {
    state.tile = layout_.in_memory(box, call_.tensors[s]);
    for (int axis = 0; axis < layout_.rank(); ++axis) {
      if (step.domain[axis] == 1) state.tile.stride[axis] = 0;
    }
  } else if (step.only_stores || (step.overwrites >= 0 && !states_[step.overwrites].is_borrowed)) {
    const Tile& old = states_[step.only_stores ? step.operands[0] : step.overwrites].tile;
    state.tile = {layout_.locate(old, box), box, old.stride};
  } else if (s == 0 && result_ != nullptr) {
    state.tile = layout_.in_memory(box, *result_);
  } else if (!step.absorbed) {
    state.tile = layout_.make(box, step.open ? Axes(node.shape) : step.domain, slots_[step.slot]);
  }
}

void Interpreter::compute(int s, const Box& box) {
  const Step& step = call_.stage.steps[s];
  const Node& node = call_.graph[step.node];
  StepState& state = states_[s];
  place(s, box);
  if (step.absorbed || step.only_stores) return;
  switch (step.action) {
    case Action::constant:
      std::fill_n(state.tile.data, kCell, static_cast<float>(node.value));
      break;
    case Action::load:
      if (!state.is_borrowed) layout_.load(state.tile, call_.tensors[s]);
      if (contractor_ == nullptr && step.domain == call_.stage.domain)
        lookahead_.start_after(box, call_.tensors[s], !state.is_borrowed);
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
      state.pooler.run(layout_, node, step, state.tile, states_[step.operands[0]].tile, lookahead_);
      break;
    case Action::rotate:
      rotate(s, box);
      break;
    case Action::routine:
      fail("a routine has no tiles");
  }
}

void Interpreter::gather(const Tile& tile) {
  const int lane = layout_.lane_axis();
  const Range lanes = tile.box[lane];
  const Index at_once = tile.stride[lane] == kCell ? lanes.size() : kCell;
  Box part = tile.box;
  for (Index first = lanes.begin; first < lanes.end; first += at_once) {
    part[lane] = {first, std::min(first + at_once, lanes.end)};
    reader_.read_cells(part, layout_.locate(tile, part), tile.stride);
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
  const int lane = layout_.lane_axis();
  const int turn = out.stride[lane] == kCell || states_[step.operands[0]].is_borrowed ? 1 : 0;
  for (int level = turn; level < layout_.rank() + turn; ++level) {
    const int axis = layout_.axis_at(level < layout_.rank() ? level : 0);
    Loop loop{layout_.cells_along(box, axis), {out.stride[axis]}};
    for (int i = 0; i < length(step.operands); ++i)
      loop.stride[i + 1] = states_[step.operands[i]].tile.stride[axis];
    nest.push(loop);
  }
  const auto kernel = layout_.kernels().map[static_cast<int>(call_.graph[step.node].op)];
  const bool streams = states_[s].is_borrowed && call_.tensors[s].is_huge &&
                       s + 1 == length(states_) && in[0] != out.data;
  const bool fetches = contractor_ == nullptr && step.domain == call_.stage.domain;
  if (!streams && !fetches) return nest.run(out.data, in, kernel);
  nest.run(out.data, in, [&](Plane plane) {
    plane.streams = streams && plane.inner.count * kCell >= kLongRow && fills_lines(plane);
    if (fetches) lookahead_.share_with(plane);
    kernel(plane);
  });
}

void Interpreter::rotate(int s, const Box& box) {
  const std::vector<int>& operands = call_.stage.steps[s].operands;
  const int lane = layout_.lane_axis();
  const Tile& out = states_[s].tile;
  const Tile& x = states_[operands[0]].tile;
  const Index half = call_.stage.steps[operands[1]].domain[lane] / kCell / 2;  // In slabs.
  Box in_table = box;
  in_table[lane] = {};
  // out = x * table (+ out), for one half of each head's result.
  const auto pass = [&](Op op, const Tile& table, Index to, Index from) {
    Nest nest;
    const auto push = [&](Index count, int axis, Index slabs, Index of_table) {
      const Index own = out.stride[axis] * slabs;
      nest.push({count, {own, x.stride[axis] * slabs, table.stride[axis] * of_table, own}});
    };
    push(layout_.cells_along(box, lane) / (2 * half), lane, 2 * half, 0);
    push(half, lane, 1, 1);
    for (int axis = 0; axis < lane; ++axis) push(box[axis].size(), axis, 1, 1);
    float* const result = out.data + to * out.stride[lane];
    nest.in_order_of(0).run(result,
                            {layout_.locate(x, box) + from * x.stride[lane],
                             layout_.locate(table, in_table) + to * table.stride[lane], result},
                            layout_.kernels().map[static_cast<int>(op)]);
  };
  for (const Index own : {Index{0}, half}) {
    pass(Op::mul, states_[operands[1]].tile, own, own);
    pass(Op::mul_add, states_[operands[2]].tile, own, half - own);
  }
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
  states_[s].reducer.run(layout_, node, step, states_[s].tile, states_[step.operands[0]].tile, box,
                         centre, lookahead_);
}

void Interpreter::store(int s) {
  const Tile& tile = states_[s].tile;
  if (const auto& partials = call_.partials[s])
    return layout_.store(tile, tile.box, partials->part(index_));
  const Box owned = owned_box(s);
  if (!is_empty(owned)) layout_.store(tile, owned, call_.tensors[s]);
}

}  // namespace tailfuse::cpu
