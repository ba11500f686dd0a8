#include "reference/reference.h"

#include <array>
#include <cmath>
#include <limits>
#include <numeric>
#include <utility>

#include "ir/deciding.h"

namespace tailfuse::reference {
namespace {

using Values = std::vector<double>;

constexpr Index kRememberedPerNode = Index{1} << 20;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

double sum(const Values& values) { return std::accumulate(values.begin(), values.end(), 0.0); }
double mean(const Values& values) { return sum(values) / static_cast<double>(values.size()); }

double combine_all(Op op, double start, const Values& values) {
  for (const double value : values) start = pointwise(op, start, value);
  return start;
}

double variance(Values values) {
  const double centre = mean(values);
  for (double& value : values) value = (value - centre) * (value - centre);
  return mean(values);
}

double sum_exp(Values values, double centre) {
  for (double& value : values) value = std::exp(value - centre);
  return sum(values);
}

// The input index that a tap joins to output index `out` on one spatial axis, or -1.
Index tap_source(const Node& node, int axis, Index out, Index tap) {
  const Attributes& at = node.attributes;
  const Index shift = tap * at.dilation[axis] - at.padding[axis];
  if (node.op == Op::conv) return out * at.stride[axis] + shift;
  return (out - shift) % at.stride[axis] == 0 ? (out - shift) / at.stride[axis] : -1;
}

}  // namespace

Index position_of(const Shape& index, const Shape& shape) {
  Index position = 0;
  for (int axis = 0; axis < length(shape); ++axis) position = position * shape[axis] + index[axis];
  return position;
}

Shape index_of(Index position, const Shape& shape) {
  Shape index(shape.size());
  for (int axis = length(shape) - 1; axis >= 0; --axis) {
    index[axis] = position % shape[axis];
    position /= shape[axis];
  }
  return index;
}

Evaluator::Evaluator(const ir::Graph& graph, std::vector<TypedInput> inputs, bool rounds)
    : graph_(graph),
      rounds_(rounds),
      rounded_(ir::rounded_nodes(graph)),
      remembered_(graph.size()),
      statistics_(graph.size()) {
  for (int i = 0; i < length(inputs); ++i) inputs_[graph.sources()[i]] = std::move(inputs[i]);
}

Evaluator::Remembered& Evaluator::entry_for(Id id, Index position) {
  auto& remembered = remembered_[id];
  if (remembered.empty())
    remembered.resize(std::min(element_count(graph_[id].shape), kRememberedPerNode));
  return remembered[position % length(remembered)];
}

double Evaluator::at(Id id, Index position) {
  const Node& node = graph_[id];
  if (!node.is_float()) return static_cast<double>(whole(id, position));
  if (node.kind() == Kind::source) return compute(id, index_of(position, node.shape));
  Remembered& entry = entry_for(id, position);
  if (entry.position != position) {
    const double value = kept(compute(id, index_of(position, node.shape)));
    entry = {position, rounds_ || rounded_[id] ? rounded_to(node.dtype, value) : value};
  }
  return entry.value;
}

Values Evaluator::all(Id id) {
  Values values(element_count(graph_[id].shape));
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = at(id, static_cast<Index>(i));
  return values;
}

double Evaluator::read(Id id, const Shape& index) {
  const Node& node = graph_[id];
  if (node.kind() != Kind::source || !node.is_float())
    return at(id, position_of(index, node.shape));
  const TypedInput& input = inputs_.at(id);
  return float_at(input.data,
                  std::inner_product(index.begin(), index.end(), input.strides.begin(), Index{0}),
                  node.dtype);
}

Values Evaluator::gather(Id id, Shape first, const Shape& extents) {
  Values values;
  Shape offset(extents.size());
  Shape index = first;
  do {
    std::ranges::transform(first, offset, index.begin(), std::plus{});
    values.push_back(read(id, index));
  } while (advance(offset, extents));
  return values;
}

double Evaluator::compute(Id id, const Shape& index) {
  const Node& node = graph_[id];
  if (node.kind() == Kind::source) return read(id, index);
  if (node.kind() == Kind::map) return map(node, index);
  if (node.kind() == Kind::gather) return moved(node, index);
  if (const auto from = picked(node, index))
    return from->node < 0 ? 0 : read(from->node, from->index);
  switch (node.op) {
    case Op::constant:
      return node.value;
    case Op::full:
      return node.attributes.fill;
    case Op::cast:
      return read(node.operands[0], index);
    case Op::index_put: {
      double total = 0;
      for (const Element& term : put_at(id, index)) total += read(term.node, term.index);
      return total;
    }
    case Op::matmul:
      return matmul(node, index);
    case Op::attention:
      return attention(id, index);
    case Op::upsample_linear:
    case Op::upsample_cubic:
      return interpolated(node, index, node.rank() - length(node.attributes.shape));
    case Op::linear:
      return linear(node, index);
    case Op::conv:
    case Op::conv_transpose:
      return convolution(node, index);
    case Op::max_pool:
    case Op::avg_pool:
      return pool(node, index);
    case Op::adaptive_avg_pool:
    case Op::adaptive_max_pool:
      return adaptive_pool(node, index);
    case Op::weight_gradient:
      return weight_gradient(node, index);
    case Op::max_pool_gradient:
      return max_pool_gradient(node, index);
    case Op::span_sum:
      return span_sum(node, index);
    case Op::softmax:
    case Op::log_softmax:
    case Op::layer_norm:
    case Op::group_norm:
    case Op::instance_norm:
    case Op::batch_norm:
    case Op::group_mean:
    case Op::group_variance:
      return normalise(id, index);
    default:
      return reduce(node, index);
  }
}

double Evaluator::read_broadcast(Id id, const Shape& index) { return read(id, within(id, index)); }

double Evaluator::map(const Node& node, const Shape& index) {
  std::array<double, 3> x{};
  for (int i = 0; i < length(node.operands); ++i)
    x[i] = rounded_to(ir::compared_type(graph_, node), read_broadcast(node.operands[i], index));
  return pointwise(node.op, x[0], x[1], x[2]);
}

double Evaluator::moved(const Node& node, Shape index) {
  const Attributes& at = node.attributes;
  const Shape& x_shape = graph_[node.operands[0]].shape;
  for (int back = 1; back <= length(node.op == Op::upsample ? at.shape : at.before); ++back) {
    const int axis = node.rank() - back;
    const Index last = x_shape[axis] - 1;
    Index& i = index[axis];
    i = node.op == Op::upsample ? i * x_shape[axis] / node.shape[axis] : i - at.before.end()[-back];
    if (i >= 0 && i <= last) continue;
    if (node.op == Op::pad) return at.fill;
    if (node.op == Op::reflect_pad) i = i < 0 ? -i : last - (i - last);
    if (node.op == Op::replicate_pad) i = i < 0 ? 0 : last;
    if (node.op == Op::circular_pad) i += i < 0 ? x_shape[axis] : -x_shape[axis];
  }
  return read(node.operands[0], index);
}

double Evaluator::linear(const Node& node, const Shape& index) {
  double total = node.operands.size() > 2 ? at(node.operands[2], index.back()) : 0;
  Shape x = index;
  Shape w = {index.back(), 0};
  for (Index k = 0; k < graph_[node.operands[1]].shape[1]; ++k) {
    x.back() = w.back() = k;
    total += read(node.operands[0], x) * read(node.operands[1], w);
  }
  return total;
}

double Evaluator::convolution(const Node& node, const Shape& index) {
  const Shape& x_shape = graph_[node.operands[0]].shape;
  const Shape& w_shape = graph_[node.operands[1]].shape;
  const Index ins_per_group = x_shape[1] / node.attributes.groups;
  const Index outs_per_group = node.shape[1] / node.attributes.groups;
  const Shape kernel(w_shape.begin() + 2, w_shape.end());
  double total = node.operands.size() > 2 ? at(node.operands[2], index[1]) : 0;
  Shape tap(kernel.size());
  Shape x = index;
  Shape w = index;
  do {
    bool inside = true;
    for (int i = 0; i < length(kernel); ++i) {
      w[2 + i] = tap[i];
      x[2 + i] = tap_source(node, i, index[2 + i], tap[i]);
      inside = inside && x[2 + i] >= 0 && x[2 + i] < x_shape[2 + i];
    }
    for (Index c = 0; inside && c < ins_per_group; ++c) {
      x[1] = index[1] / outs_per_group * ins_per_group + c;
      w[0] = node.op == Op::conv ? index[1] : x[1];
      w[1] = node.op == Op::conv ? c : index[1] % outs_per_group;
      total += read(node.operands[0], x) * read(node.operands[1], w);
    }
  } while (advance(tap, kernel));
  return total;
}

double Evaluator::pool(const Node& node, const Shape& index) {
  const Attributes& at = node.attributes;
  const Shape& x_shape = graph_[node.operands[0]].shape;
  const int first = node.rank() - length(at.window);
  Values values;
  double with_padding = 0;
  Shape tap(at.window.size());
  Shape x = index;
  do {
    bool inside = true;
    bool inside_padding = true;
    for (int i = 0; i < length(tap); ++i) {
      Index& place = x[first + i];
      place = index[first + i] * at.stride[i] - at.padding[i] +
              tap[i] * (at.dilation.empty() ? 1 : at.dilation[i]);
      inside = inside && place >= 0 && place < x_shape[first + i];
      inside_padding = inside_padding && place < x_shape[first + i] + at.padding[i];
    }
    if (inside) values.push_back(read(node.operands[0], x));
    if (inside_padding) ++with_padding;
  } while (advance(tap, at.window));
  if (node.op == Op::max_pool) return combine_all(Op::maximum, -kInfinity, values);
  return at.count_include_pad ? sum(values) / with_padding : mean(values);
}

double Evaluator::adaptive_pool(const Node& node, const Shape& index) {
  const Shape& x_shape = graph_[node.operands[0]].shape;
  Shape first = index;
  Shape extents(index.size(), 1);
  for (int axis = node.rank() - length(node.attributes.shape); axis < node.rank(); ++axis) {
    first[axis] = index[axis] * x_shape[axis] / node.shape[axis];
    extents[axis] = ceil_div((index[axis] + 1) * x_shape[axis], node.shape[axis]) - first[axis];
  }
  const Values values = gather(node.operands[0], first, extents);
  return node.op == Op::adaptive_max_pool ? combine_all(Op::maximum, -kInfinity, values)
                                          : mean(values);
}

double Evaluator::span_sum(const Node& node, const Shape& index) {
  const Attributes& at = node.attributes;
  const Index span = index[at.axes[0]];
  double total = 0;
  Shape x = index;
  for (Index i = 0; i < at.window[span]; ++i) {
    x[at.axes[0]] = at.padding[span] + i * at.stride[0];
    total += read(node.operands[0], x);
  }
  return total;
}

double Evaluator::reduce(const Node& node, const Shape& index) {
  const auto [first, extents] = combined_box(node, index);
  const Values values = gather(node.operands[0], first, extents);
  const double largest = combine_all(Op::maximum, -kInfinity, values);
  switch (node.op) {
    case Op::sum:
    case Op::cumsum:
      return sum(values);
    case Op::prod:
    case Op::cumprod:
      return combine_all(Op::mul, 1, values);
    case Op::mean:
      return mean(values);
    case Op::max:
      return largest;
    case Op::min:
      return combine_all(Op::minimum, kInfinity, values);
    case Op::variance:
      return variance(values);
    case Op::logsumexp:
      return std::isinf(largest) ? largest : largest + std::log(sum_exp(values, largest));
    default:
      fail("the reference has no op ", ir::info(node.op).name);
  }
}

double Evaluator::normalise(Id id, const Shape& index) {
  const Node& node = graph_[id];
  const Shape& shape = graph_[node.operands[0]].shape;
  const bool is_softmax = node.op == Op::softmax || node.op == Op::log_softmax;
  const bool over_axes = is_softmax || node.op == Op::layer_norm;
  // The box of elements that share their statistics with this one.
  Shape extents(index.size(), 1);
  Shape affine_index;
  if (over_axes) {
    for (const Index axis : node.attributes.axes) {
      extents[axis] = node.shape[axis];
      affine_index.push_back(index[axis]);
    }
  } else {
    extents = shape;
    extents[0] = node.op == Op::batch_norm ? shape[0] : 1;
    extents[1] = ir::info(node.op).takes("groups") ? shape[1] / node.attributes.groups : 1;
    affine_index = {index[1]};
  }
  Shape first = index;
  for (int axis = 0; axis < node.rank(); ++axis) first[axis] -= first[axis] % extents[axis];

  const Index key = position_of(first, shape);
  if (!statistics_[id].contains(key)) {
    const Values values = gather(node.operands[0], first, extents);
    const double centre =
        is_softmax ? combine_all(Op::maximum, -kInfinity, values) : kept(mean(values));
    statistics_[id][key] = {centre, is_softmax ? sum_exp(values, centre) : variance(values)};
  }
  const auto [centre, spread] = statistics_[id][key];
  if (node.op == Op::group_mean) return centre;
  if (node.op == Op::group_variance) return spread;
  double y = read(node.operands[0], index) - centre;
  if (node.op == Op::softmax) return std::exp(y) / spread;
  if (node.op == Op::log_softmax) return y - std::log(spread);
  y /= std::sqrt(spread + node.attributes.eps);
  if (node.operands.size() > 1) y *= read(node.operands[1], affine_index);
  if (node.operands.size() > 2) y += read(node.operands[2], affine_index);
  return y;
}

}  // namespace tailfuse::reference
