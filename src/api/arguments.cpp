#include "api/arguments.h"

#include <cstdlib>

#include "ir/dimensions.h"

namespace tailfuse {
namespace {

void check_shape(const char* role, const ir::Graph& graph, Id id, const Axes& shape,
                 const Shape& given) {
  if (shape == given) return;
  std::string why;
  if (given.size() == shape.size() && !graph.dimensions.empty()) {
    const auto axis = std::ranges::mismatch(given, shape).in1 - given.begin();
    const std::string name = ir::extent_names(graph, {id})[0][axis];
    why =
        concat(": axis ", axis, " must be ", name.empty() ? "" : name + ", which is ", shape[axis]);
  }
  fail(role, " ", graph.name(id), " has shape ", given, " but the graph expects ", shape, why);
}

template <class T>
void check_tensors(const char* role, const ir::Graph& graph, const std::vector<Id>& ids,
                   const std::vector<Axes>& shapes, std::vector<TypedView<T>>& tensors,
                   const std::vector<bool>& anywhere = {}) {
  require_count(role, ids.size(), tensors.size());
  for (int i = 0; i < length(ids); ++i) {
    TypedView<T>& tensor = tensors[i];
    const auto reject = [&](const auto&... why) {
      fail(role, " ", graph.name(ids[i]), " ", why...);
    };
    const Shape& shape = tensor.shape;
    const Dtype dtype = graph[ids[i]].dtype;
    if (tensor.dtype != dtype) reject("has dtype ", tensor.dtype, " but must be ", dtype);
    check_shape(role, graph, ids[i], shapes[i], shape);
    if (tensor.strides.empty()) tensor.strides = dense_strides(shape);
    if (tensor.strides.size() != shape.size())
      reject("has strides ", tensor.strides, " for shape ", shape);
    if (tensor.data == nullptr && element_count(shape) > 0) reject("has no data");
    if (reinterpret_cast<std::uintptr_t>(tensor.data) % about(dtype).bytes != 0 &&
        (anywhere.empty() || !anywhere[i]))
      reject("is not aligned to ", about(dtype).bytes, " bytes");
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
  explicit Span(const TypedView<T>& tensor)
      : begin(reinterpret_cast<std::intptr_t>(tensor.data)), end(begin) {
    if (element_count(tensor.shape) == 0) return;
    for (int axis = 0; axis < length(tensor.shape); ++axis) {
      const Index reach =
          (tensor.shape[axis] - 1) * tensor.strides[axis] * about(tensor.dtype).bytes;
      (reach < 0 ? begin : end) += reach;
    }
    end += about(tensor.dtype).bytes;
  }

  bool overlaps(const Span& other) const {
    return std::max(begin, other.begin) < std::min(end, other.end);
  }

  Index begin;
  Index end;
};

// True also for interleaved strides that happen not to collide.
bool may_overlap_itself(const TypedOutput& output) {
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

void require_count(const char* role, std::size_t wanted, std::size_t given) {
  require(given == wanted, "the graph has ", wanted, " ", role, "s but ", given, " were given");
}

void check_input_shapes(const ir::Graph& graph, const ir::Ends& ends,
                        const std::vector<Shape>& shapes) {
  require_count("input", graph.sources().size(), shapes.size());
  for (int i = 0; i < length(shapes); ++i)
    check_shape("input", graph, graph.sources()[i], ends.sources[i], shapes[i]);
}

std::vector<TypedInput> checked_inputs(const ir::Graph& graph, const ir::Ends& ends,
                                       std::vector<TypedInput> inputs,
                                       const std::vector<bool>& anywhere) {
  check_tensors("input", graph, graph.sources(), ends.sources, inputs, anywhere);
  return inputs;
}

std::vector<TypedOutput> checked_outputs(const ir::Graph& graph, const ir::Ends& ends,
                                         std::vector<TypedOutput> outputs,
                                         const std::vector<TypedInput>& inputs) {
  check_tensors("output", graph, graph.outputs(), ends.outputs, outputs);
  std::vector<Span> taken;
  taken.reserve(inputs.size() + outputs.size());
  for (const TypedInput& input : inputs) taken.emplace_back(input);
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
