// A graph with one contraction, the schedules that it could have, and tensors to time them on.
#pragma once

#include <chrono>
#include <cmath>
#include <random>

#include "cpu/dispatch.h"
#include "cpu/executable.h"
#include "cpu/schedule/passes.h"
#include "ir/text_form.h"
#include "rewrite/rewrite.h"

namespace tailfuse::bench {

// As the planner would. The contraction is in the first stage.
inline cpu::Schedule schedule_for(const std::string& text, const cpu::Machine& machine) {
  const ir::Graph graph = rewrite::run(ir::parse(text, "workload"), {}, true).graph;
  std::vector<Shape> strides;
  for (const ir::Id id : graph.sources()) strides.push_back(dense_strides(graph[id].shape));
  for (const ir::Id id : graph.outputs()) strides.push_back(dense_strides(graph[id].shape));
  return cpu::make_schedule(graph, strides, machine, {.otherwise = cpu::Use::if_it_pays});
}

// One for each method, with the tile that the planner finds for it.
inline std::vector<cpu::Schedule> with_each_method(const cpu::Schedule& planned) {
  std::vector<cpu::Schedule> all;
  for (const cpu::Offer& offer : offers(planned, planned.stages[0], planned.policy)) {
    for (const auto& method : offer.methods) {
      cpu::Schedule& plan = all.emplace_back(planned);
      adopt(plan, method, plan.stages[0]);
      choose_tile(plan, plan.machine, plan.stages[0]);
    }
  }
  return all;
}

// Those whose tile, or block, is twice or half as long on one axis.
inline std::vector<cpu::Schedule> with_other_tiles(const cpu::Schedule& from) {
  const cpu::Stage& old = from.stages[0];
  std::vector<cpu::Schedule> all;
  for (int axis = 0; axis < old.rank(); ++axis) {
    for (const bool grows : {false, true}) {
      cpu::Schedule plan = from;
      cpu::Stage& stage = plan.stages[0];
      Axes extents = old.has_blocks() ? old.task : old.tile;
      extents[axis] = grows ? 2 * extents[axis] : ceil_div(extents[axis], 2);
      if (old.has_blocks()) {
        stage.task[axis] = std::min(extents[axis], stage.tile_counts[axis]);
      } else {
        force_tile(plan, plan.machine, extents, stage);
      }
      if (stage.tile != old.tile || stage.task != old.task) all.push_back(std::move(plan));
    }
  }
  return all;
}

class Workload {
 public:
  explicit Workload(const ir::Graph& graph) {
    for (const ir::Id id : graph.sources()) add_tensor(graph[id]);
    for (const ir::Id id : graph.outputs()) add_tensor(graph[id]);
  }

  // Infinite if the error budget did not let the schedule run as it is.
  double seconds(const cpu::Executable& executable) const {
    const auto start = std::chrono::steady_clock::now();
    const cpu::Report report =
        executable.run(pointers_, executable.plan().machine.threads, nullptr);
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    return report.steps_down == 0 && report.attempts == 1 ? taken.count() : INFINITY;
  }

 private:
  void add_tensor(const ir::Node& node) {
    const Index count = element_count(node.shape);
    const Index fan_in = node.op == ir::Op::param && node.rank() > 1 ? count / node.shape[0] : 1;
    const float bound = 1 / std::sqrt(static_cast<float>(fan_in));
    std::uniform_real_distribution<float> draw(-bound, bound);
    pointers_.push_back(buffers_.emplace_back(allocate(count)).get());
    std::generate_n(static_cast<float*>(pointers_.back()), count, [&] { return draw(engine_); });
  }

  std::minstd_rand engine_{1};
  std::vector<Buffer> buffers_;
  std::vector<void*> pointers_;
};

}  // namespace tailfuse::bench
