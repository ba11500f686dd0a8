#include "cpu/segmented.h"

namespace tailfuse::cpu {

Segmented::Segmented(ir::Graph graph, std::vector<Segment> segments)
    : whole_(std::move(graph)), segments_(std::move(segments)), ends_(whole_.size(), -1) {
  int place = 0;
  for (const auto* ids : {&whole_.sources(), &whole_.outputs()}) {
    for (const Id id : *ids) {
      if (ends_[id] < 0) ends_[id] = place;
      ++place;
    }
  }
}

// What passes between segments is small, so each such value has row-major memory of its own.
void Segmented::walk(const Call& call, const Planner& planner, const Visit& visit) const {
  const std::vector<std::shared_ptr<const Plan>> plans = find_plans(call, planner);
  std::vector<Index> offsets(whole_.size());
  Index floats = 0;
  for (int s = 0; s < length(segments_); ++s) {
    auto shape = plans[s]->made.begin();
    for (const Id id : segments_[s].results) {
      offsets[id] = floats;
      floats += round_up(floats_for(element_count(*shape++), whole_[id].dtype), kCell);
    }
  }
  const Buffer memory = call.buffers.empty() ? Buffer() : borrow(floats);
  std::vector<void*> buffers;
  for (int s = 0; s < length(segments_); ++s) {
    const Segment& segment = segments_[s];
    buffers.clear();
    if (!call.buffers.empty()) {
      for (const auto* ids : {&segment.sources, &segment.results}) {
        for (const Id id : *ids)
          buffers.push_back(ends_[id] < 0 ? memory.get() + offsets[id] : call.buffers[ends_[id]]);
      }
      for (const int output : segment.outputs)
        buffers.push_back(call.buffers[place_of_output(output)]);
    }
    visit(*plans[s]->executable, buffers);
  }
}

std::vector<std::shared_ptr<const Segmented::Plan>> Segmented::find_plans(
    const Call& call, const Planner& planner) const {
  constexpr std::size_t kMostOfAKind = 6;
  const auto kept = plans_.use();
  std::call_once(kept->once, [&] { kept->by_kind.resize(2 * segments_.size()); });
  std::vector<std::shared_ptr<const Plan>> plans;
  plans.reserve(segments_.size());
  std::vector<const Axes*> made(whole_.size());
  std::vector<Axes> sources;
  Shape key;
  const auto add_place = [&](int place) {
    key.push_back(place < 0 ? 0 : 1);
    if (place >= 0) key.insert(key.end(), call.strides[place].begin(), call.strides[place].end());
  };
  for (int s = 0; s < length(segments_); ++s) {
    const Segment& segment = segments_[s];
    sources.clear();
    key = call.key;
    for (const Id id : segment.sources) {
      Axes& shape = sources.emplace_back(made[id] != nullptr ? *made[id] : Axes(whole_[id].shape));
      if (made[id] == nullptr) {
        for (const ir::Entry& entry : whole_[id].formulas)
          shape[entry.index] = entry.formula.evaluate<Index>(call.sizes);
      }
      key.insert(key.end(), shape.begin(), shape.end());
      add_place(ends_[id]);
    }
    for (const Id id : segment.results) add_place(ends_[id]);
    for (const int output : segment.outputs) add_place(place_of_output(output));
    for (const ir::Formula& formula : segment.formulas)
      key.push_back(formula.evaluate<Index>(call.sizes));
    const auto make = [&] {
      Plan plan = make_plan(segment, sources, call, planner);
      plan.key = key;
      return std::make_shared<const Plan>(std::move(plan));
    };
    Latest<Plan>& own = kept->by_kind[call.shares_plans ? segment.kind : length(segments_) + s];
    plans.push_back(own.get([&](const Plan& each) { return each.key == key; }, make, kMostOfAKind));
    const Axes* shape = plans.back()->made.data();
    for (const Id id : segment.results) made[id] = shape++;
    for (const int output : segment.outputs) made[whole_.outputs()[output]] = shape++;
  }
  return plans;
}

Segmented::Plan Segmented::make_plan(const Segment& segment, std::span<const Axes> sources,
                                     const Call& call, const Planner& planner) const {
  ir::Graph graph = graph_of(segment, whole_, sources, call.sizes);
  Plan plan;
  for (const Id id : graph.outputs()) plan.made.emplace_back(graph[id].shape);
  std::vector<Shape> strides;
  const auto add = [&](int place, const Axes& shape) {
    strides.push_back(place < 0 ? dense_strides(Shape(shape)) : call.strides[place]);
  };
  for (int i = 0; i < length(sources); ++i) add(ends_[segment.sources[i]], sources[i]);
  auto shape = plan.made.begin();
  for (const Id id : segment.results) add(ends_[id], *shape++);
  for (const int output : segment.outputs) add(place_of_output(output), *shape++);
  plan.executable = planner(std::move(graph), strides);
  return plan;
}

}  // namespace tailfuse::cpu
