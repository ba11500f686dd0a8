#include "cpu/segmented.h"

namespace tailfuse::cpu {

Segmented::Segmented(ir::Graph graph, std::vector<Segment> segments)
    : binder_(std::move(graph)), segments_(std::move(segments)), ends_(binder_.graph().size(), -1) {
  int place = 0;
  for (const auto* ids : {&binder_.graph().sources(), &binder_.graph().outputs()}) {
    for (const Id id : *ids) {
      if (ends_[id] < 0) ends_[id] = place;
      ++place;
    }
  }
}

void Segmented::walk(const Call& call, const Planner& planner, const Visit& visit) const {
  binder_.show(call.sizes, [&](const ir::Graph& whole) { walk(whole, call, planner, visit); });
}

// What passes between segments is small, so each such value has row-major memory of its own.
void Segmented::walk(const ir::Graph& whole, const Call& call, const Planner& planner,
                     const Visit& visit) const {
  constexpr std::size_t kMostOfAKind = 6;
  std::vector<Index> offsets(whole.size());
  Index floats = 0;
  for (const Segment& segment : segments_) {
    for (const Id id : segment.results) {
      offsets[id] = floats;
      floats += round_up(floats_for(element_count(whole[id].shape), whole[id].dtype), kCell);
    }
  }
  const Buffer memory = call.buffers.empty() ? Buffer() : borrow(floats);
  const auto plans = plans_.use();
  std::call_once(plans->once, [&] { plans->by_kind.resize(2 * segments_.size()); });

  std::vector<std::pair<Id, int>> ends;
  std::vector<void*> buffers;
  Shape key;
  for (int s = 0; s < length(segments_); ++s) {
    const Segment& segment = segments_[s];
    ends.clear();
    for (const auto* ids : {&segment.sources, &segment.results}) {
      for (const Id id : *ids) ends.emplace_back(id, ends_[id]);
    }
    for (const int output : segment.outputs)
      ends.emplace_back(whole.outputs()[output], length(whole.sources()) + output);
    buffers.clear();
    key = call.key;
    for (const auto& [id, place] : ends) {
      key.insert(key.end(), whole[id].shape.begin(), whole[id].shape.end());
      key.push_back(place < 0 ? 0 : 1);
      if (place >= 0) key.insert(key.end(), call.strides[place].begin(), call.strides[place].end());
      if (!call.buffers.empty())
        buffers.push_back(place < 0 ? memory.get() + offsets[id] : call.buffers[place]);
    }
    if (segment.has_formulas) key.insert(key.end(), call.sizes.begin(), call.sizes.end());
    const auto make = [&] {
      std::vector<Shape> strides;
      strides.reserve(ends.size());
      for (const auto& [id, place] : ends)
        strides.push_back(place < 0 ? dense_strides(whole[id].shape) : call.strides[place]);
      return std::make_shared<const Plan>(Plan{key, planner(graph_of(segment, whole), strides)});
    };
    Latest<Plan>& kept = plans->by_kind[call.shares_plans ? segment.kind : length(segments_) + s];
    visit(*kept.get([&](const Plan& each) { return each.key == key; }, make, kMostOfAKind)
               ->executable,
          buffers);
  }
}

}  // namespace tailfuse::cpu
