#include "cuda/check.h"

#include <bit>
#include <cfloat>
#include <cmath>
#include <random>

#include "cuda/driver/device.h"
#include "cuda/schedule/views.h"
#include "ir/text_form.h"
#include "reference/reference.h"

namespace tailfuse::cuda {
namespace {

constexpr double kTolerance = 1e-4;
constexpr double kStepBudget = 2e7;  // For each result.
constexpr double kMostStepsForOne = 5e8;
constexpr Index kMostSamples = 256;
// The inputs are nudged by this much of themselves, to see how far the exact result then moves.
constexpr float kNudge = 0x1p-14f;

bool is_close(float got, double expected, double allowance) {
  if (std::isnan(expected)) return std::isnan(got);
  if (!std::isfinite(got) || std::isinf(expected)) return got == static_cast<float>(expected);
  return std::abs(got - expected) <= kTolerance * (1 + std::abs(expected)) + allowance;
}

// How many operand elements one element of the node reads.
double fan_in(const ir::Graph& graph, const Node& node) {
  const auto count = [](const Shape& shape) { return static_cast<double>(element_count(shape)); };
  const Shape& x = graph[node.operands[0]].shape;
  const auto groups = static_cast<double>(node.attributes.groups);
  if (node.kind() == Kind::map || node.kind() == Kind::gather) return 1;
  if (node.kind() == Kind::contraction) return terms_per_output(graph, node);
  if (node.op == Op::span_sum) return static_cast<double>(std::ranges::max(node.attributes.window));
  if (!node.attributes.window.empty()) return count(node.attributes.window);
  return count(x) / count(node.shape) * (groups > 1 ? static_cast<double>(x[1]) / groups : 1);
}

}  // namespace

float round_operand(float x, Rounding rounding) {
  if (rounding == Rounding::none || !std::isfinite(x)) return x;
  constexpr unsigned kUnit = 1 << 13;  // The last of the 11 bits.
  const unsigned units = std::bit_cast<unsigned>(x) / kUnit;
  const unsigned rest = std::bit_cast<unsigned>(x) % kUnit;
  const unsigned least_to_round_up = rounding == Rounding::truncate ? kUnit
                                     : rounding == Rounding::away   ? kUnit / 2
                                                                    : kUnit / 2 + 1 - units % 2;
  return std::bit_cast<float>((units + (rest >= least_to_round_up ? 1 : 0)) * kUnit);
}

StageCheck::StageCheck(const plan::Plan& plan, const Stage& stage, const Policy& policy,
                       const std::vector<float*>& buffers, Handle stream)
    : plan_(plan), stage_(stage), policy_(policy), buffers_(buffers), stream_(stream) {
  for (const Step& step : stage.steps) {
    if (computes(step) && !step.open) add_step(step);
  }
}

Id StageCheck::copy_of(Id id, Rounding rounding) {
  const Shape& shape = plan_.graph[id].shape;
  const plan::Placement& placement = plan_.placements[id];
  Index lowest = 0;
  Index span = 1;
  for (int axis = 0; axis < length(shape); ++axis) {
    const Index reach = (shape[axis] - 1) * placement.strides[axis];
    lowest += std::min<Index>(reach, 0);
    span += std::abs(reach);
  }
  HostCopy& copy = sources_.emplace_back();
  copy.memory.resize(span);
  download(copy.memory.data(), buffers_[placement.buffer] + placement.offset + lowest,
           span * Index{sizeof(float)}, stream_);
  if (rounding != Rounding::none) {
    for (float& x : copy.memory) x = round_operand(x, rounding);
  }
  copy.view = {copy.memory.data() - lowest, shape, placement.strides};
  return graph_.add({.op = Op::input, .attributes = {.shape = shape}});
}

void StageCheck::add_step(const Step& step) {
  const Node& node = plan_.graph[step.node];
  std::vector<Id> operands;
  double operand_cost = 1;
  for (const Id id : node.operands) {
    if (node.kind() == Kind::contraction && operands.size() < 2) {
      operands.push_back(copy_of(id, rounding_of(plan_.graph, node, policy_)));
      continue;
    }
    const bool is_number = plan_.graph[id].op == Op::constant;
    if (!restated_.contains(id))
      restated_[id] = is_number ? graph_.add(plan_.graph[id]) : copy_of(id);
    operands.push_back(restated_[id]);
    // The reference remembers a centre, so it counts once and not for each term.
    if (node.kind() != Kind::reduce || operands.size() == 1)
      operand_cost = std::max(operand_cost, costs_[id]);
  }
  restated_[step.node] = restate(node, std::move(operands));
  costs_[step.node] = operand_cost * fan_in(plan_.graph, node);
}

Id StageCheck::restate(const Node& node, std::vector<Id> operands) {
  const auto add = [&](Op op, std::vector<Id> of, Attributes attributes = {}) {
    return graph_.add({.op = op, .operands = std::move(of), .attributes = std::move(attributes)});
  };
  Op op = node.op;
  if (op == Op::min_pool)
    return add(Op::neg, {add(Op::max_pool, {add(Op::neg, operands)}, node.attributes)});
  if (op == Op::centred_variance) {
    const Id distance = add(Op::sub, operands);
    operands = {add(Op::mul, {distance, distance})};
    op = Op::mean;
  } else if (op == Op::centred_sum_exp) {
    // The centre is taken as 0 where it is infinite, and x - clamp(x) is 0 only where it is not.
    const auto number = [&](double x) { return graph_.add({.op = Op::constant, .value = x}); };
    const Id bounded = add(Op::clamp, {operands[1], number(-FLT_MAX), number(FLT_MAX)});
    const Id excess = add(Op::abs, {add(Op::sub, {operands[1], bounded})});
    const Id is_finite = add(Op::sub, {number(1), add(Op::minimum, {excess, number(1)})});
    operands = {add(Op::exp, {add(Op::sub, {operands[0], add(Op::mul, {bounded, is_finite})})})};
    op = Op::sum;
  }
  const Index groups = node.attributes.groups;
  if (node.kind() != Kind::reduce || groups == 1) return add(op, operands, node.attributes);

  // Split the channels into groups, reduce, and give each channel its group's result.
  const auto split = [&](Shape shape) {
    shape[1] /= groups;
    shape.insert(shape.begin() + 1, groups);
    if (length(shape) <= kMaxRank) return shape;
    shape[kMaxRank - 1] *= shape.back();  // Both are reduced.
    shape.pop_back();
    return shape;
  };
  const Shape fine = split(graph_[operands[0]].shape);
  Attributes over{.keepdim = true};
  for (int axis = 2; axis < length(fine); ++axis) over.axes.push_back(axis);
  const Id reduced = add(op, {add(Op::reshape, operands, {.shape = fine})}, over);
  const Id spread = add(Op::broadcast, {reduced}, {.shape = split(node.shape)});
  return add(Op::reshape, {spread}, {.shape = node.shape});
}

// The first element, the last, and others anywhere.
std::vector<StageCheck::Sample> StageCheck::draw(Id id, Index count) const {
  const Shape& shape = plan_.graph[id].shape;
  const plan::Placement& placement = plan_.placements[id];
  const Index size = element_count(shape);
  std::mt19937_64 engine(size);
  std::vector<Sample> samples(std::min(count, size));
  for (Index i = 0; i < length(samples); ++i) {
    const auto anywhere = static_cast<Index>(engine() % size);
    Sample& sample = samples[i];
    sample = {id, i == 0 || size <= count ? size - 1 - i : i == 1 ? 0 : anywhere};
    const float* element = buffers_[placement.buffer] + placement.offset;
    Index rest = sample.position;
    for (int axis = length(shape) - 1; axis >= 0; rest /= shape[axis--])
      element += rest % shape[axis] * placement.strides[axis];
    download(&sample.got, element, sizeof(float), stream_);
  }
  return samples;
}

std::vector<double> StageCheck::expected(const std::vector<Sample>& samples) const {
  std::vector<Input> inputs;
  inputs.reserve(sources_.size());
  for (const HostCopy& source : sources_) inputs.push_back(source.view);
  reference::Evaluator evaluator(graph_, typed(inputs));
  std::vector<double> values;
  values.reserve(samples.size());
  for (const Sample& sample : samples)
    values.push_back(evaluator.at(restated_.at(sample.node), sample.position));
  return values;
}

std::vector<std::string> StageCheck::verify() {
  std::vector<std::string> unchecked;
  std::vector<Sample> samples;
  for (const bool open : {false, true}) {
    for (const Step& step : stage_.steps) {
      if (!step.stored || step.open != open) continue;
      if (open) add_step(step);
      const double cost = costs_.at(step.node);
      if (cost > kMostStepsForOne) {
        unchecked.push_back(plan_.graph.name(step.node));
        continue;
      }
      const auto count = std::clamp<Index>(static_cast<Index>(kStepBudget / cost), 1, kMostSamples);
      std::ranges::copy(draw(step.node, count), std::back_inserter(samples));
    }
  }
  const std::vector<double> exact = expected(samples);
  std::map<Id, double> allowances;
  const auto first_miss = [&] {
    int i = 0;
    while (i < length(samples) && is_close(samples[i].got, exact[i], allowances[samples[i].node]))
      ++i;
    return i;
  };
  if (first_miss() == length(samples)) return unchecked;

  std::minstd_rand engine;
  for (HostCopy& source : sources_) {
    for (float& x : source.memory) x *= engine() % 2 == 0 ? 1 + kNudge : 1 - kNudge;
  }
  const std::vector<double> nudged = expected(samples);
  for (int i = 0; i < length(samples); ++i) {
    const double moved = std::abs(nudged[i] - exact[i]);
    double& allowance = allowances[samples[i].node];
    if (std::isfinite(moved)) allowance = std::max(allowance, 2 * moved);
  }
  const int miss = first_miss();
  if (miss == length(samples)) return unchecked;
  const Sample& sample = samples[miss];
  throw KernelMismatch(concat("a CUDA kernel failed its first-use check: element ", sample.position,
                              " of ", ir::print_definition(plan_.graph, sample.node), " is ",
                              sample.got, ", but should be ", exact[miss]));
}

}  // namespace tailfuse::cuda
