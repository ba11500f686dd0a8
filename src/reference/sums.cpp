// The weighted sums whose weights are computed: matmul, attention and interpolation.
#include <cmath>

#include "reference/reference.h"

namespace tailfuse::reference {
namespace {

// In q's terms, the matrix of k or v that serves this one.
Shape serving(Shape index, const Shape& own, const Shape& q) {
  for (int axis = 0; axis + 2 < length(q); ++axis) index[axis] /= q[axis] / own[axis];
  return index;
}

// Keys' kernel, with a = -3/4.
double cubic_weight(double distance) {
  const double d = std::abs(distance);
  return d <= 1 ? 1.25 * d * d * d - 2.25 * d * d + 1 : -0.75 * (d - 1) * (d - 2) * (d - 2);
}

}  // namespace

double Evaluator::matmul(const Node& node, const Shape& index) {
  const Id a = node.operands[0];
  const Id b = node.operands[1];
  const bool has_rows = graph_[a].rank() > 1;
  const bool has_columns = graph_[b].rank() > 1;
  const Shape leading(index.begin(), index.end() - (has_rows ? 1 : 0) - (has_columns ? 1 : 0));
  double total = 0;
  for (Index k = 0; k < graph_[a].shape.back(); ++k) {
    Shape left = leading;
    Shape right = leading;
    if (has_rows) left.push_back(index[leading.size()]);
    left.push_back(k);
    right.push_back(k);
    if (has_columns) right.push_back(index.back());
    total += read_broadcast(a, left) * read_broadcast(b, right);
  }
  return total;
}

// The last of `index` does not count.
std::vector<double> Evaluator::attention_weights(const Node& node, const Shape& index) {
  const Attributes& at = node.attributes;
  const Shape& q_shape = graph_[node.operands[0]].shape;
  const Shape& k_shape = graph_[node.operands[1]].shape;
  const double scale =
      at.scale.empty() ? 1 / std::sqrt(static_cast<double>(q_shape.back())) : at.scale[0];
  std::vector<double> weights(k_shape.end()[-2]);
  double largest = -HUGE_VAL;
  Shape q = index;
  Shape k = serving(index, k_shape, q_shape);
  for (Index key = 0; key < length(weights); ++key) {
    double score = 0;
    k.end()[-2] = key;
    for (q.back() = k.back() = 0; q.back() < q_shape.back(); ++q.back(), ++k.back())
      score += read(node.operands[0], q) * read(node.operands[1], k);
    score = kept(score * scale);
    if (node.operands.size() > 3) {
      q.back() = key;
      const double mask = read_broadcast(node.operands[3], q);
      score = kept(score + (graph_[node.operands[3]].is_float() ? mask
                            : mask != 0                         ? 0
                                                                : -HUGE_VAL));
    }
    weights[key] = at.causal && key > index.end()[-2] + at.diagonal[0] ? -HUGE_VAL : score;
    largest = pointwise(Op::maximum, largest, weights[key]);
  }
  if (largest == -HUGE_VAL) return std::vector<double>(weights.size());
  double total = 0;
  for (double& weight : weights) total += weight = std::exp(weight - largest);
  for (double& weight : weights) weight /= total;
  return weights;
}

double Evaluator::attention(Id id, const Shape& index) {
  const Node& node = graph_[id];
  const Shape query(index.begin(), index.end() - 1);
  if (!weights_.contains(id) || weights_[id].first != query) {
    std::vector<double> weights = attention_weights(node, index);
    weights_[id] = {query, std::move(weights)};
  }
  Shape v = serving(index, graph_[node.operands[2]].shape, node.shape);
  v.end()[-2] = 0;
  double total = 0;
  for (const double weight : weights_[id].second) {
    total += weight * read(node.operands[2], v);
    ++v.end()[-2];
  }
  return total;
}

// Along this axis and all after it. Those before it are the operand's already.
double Evaluator::interpolated(const Node& node, Shape index, int axis) {
  if (axis == node.rank()) return read(node.operands[0], index);
  const Attributes& at = node.attributes;
  const Index inputs = graph_[node.operands[0]].shape[axis];
  const bool is_linear = node.op == Op::upsample_linear;
  const auto in = static_cast<double>(inputs);
  const auto out = static_cast<double>(node.shape[axis]);
  const double scale = at.scale.empty() ? out / in : at.scale.end()[axis - node.rank()];
  if (in == out && (is_linear || scale == 1)) return interpolated(node, index, axis + 1);
  const auto own = static_cast<double>(index[axis]);
  double place = !at.align_corners ? (own + 0.5) / scale - 0.5
                 : out > 1         ? own * (in - 1) / (out - 1)
                                   : 0;
  place = std::clamp(place, is_linear ? 0.0 : -1.0, in);
  const auto below = static_cast<Index>(std::floor(place));
  double total = 0;
  for (Index tap = below - (is_linear ? 0 : 1); tap <= below + (is_linear ? 1 : 2); ++tap) {
    const double distance = place - static_cast<double>(tap);
    index[axis] = std::clamp<Index>(tap, 0, inputs - 1);
    total += (is_linear ? 1 - std::abs(distance) : cubic_weight(distance)) *
             interpolated(node, index, axis + 1);
  }
  return total;
}

}  // namespace tailfuse::reference
