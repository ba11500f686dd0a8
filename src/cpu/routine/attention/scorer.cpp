#include "cpu/routine/attention/scorer.h"

#include "cpu/contraction/panel.h"

namespace tailfuse::cpu::attention {
namespace {

using ir::Scoring;

// Models mask with the least float as well as with -Inf. A score that low counts for nothing once
// its query has met a plain one.
constexpr float kMasked = -1e30f;
constexpr float kPlain = -1e29f;

int argument_count(const Scoring::Map& map) { return ir::info(map.op).min_operands; }

}  // namespace

Scorer::Scorer(const Job& job)
    : job_(job),
      maps_(job.node.scoring.maps),
      first_map_(length(job.node.operands)),
      values_(first_map_ + maps_.size()) {
  values_[Scoring::kScores] = {true, true, true};
  give_room(Scoring::kScores);
  for (int i = Scoring::kFirstSide; i < first_map_; ++i) {
    if (const Node& side = job.operand(i); side.op != Op::constant) {
      values_[i].by_query = side.shape.end()[-2] > 1 && job.strides(i).end()[-2] != 0;
      values_[i].by_key = side.shape.back() > 1 && job.strides(i).back() != 0;
    }
    give_room(i);
  }
  std::vector<int> uses(values_.size());
  for (const Scoring::Map& map : maps_) {
    for (int i = 0; i < argument_count(map); ++i) ++uses[value_of(map.arguments[i])];
  }
  for (int m = 0; m < length(maps_); ++m) {
    Value& own = values_[first_map_ + m];
    const auto arguments = std::span(maps_[m].arguments).first(argument_count(maps_[m]));
    for (const int argument : arguments) {
      const Value& from = values_[value_of(argument)];
      own = {own.needs_scores || from.needs_scores, own.by_query || from.by_query,
             own.by_key || from.by_key};
    }
    // It takes the place of a value like itself that nothing else reads.
    const auto spent = std::ranges::find_if(arguments, [&](int argument) {
      const Value& from = values_[value_of(argument)];
      return uses[value_of(argument)] == 1 && from.needs_scores == own.needs_scores &&
             from.by_query && from.by_key;
    });
    if (spent == arguments.end()) {
      give_room(first_map_ + m);
    } else {
      own.offset = values_[value_of(*spent)].offset;
    }
  }
  if (!maps_.empty()) find_mask();
}

int Scorer::value_of(int argument) const {
  return argument < 0 ? first_map_ + ~argument : argument;
}

void Scorer::give_room(int value) {
  Value& own = values_[value];
  own.offset = room_floats_;
  room_floats_ += (own.by_query ? kMostSlabs : 1) * (own.by_key ? kPerSlab : kCell);
}

void Scorer::find_mask() {
  const auto& [op, arguments] = maps_.back();
  const auto can_hide = [&](int argument) {
    const Value& own = values_[value_of(argument)];
    return !own.needs_scores && own.by_key;
  };
  for (int i = 0; i < 2; ++i) {
    if (op == Op::add && arguments[i] == Scoring::kScores && can_hide(arguments[1 - i]))
      mask_ = {value_of(arguments[1 - i]), true};
    if (op != Op::where || arguments[1 + i] < Scoring::kFirstSide || !can_hide(arguments[0]))
      continue;
    const Node& fill = job_.operand(arguments[1 + i]);
    if (fill.op == Op::constant && fill.value <= kMasked)
      mask_ = {value_of(arguments[0]), false, i == 0, static_cast<float>(fill.value)};
  }
}

void Scorer::prepare(const Queries& queries, Range keys, float* room) const {
  for (int i = Scoring::kFirstSide; i < first_map_; ++i) load(i, queries, keys, room);
  for (int m = 0; m < length(maps_); ++m) {
    if (!values_[first_map_ + m].needs_scores) run_map(m, queries.slabs(), 0, keys.size(), room);
  }
}

void Scorer::load(int operand, const Queries& queries, Range keys, float* room) const {
  const Value& value = values_[operand];
  const Node& side = job_.operand(operand);
  float* const to = room + value.offset;
  if (!value.by_key && keys.begin > 0) return;
  if (side.op == Op::constant) return void(std::fill_n(to, kCell, static_cast<float>(side.value)));
  const Index per_query = value.by_query ? job_.strides(operand).end()[-2] : 0;
  const Index per_key = value.by_key ? job_.strides(operand).back() : 0;
  const Index first =
      start_in(job_, operand, queries) + queries.rows.begin * per_query + keys.begin * per_key;
  const Index count = value.by_key ? keys.size() : 1;
  if (!side.is_float()) {
    const Index rows = value.by_query ? queries.rows.size() : kCell;
    for (Index row = 0; row < rows; row += kCell) {
      alignas(64) std::array<float, kCell * kMostKeys> floats;
      const Index some = std::min<Index>(kCell, rows - row);
      for (Index r = 0; r < some; ++r) {
        const std::uint8_t* const from =
            job_.data<std::uint8_t>(operand) + first + (row + r) * per_query;
        for (Index key = 0; key < count; ++key)
          floats[r * kMostKeys + key] = from[key * per_key] != 0 ? 1 : 0;
      }
      pack_panel(job_.kernels, {floats.data(), count, 1, some, kMostKeys},
                 to + row / kCell * value.per_slab(), 0);
    }
    return;
  }
  const float* const from = job_.data<float>(operand) + first;
  if (value.by_query)
    return pack_panel(job_.kernels, {from, count, per_key, queries.rows.size(), per_query}, to,
                      value.per_slab());
  for (Index key = 0; key < count; ++key) std::fill_n(to + key * kCell, kCell, from[key * per_key]);
}

Range Scorer::visible(const Queries& queries, Range keys, const Running* running,
                      const float* room) const {
  const Value& mask = values_[mask_.value];
  float least = 0;
  for (Index row = 0; row < queries.rows.size(); ++row)
    least = std::min(least, running[row / kCell].largest[row % kCell]);
  const float most = least > kPlain ? kMasked : -INFINITY;
  if (!mask_.is_added && mask_.fill > most) return keys;
  const Hiding hiding =
      mask_.is_added ? Hiding{-INFINITY, most} : Hiding{0, 0, !mask_.hides_where_true};
  const auto count_hidden = [&](Index first, Index count, Index per_key) {
    for (Index slab = 0; slab < (mask.by_query ? queries.slabs() : 1); ++slab) {
      const float* const cell = room + mask.offset + slab * kPerSlab + first * kCell;
      count = own_kernels<OwnKernels>(job_.kernels).count_hidden(cell, count, per_key, hiding);
    }
    return count;
  };
  const Index before = count_hidden(0, keys.size(), kCell);
  return {keys.begin + before,
          keys.end - count_hidden(keys.size() - 1, keys.size() - before, -kCell)};
}

// Whether the mask is one of keys alone, as for padding, and has only zeros for these.
bool Scorer::adds_nothing(Index skipped, Index count, const float* room) const {
  if (!mask_.is_added || values_[mask_.value].by_query) return false;
  const float* const cell = room + values_[mask_.value].offset + skipped * kCell;
  return own_kernels<OwnKernels>(job_.kernels).count_hidden(cell, count, kCell, {0, 0}) == count;
}

float* Scorer::apply(const Queries& queries, Index skipped, Index count, float* room) const {
  if (adds_nothing(skipped, count, room)) return room;
  for (int m = 0; m < length(maps_); ++m) {
    if (values_[first_map_ + m].needs_scores) run_map(m, queries.slabs(), skipped, count, room);
  }
  return room + (maps_.empty() ? 0 : values_.back().offset);
}

// What is made from the scores starts at the first key that is not skipped.
void Scorer::run_map(int map, Index slabs, Index skipped, Index count, float* room) const {
  const Value& own = values_[first_map_ + map];
  Plane plane{.out = room + own.offset,
              .outer = {own.by_query ? slabs : 1, {own.per_slab()}},
              .inner = {own.by_key ? count : 1, {own.per_key()}}};
  for (int i = 0; i < argument_count(maps_[map]); ++i) {
    const Value& from = values_[value_of(maps_[map].arguments[i])];
    plane.in[i] = room + from.offset + (from.needs_scores ? 0 : skipped * from.per_key());
    plane.outer.stride[i + 1] = from.per_slab();
    plane.inner.stride[i + 1] = from.per_key();
  }
  job_.kernels.map[static_cast<int>(maps_[map].op)](plane);
}

}  // namespace tailfuse::cpu::attention
