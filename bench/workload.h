// A graph with random tensors, on which plans can be timed.
#pragma once

#include <chrono>
#include <cmath>
#include <random>

#include "cpu/dispatch.h"
#include "cpu/executable.h"
#include "ir/text_form.h"
#include "rewrite/rewrite.h"

namespace tailfuse::bench {

class Workload {
 public:
  explicit Workload(const std::string& text)
      : graph_(rewrite::run(ir::parse(text, "workload"), {}, true).graph) {
    for (const ir::Id id : graph_.sources()) add_tensor(graph_[id]);
    for (const ir::Id id : graph_.outputs()) add_tensor(graph_[id]);
  }

  plan::Plan plan(const plan::Machine& machine, const plan::Policy& policy) const {
    return plan::make_plan(graph_, strides_, machine, policy);
  }

  double seconds(const cpu::Executable& executable, int threads) const {
    const auto start = std::chrono::steady_clock::now();
    executable.run(pointers_, threads, nullptr);
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  }

 private:
  void add_tensor(const ir::Node& node) {
    const Index count = element_count(node.shape);
    const Index fan_in = node.op == ir::Op::param && node.rank() > 1 ? count / node.shape[0] : 1;
    const float bound = 1 / std::sqrt(static_cast<float>(fan_in));
    std::uniform_real_distribution<float> draw(-bound, bound);
    strides_.push_back(dense_strides(node.shape));
    pointers_.push_back(buffers_.emplace_back(allocate(count)).get());
    std::generate_n(pointers_.back(), count, [&] { return draw(engine_); });
  }

  ir::Graph graph_;
  std::minstd_rand engine_{1};
  std::vector<Shape> strides_;
  std::vector<Buffer> buffers_;
  std::vector<float*> pointers_;
};

}  // namespace tailfuse::bench
