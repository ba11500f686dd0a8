#include "api/arguments.h"

#include <cstdlib>

namespace tailfuse {
namespace {

template <class T>
void check_tensors(const char* role, const ir::Graph& graph, const std::vector<Id>& ids,
                   std::vector<TensorView<T>>& tensors) {
  require(tensors.size() == ids.size(), "the graph has ", ids.size(), " ", role, "s but ",
          tensors.size(), " were given");
  for (int i = 0; i < length(ids); ++i) {
    TensorView<T>& tensor = tensors[i];
    const auto reject = [&](const auto&... why) {
      fail(role, " ", graph.name(ids[i]), " ", why...);
    };
    const Shape& shape = graph[ids[i]].shape;
    if (tensor.shape != shape) reject("has shape ", tensor.shape, " but the graph expects ", shape);
    if (tensor.strides.empty()) tensor.strides = dense_strides(shape);
    if (tensor.strides.size() != shape.size())
      reject("has strides ", tensor.strides, " for shape ", shape);
    if (tensor.data == nullptr && element_count(shape) > 0) reject("has no data");
    if (reinterpret_cast<std::uintptr_t>(tensor.data) % alignof(float) != 0)
      reject("is not aligned to 4 bytes");
    for (int axis = 0; axis < length(shape); ++axis) {
      if (shape[axis] <= 1) {
        tensor.strides[axis] = 0;  // It means nothing, and should not ask for a plan of its own.
      } else if (const Index most = kMaxElements / shape[axis];
                 tensor.strides[axis] > most || tensor.strides[axis] < -most) {
        reject("has a stride out of range: ", tensor.strides[axis]);
      }
    }
  }
}

// The addresses from a tensor's lowest element to past its highest.
struct Span {
  template <class T>
  explicit Span(const TensorView<T>& tensor)
      : begin(reinterpret_cast<std::intptr_t>(tensor.data)), end(begin) {
    if (element_count(tensor.shape) == 0) return;
    for (int axis = 0; axis < length(tensor.shape); ++axis) {
      const Index reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * Index{sizeof(float)};
      (reach < 0 ? begin : end) += reach;
    }
    end += sizeof(float);
  }

  bool overlaps(const Span& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  Index begin;
  Index end;
};

// True also for interleaved strides that happen not to collide.
bool may_overlap_itself(const Output& output) {
  if (element_count(output.shape) == 0) return false;
  for (int axis = 0; axis < length(output.shape); ++axis) {
    const Index stride = std::abs(output.strides[axis]);
    Index reach_of_finer_axes = 0;
    for (int other = 0; other < length(output.shape); ++other) {
      const Index finer = std::abs(output.strides[other]);
      if (other != axis && finer <= stride)
        reach_of_finer_axes += finer * (output.shape[other] - 1);
    }
    if (output.shape[axis] > 1 && reach_of_finer_axes >= stride) return true;
  }
  return false;
}

}  // namespace

std::vector<Input> checked_inputs(const ir::Graph& graph, std::vector<Input> inputs) {
  check_tensors("input", graph, graph.sources(), inputs);
  return inputs;
}

std::vector<Output> checked_outputs(const ir::Graph& graph, std::vector<Output> outputs,
                                    const std::vector<Input>& inputs) {
  check_tensors("output", graph, graph.outputs(), outputs);
  std::vector<Span> taken;
  taken.reserve(inputs.size() + outputs.size());
  for (const Input& input : inputs) taken.emplace_back(input);
  for (int i = 0; i < length(outputs); ++i) {
    const auto reject = [&](const auto&... why) {
      fail("output ", graph.name(graph.outputs()[i]), " overlaps ", why...);
    };
    if (may_overlap_itself(outputs[i])) reject("itself: its strides are ", outputs[i].strides);
    const Span span(outputs[i]);
    for (int other = 0; other < length(taken); ++other) {
      if (!span.overlaps(taken[other])) continue;
      if (other < length(inputs)) reject("input ", graph.name(graph.sources()[other]));
      reject("another output");
    }
    taken.push_back(span);
  }
  return outputs;
}

}  // namespace tailfuse
