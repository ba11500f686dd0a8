#include "budget/slopes.h"

#include <cmath>
#include <numbers>
#include <numeric>

namespace tailfuse::budget {
namespace {

// Of an op that passes about half of its operand's values.
constexpr double kHalfOpen = std::numbers::sqrt2 / 2;

// On normal numbers, the swishes' typical slope is this share of a ReLU's.
constexpr double kSoftness = 0.88;

// Transformed weights are rounded once for all positions, so this share of an error is the same
// everywhere, and no mean removes it.
constexpr double kSharedError = 1.0 / 8;

// For a slope that no gauge bounds. No fast method is then allowed before it.
constexpr double kUnknownSlope = 1e12;

double as_real(Index count) { return static_cast<double>(count); }

Slope mean_slope(double terms) {
  const double independent = 1 / std::sqrt(std::max(terms, 1.0));
  return {.steepest = std::max(independent, kSharedError),
          .patterned = kSharedError > 2 * independent};
}

Slope sum_slope(double terms) {
  Slope slope = mean_slope(terms);
  slope.steepest = slope.typical = slope.steepest * terms;
  return slope;
}

// exp(x - max(x)), as in a softmax: at most 1, and their sum is at least 1.
bool is_softmax_term(const ir::Graph& graph, Id id) {
  if (graph[id].op != Op::exp) return false;
  const Node& shifted = graph[graph[id].operands[0]];
  if (shifted.op != Op::sub) return false;
  const Node* centre = &graph[shifted.operands[1]];
  if (centre->op == Op::clamp) centre = &graph[centre->operands[0]];
  return centre->op == Op::max && centre->operands[0] == shifted.operands[0];
}

bool is_softmax_sum(const ir::Graph& graph, Id id) {
  const Node& node = graph[id];
  return node.op == Op::centred_sum_exp ||
         (node.op == Op::sum && is_softmax_term(graph, node.operands[0]));
}

Slope times(const ir::Graph& graph, Slope slope, Slope::Term term) {
  const Node& node = graph[graph.view_root(term.node)];
  if (node.op != Op::constant) {
    slope.patterned = slope.patterned || (term.power < 0 && !is_softmax_sum(graph, term.node));
    slope.terms.push_back(term);
    return slope;
  }
  const double factor = std::pow(std::abs(node.value), term.power);
  slope.steepest *= term.leaks ? std::max(factor, 1.0) : factor;
  slope.typical *= term.leaks ? std::hypot(factor, 1) * kHalfOpen : factor;
  return slope;
}

Slope gate(double steepest, double shut, double softness = 1) {
  return {.steepest = std::max(steepest, shut),
          .typical = std::hypot(1, shut) * kHalfOpen * softness,
          .shut = shut};
}

Slope listed_slope(const ir::OpInfo& row) {
  if ((row.flags & ir::kSoftGate) != 0) return gate(row.slope, 0, kSoftness);
  return (row.flags & ir::kGate) != 0 ? gate(row.slope, 0) : Slope{row.slope};
}

bool is_zero(const Node& node) { return node.op == Op::constant && node.value == 0; }

Slope leaky_slope(const ir::Graph& graph, const Node& node) {
  const Node& below = graph[node.operands[1]];
  if (below.op != Op::constant || below.value < 0)
    return times(graph, {}, {.node = node.operands[1], .leaks = true});
  // The square of exp has a mean of about a third over the negative half of normal numbers.
  return gate(std::max(1.0, below.value),
              below.value * (node.op == Op::elu ? std::numbers::inv_sqrt3 : 1));
}

// The activation that x * factor spells out, if it is one.
std::optional<Op> spelled_activation(const ir::Graph& graph, Id x, Id factor) {
  const Node& node = graph[factor];
  if (node.operands.empty()) return std::nullopt;
  const Node& inner = graph[node.operands[0]];
  if (node.op == Op::sigmoid && node.operands[0] == x) return Op::silu;
  if (node.op == Op::hardsigmoid && node.operands[0] == x) return Op::hardswish;
  if (node.op == Op::tanh && inner.op == Op::softplus && inner.operands[0] == x) return Op::mish;
  return std::nullopt;
}

Slope map_slope(const ir::Graph& graph, Id id, int i) {
  const std::vector<Id>& operands = graph[id].operands;
  const auto by = [&](Id node, double power = 1, Slope slope = {}) {
    return times(graph, std::move(slope), {node, power});
  };
  Op op = graph[id].op;
  if ((op == Op::mul || op == Op::mul_add) && i < 2) {
    if (spelled_activation(graph, operands[1 - i], operands[i])) return {0};
    op = spelled_activation(graph, operands[i], operands[1 - i]).value_or(op);
  }
  // The same error comes in twice, and so does not add up as independent ones do.
  const double twice =
      i < 2 && length(operands) > 1 && operands[0] == operands[1] ? std::numbers::sqrt2 : 1;
  switch (op) {
    case Op::add:
      return {twice};
    case Op::sqrt:
      return by(id, -1, {0.5});
    case Op::rsqrt:
      return by(id, 3, {.steepest = 0.5, .patterned = true});
    case Op::exp:
      return is_softmax_term(graph, id) ? Slope{} : by(id);
    case Op::log:
      return is_softmax_sum(graph, operands[0]) ? Slope{} : by(operands[0], -1);
    case Op::expm1:
    case Op::log1p:
    case Op::tan:
    case Op::pow:
      return {kUnknownSlope};
    case Op::maximum:
    case Op::clamp:
      if (i == 0 && is_zero(graph[operands[1]])) return gate(1, 0);
      [[fallthrough]];
    case Op::minimum:
    case Op::threshold:
    case Op::softplus:
      return {1, kHalfOpen};
    case Op::leaky_relu:
    case Op::elu:
      if (i == 0) return leaky_slope(graph, graph[id]);
      return graph[id].op == Op::elu ? Slope{} : by(operands[0]);
    case Op::mul:
    case Op::mul_add:
      return i < 2 ? by(operands[1 - i], 1, {twice}) : Slope{};
    case Op::div:
      return by(operands[1], -1, i == 0 ? Slope{} : by(id));
    case Op::sub_mul:  // An applied norm, whose statistics take errors away and add none.
      return i == 0 ? by(operands[2], 1, {.patterned = true}) : Slope{0};
    default:  // A spelled activation may have its x in either place.
      return i == 0 || op != graph[id].op ? listed_slope(ir::info(op)) : Slope{};
  }
}

Slope reduction_slope(const ir::Graph& graph, Id id, int i) {
  const Node& node = graph[id];
  const Index group = node.attributes.groups > 1 ? node.shape[1] / node.attributes.groups : 1;
  const double terms = as_real(element_count(graph[node.operands[0]].shape) * group) /
                       as_real(element_count(node.shape));
  switch (node.op) {
    case Op::sum:
      return is_softmax_term(graph, node.operands[0]) ? Slope{} : sum_slope(terms);
    case Op::mean:
      return mean_slope(terms);
    case Op::centred_variance:
      return i == 0 ? times(graph, {2 * mean_slope(terms).steepest}, {id, 0.5}) : Slope{0};
    default:
      return {};
  }
}

Slope window_slope(const ir::Graph& graph, const Node& node) {
  const Attributes& at = node.attributes;
  if (node.op == Op::span_sum) return sum_slope(as_real(std::ranges::max(at.window)));
  if (node.op == Op::adaptive_avg_pool)
    return mean_slope(as_real(element_count(graph[node.operands[0]].shape)) /
                      as_real(element_count(node.shape)));
  if (node.op != Op::avg_pool) return {};
  Slope slope = mean_slope(as_real(element_count(at.window)));
  if (at.ceil_mode || !at.count_include_pad) slope.steepest = 1;  // A window may be short.
  return slope;
}

// The share of a convolution's taps along an axis that meet its input, for the worst output and on
// average. The others meet padding, or belong to other phases of a transposed one.
std::pair<double, double> taps_that_meet(const ir::Graph& graph, const Node& node, int axis) {
  const Attributes& at = node.attributes;
  const Index taps = graph[node.operands[1]].shape[axis + 2];
  const Index inputs = graph[node.operands[0]].shape[axis + 2];
  const Index outputs = node.shape[axis + 2];
  const Index stride = at.stride[axis];
  const bool transposed = node.op == Op::conv_transpose;
  const auto [strided, reached] =
      transposed ? std::pair(inputs, outputs) : std::pair(outputs, inputs);
  const auto count_below = [&, most = strided](Index end) {
    return std::min(ceil_div(std::max<Index>(end, 0), stride), most);
  };
  double meetings = 0;
  for (Index tap = 0; tap < taps; ++tap) {
    const Index first = at.padding[axis] - tap * at.dilation[axis];
    meetings += as_real(count_below(first + reached) - count_below(first));
  }
  const Index phases = transposed ? stride / std::gcd(stride, at.dilation[axis]) : 1;
  return {as_real(std::min(ceil_div(taps, phases), inputs)) / as_real(taps),
          meetings / as_real(taps) / as_real(outputs)};
}

Slope contraction_slope(const ir::Graph& graph, const Node& node, int i) {
  if (i == 2) return {};
  if (i == 1 || node.op == Op::matmul)
    return times(graph, {std::sqrt(terms_per_output(graph, node))}, {node.operands[1 - i]});
  if (node.op == Op::linear) return {};
  Slope slope{.blurs = true};
  for (int axis = 0; axis + 2 < node.rank(); ++axis) {
    const auto [most, mean] = taps_that_meet(graph, node, axis);
    if (mean == 0) return {0};
    slope.steepest *= std::sqrt(most);
    slope.typical *= std::sqrt(mean);
    const double taps = as_real(graph[node.operands[1]].shape[axis + 2]);
    slope.blurs = slope.blurs && node.attributes.dilation[axis] == 1 &&
                  (mean * taps > 1.5 || graph[node.operands[0]].shape[axis + 2] == 1);
  }
  return slope;
}

// The weights sum to 1, and an error in a score moves each by that part of itself.
Slope attention_slope(const ir::Graph& graph, const Node& node, int i) {
  if (i == 2) return {};
  double steepest = 1;
  for (const ir::Scoring::Map& map : node.scoring.maps) {
    const auto number = [&](int argument) {
      const bool is_side = argument >= ir::Scoring::kFirstSide;
      return is_side && graph[node.operands[argument]].op == Op::constant
                 ? std::abs(graph[node.operands[argument]].value)
                 : NAN;
    };
    const double own = map.op == Op::mul
                           ? std::fmax(number(map.arguments[0]), number(map.arguments[1]))
                       : map.op == Op::div ? 1 / number(map.arguments[1])
                                           : ir::info(map.op).slope;
    steepest = own < kUnknownSlope ? std::min(steepest * std::max(own, 1.0), kUnknownSlope)
                                   : kUnknownSlope;
  }
  Slope of_scores = times(graph, {steepest}, {node.operands[2]});
  if (i > 2) return of_scores;
  Slope slope = times(graph, of_scores, {node.operands[1 - i]});
  slope.steepest = slope.typical = slope.steepest * std::abs(node.attributes.scale[0]) *
                                   std::sqrt(as_real(graph[node.operands[0]].shape.back()));
  return slope;
}

Slope routine_slope(const ir::Graph& graph, const Node& node, int i) {
  if (node.op == Op::attend) return attention_slope(graph, node, i);
  if (node.op == Op::prod || node.op == Op::cumprod) return {kUnknownSlope};
  if (node.op == Op::cumsum) return sum_slope(as_real(node.shape[node.attributes.axes[0]]));
  if (node.attributes.accumulate && i == 1)
    return sum_slope(as_real(element_count(graph[node.operands.back()].shape)));
  return {};
}

}  // namespace

Slope slope_of(const ir::Graph& graph, Id id, int operand) {
  switch (graph[id].kind()) {
    case Kind::map:
      return map_slope(graph, id, operand);
    case Kind::reduce:
      return reduction_slope(graph, id, operand);
    case Kind::window:
      return window_slope(graph, graph[id]);
    case Kind::contraction:
      return contraction_slope(graph, graph[id], operand);
    case Kind::rotation:
      return {kUnknownSlope};
    case Kind::routine:
      return routine_slope(graph, graph[id], operand);
    default:
      return {};
  }
}

}  // namespace tailfuse::budget
