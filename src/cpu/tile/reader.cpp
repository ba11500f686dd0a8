#include "cpu/tile/reader.h"

#include <utility>

#include "cpu/tile/nest.h"

namespace tailfuse::cpu {
namespace {

constexpr Index kFill = ir::IndexMap::kFill;

IntakeOperands::Operand room_for(const Node& node, Id id) {
  if (node.op == Op::constant) return {std::vector(kCell, static_cast<float>(node.value))};
  const Index channels = node.shape[1];
  const Index pitch = channels + kCell;
  return {std::vector<float>(node.shape[0] * pitch), node.shape[0] > 1 ? pitch : 0,
          channels > 1 ? 1 : 0, id, channels};
}

void spread(Tensor tensor, IntakeOperands::Operand& operand) {
  const Index channels = operand.channels;
  const Index stride = (*tensor.strides)[1];
  Address from = tensor.data;
  for (auto to = operand.values.begin(); to != operand.values.end();
       to += channels + kCell, from += tensor.strides->front()) {
    const bool is_plain = stride == 1 && from.holds_floats();
    if (is_plain) std::copy_n(from.floats(), channels, to);
    for (Index c = 0; !is_plain && c < channels; ++c) to[c] = from[c * stride];
    std::fill_n(to + channels, kCell, to[channels - 1]);
  }
}

}  // namespace

IntakeOperands::IntakeOperands(const ir::Graph& graph, const Intake& intake,
                               std::span<const Tensor> tensors)
    : source_node(intake.source) {
  Id flowing = intake.source;
  for (const Id id : intake.nodes) {
    const Node& node = graph[id];
    if (node.kind() == Kind::gather) {
      has_gathers = true;
      fill = static_cast<float>(node.attributes.fill);
      for (int axis = 0; axis < node.rank(); ++axis) {
        const ir::IndexMap map = ir::index_map(graph, node, axis);
        if (map.input != map.output) gathers[axis].insert(gathers[axis].begin(), map);
      }
    } else {
      Map& map = maps.emplace_back(Map{node.op});
      for (const Id operand : node.operands)
        map.operands.push_back(operand == flowing ? Operand{} : room_for(graph[operand], operand));
    }
    flowing = id;
  }
  bind(tensors);
}

void IntakeOperands::bind(std::span<const Tensor> tensors) {
  if (source_node >= 0) source = tensors[source_node];
  for (Map& map : maps) {
    for (Operand& operand : map.operands) {
      if (operand.node >= 0) spread(tensors[operand.node], operand);
    }
  }
}

Address Reader::locate(const Box& box) const {
  Address at = layout_.start_of(intake_.source);
  for (int axis = 0; axis < layout_.rank(); ++axis)
    at += box[axis].begin * (*intake_.source.strides)[axis];
  return at;
}

void Reader::list_stretches(const Box& box, std::vector<const float*>& starts) const {
  starts.clear();
  if (intake_.has_gathers || !intake_.source.data.holds_floats()) return;
  Nest nest;
  for (int axis = 0; axis < layout_.rank(); ++axis) {
    if (box[axis].empty()) return;
    nest.push({box[axis].size(), {(*intake_.source.strides)[axis]}});
  }
  nest.in_order_of(0).run(locate(box).floats(), {}, [&](const Plane& plane) {
    for (Index row = 0; plane.inner.stride[0] == 1 && row < plane.outer.count; ++row) {
      for (Index i = 0; i < plane.inner.count; i += Index{Stretches::kLines} * kCell)
        starts.push_back(plane.out + row * plane.outer.stride[0] + i);
    }
  });
}

void Reader::read(const Box& box, float* to, const Strides& strides) {
  Piece piece;
  const int lane = layout_.lane_axis();
  if (!intake_.gathers[lane].empty()) {
    Box part = box;
    for (const Run& run : runs(lane, box[lane])) {
      piece[lane] = run;
      part[lane] = {0, run.count};
      read_pieces(part, piece, 1, to + run.first, strides);
    }
    return;
  }
  if (intake_.has_gathers) return read_pieces(box, piece, 1, to, strides);
  for (int axis = 0; axis < layout_.rank(); ++axis) {
    if (axis != lane) piece[axis] = {.count = box[axis].size(), .source = box[axis].begin};
  }
  read_piece(piece, box[0].begin, box[lane], to, strides);
}

void Reader::read_cells(const Box& box, float* to, const Strides& strides) {
  read(box, to, strides);
  const Index lanes = box[layout_.lane_axis()].size() % kCell;
  if (lanes == 0) return;
  to += box[layout_.lane_axis()].size() - lanes;
  // A value with one lane fills its cell, and in others stale bits might be subnormal.
  Nest spare;
  for (int level = 1; level < layout_.rank(); ++level) {
    const int axis = layout_.axis_at(level);
    spare.push({box[axis].size(), {strides[axis], strides[axis]}});
  }
  spare.push({kCell - lanes, {1, 0}});
  spare.copy(layout_.kernels(), to + lanes, to);
}

// Under an upsampling by a whole factor, every so many indices make one run.
const std::vector<Reader::Run>& Reader::runs(int axis, Range range) {
  std::vector<Run>& found = runs_[axis];
  if (std::exchange(covered_[axis], range) == range) return found;
  found.clear();
  Index period = 1;
  for (const ir::IndexMap& map : intake_.gathers[axis]) {
    if (map.op == Op::upsample && map.output % map.input == 0) period *= map.output / map.input;
  }
  if (period * period > range.size()) period = 1;
  for (Index phase = 0; phase < period; ++phase) {
    for (Index i = phase; i < range.size(); i += period) {
      Index source = range.begin + i;
      for (const ir::IndexMap& map : intake_.gathers[axis])
        source = source == kFill ? kFill : map.source(source);
      if (i > phase && (source == kFill) == (found.back().source == kFill)) {
        Run& last = found.back();
        if (last.count == 1) last.source_step = source - last.source;
        if (source == last.source + last.count * last.source_step) {
          ++last.count;
          continue;
        }
      }
      found.push_back({.first = i, .step = period, .source = source});
    }
  }
  return found;
}

void Reader::read_pieces(const Box& box, Piece& piece, int level, float* to,
                         const Strides& strides) {
  if (level == layout_.rank())
    return read_piece(piece, box[0].begin, box[layout_.lane_axis()], to, strides);
  const int axis = layout_.axis_at(level);
  Strides stepped = strides;
  for (const Run& run : runs(axis, box[axis])) {
    piece[axis] = run;
    stepped[axis] = run.step * strides[axis];
    read_pieces(box, piece, level + 1, to + run.first * strides[axis], stepped);
  }
}

void Reader::read_piece(const Piece& piece, Index sample, Range lanes, float* to,
                        const Strides& strides) {
  const bool fills = std::ranges::count(piece, kFill, &Run::source) > 0;
  if (fills || intake_.maps.empty()) return copy_piece(piece, lanes, to, strides);
  const Range whole = {lanes.begin, lanes.end - lanes.size() % kCell};
  const bool in_place = layout_.has_adjacent_lanes(intake_.source);
  const auto read_cells = [&](Range some) {
    float* const cells = to + (some.begin - lanes.begin);
    if (!in_place) copy_piece(piece, some, cells, strides);
    apply_maps(piece, sample, some, cells, strides, in_place);
  };
  if (!whole.empty()) read_cells(whole);
  if (whole == lanes) return;
  if (!whole.empty()) return read_cells({lanes.end - kCell, lanes.end});

  // Maps work on whole cells, for which so few lanes have no room where they go.
  Box box{};
  for (int axis = 0; axis < layout_.rank(); ++axis) box[axis].end = piece[axis].count;
  const auto [dense, floats] = layout_.packed_positions(box, kCell);
  float* cells = cells_.reserve(floats);
  std::fill_n(cells, floats, 0.0f);
  copy_piece(piece, lanes, cells, dense);
  apply_maps(piece, sample, {lanes.begin, lanes.begin + kCell}, cells, dense, false);
  Nest nest;
  for (int level = 1; level < layout_.rank(); ++level) {
    const int axis = layout_.axis_at(level);
    nest.push({piece[axis].count, {strides[axis], dense[axis]}});
  }
  nest.push({lanes.size(), {1, 1}});
  nest.copy(layout_.kernels(), to, cells);
}

void Reader::copy_piece(const Piece& piece, Range lanes, float* to, const Strides& strides) const {
  const bool fills = std::ranges::count(piece, kFill, &Run::source) > 0;
  const auto in_source = [&](int axis) { return fills ? 0 : (*intake_.source.strides)[axis]; };
  const Run& across = piece[layout_.lane_axis()];
  const Index per_lane = in_source(layout_.lane_axis());
  Address from = fills
                     ? Address(&intake_.fill)
                     : layout_.start_of(intake_.source) + (across.source + lanes.begin) * per_lane;
  Nest nest;
  for (int level = 1; level < layout_.rank(); ++level) {
    const int axis = layout_.axis_at(level);
    const Run& run = piece[axis];
    nest.push({run.count, {strides[axis], run.source_step * in_source(axis)}});
    from += run.source * in_source(axis);
  }
  nest.push({lanes.size(), {across.step, across.source_step * per_lane}});
  nest.copy(layout_.kernels(), to, from);
}

// Only convolutions have maps in their intakes, so the lanes hold channels and axis 0 the samples.
void Reader::apply_maps(const Piece& piece, Index sample, Range lanes, float* to,
                        const Strides& strides, bool from_source) const {
  const float* flowing = from_source ? layout_.start_of(intake_.source).floats() + lanes.begin : to;
  Strides flowing_strides = strides;
  for (int axis = 0; from_source && axis < layout_.rank(); ++axis) {
    if (axis == 1) continue;
    flowing += piece[axis].source * (*intake_.source.strides)[axis];
    flowing_strides[axis] = piece[axis].source_step * (*intake_.source.strides)[axis];
  }
  for (const IntakeOperands::Map& map : intake_.maps) {
    std::array<const float*, 3> in{};
    std::array<Loop, kMaxRank> loops;
    for (int axis = 0; axis < layout_.rank(); ++axis)
      loops[axis] = {piece[axis].count, {strides[axis]}};
    loops[1] = {lanes.size() / kCell, {kCell}};
    for (int i = 0; i < length(map.operands); ++i) {
      const IntakeOperands::Operand& operand = map.operands[i];
      const bool is_flowing = operand.values.empty();
      in[i] = is_flowing ? flowing
                         : operand.values.data() + sample * operand.per_sample +
                               lanes.begin * operand.per_channel;
      for (int axis = 0; is_flowing && axis < layout_.rank(); ++axis)
        loops[axis].stride[i + 1] = flowing_strides[axis];
      if (!is_flowing) loops[0].stride[i + 1] = operand.per_sample;
      loops[1].stride[i + 1] = is_flowing ? kCell : operand.per_channel * kCell;
    }
    Nest nest;
    for (int level = 1; level <= layout_.rank(); ++level)
      nest.push(loops[layout_.axis_at(level % layout_.rank())]);
    nest.run(to, in, layout_.kernels().map[static_cast<int>(map.op)]);
    flowing = to;
    flowing_strides = strides;
  }
}

}  // namespace tailfuse::cpu
