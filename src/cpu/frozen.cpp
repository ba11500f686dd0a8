#include "cpu/frozen.h"

#include <bit>
#include <cstring>
#include <utility>

#include "cpu/dispatch.h"
#include "cpu/executable.h"
#include "ir/text_form.h"

namespace tailfuse::cpu {
namespace {

// Those with one axis of any length, as the statistics, weights and biases of norms have.
template <class Visit>
void for_each_vector(const std::vector<int>& sources, const std::vector<Input>& inputs,
                     Visit visit) {
  for (const int source : sources) {
    const Input& input = inputs[source];
    if (input.shape.size() == 1) visit(input.data, input.shape[0], input.strides[0]);
  }
}

bool same_bits(const float* kept, const float* data, Index count, Index stride) {
  if (stride == 1) return std::memcmp(kept, data, count * sizeof(float)) == 0;
  for (Index i = 0; i < count; ++i) {
    if (std::bit_cast<int>(kept[i]) != std::bit_cast<int>(data[i * stride])) return false;
  }
  return true;
}

}  // namespace

Prelude::Prelude(rewrite::Constants constants)
    : constants_(std::move(constants)), text_(ir::print(constants_.graph)) {}

std::vector<Shape> Prelude::strides() const {
  std::vector<Shape> all;
  for (const Id id : constants_.graph.outputs())
    all.push_back(dense_strides(constants_.graph[id].shape));
  return all;
}

std::string Prelude::describe() const {
  const std::size_t count = constants_.graph.outputs().size();
  return count == 0 ? "" : concat("values computed once from frozen params: ", count, "\n");
}

std::shared_ptr<Frozen> FrozenStore::get(const Prelude& prelude, const std::vector<Input>& inputs,
                                         const Kernels& kernels, int threads) {
  const auto& [graph, sources] = prelude.constants_;
  Shape key;
  key.reserve(sources.size() * (1 + kMaxRank));
  for (const int source : sources) {
    key.push_back(reinterpret_cast<std::intptr_t>(inputs[source].data));
    key.insert(key.end(), inputs[source].strides.begin(), inputs[source].strides.end());
  }
  const std::scoped_lock lock(mutex_);
  std::shared_ptr<Frozen>& kept = kept_[prelude.text_][key];
  bool current = kept != nullptr;
  Index first = 0;
  for_each_vector(sources, inputs, [&](const float* data, Index count, Index stride) {
    current = current && same_bits(kept->vectors.data() + first, data, count, stride);
    first += count;
  });
  if (current) return kept;

  kept.reset();
  auto made = std::make_shared<Frozen>();
  for_each_vector(sources, inputs, [&](const float* data, Index count, Index stride) {
    for (Index i = 0; i < count; ++i) made->vectors.push_back(data[i * stride]);
  });
  std::vector<Shape> strides;
  std::vector<float*> buffers;
  for (const int source : sources) {
    strides.push_back(inputs[source].strides);
    buffers.push_back(const_cast<float*>(inputs[source].data));  // No plan writes to a source.
  }
  std::ranges::move(prelude.strides(), std::back_inserter(strides));
  for (const Id id : graph.outputs())
    buffers.push_back(made->constants.emplace_back(allocate(element_count(graph[id].shape))).get());
  Executable(make_schedule(graph, strides, machine_for(kernels, threads)), kernels)
      .run(buffers, threads, nullptr);
  return kept = std::move(made);
}

}  // namespace tailfuse::cpu
