#include "cuda/check.h"

#include <bit>
#include <cmath>
#include <iomanip>
#include <random>

#include "cuda/driver/device.h"
#include "cuda/schedule/storage.h"
#include "cuda/schedule/views.h"
#include "ir/indexing.h"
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
// The slack that is tried on either side of a step.
constexpr float kSlack = 0x1p-14f;

// A result of 16 bits may be what any value that is close enough rounds to.
bool is_close(long double got, long double expected, long double allowance, Dtype dtype) {
  if (std::isnan(expected)) return std::isnan(got);
  if (std::isinf(expected)) return got == expected;
  if (is_floating(dtype)) allowance += kTolerance * (1 + std::abs(expected));
  if (has_16_bits(dtype)) {
    return got >= rounded_to(dtype, static_cast<double>(expected - allowance)) &&
           got <= rounded_to(dtype, static_cast<double>(expected + allowance));
  }
  return std::isfinite(got) ? std::abs(got - expected) <= allowance
                            : got == static_cast<float>(expected);
}

// How many operand elements one element of the node reads.
double fan_in(const ir::Graph& graph, const Node& node) {
  const auto count = [](const Shape& shape) { return static_cast<double>(element_count(shape)); };
  // The reference lists all that an index_put writes, which takes about so many steps for each.
  if (node.op == Op::index_put) return 100 * count(ir::Indexing(graph, node).shape());
  if (node.operands.empty() || node.op == Op::cast || ir::first_indices(node.op) > 0) return 1;
  const Shape& x = graph[node.operands[0]].shape;
  if (node.op == Op::cumsum || node.op == Op::cumprod)
    return static_cast<double>(x[node.attributes.axes[0]]);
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
  if (rounding == Rounding::bfloat16) return static_cast<float>(Bfloat16(x));
  if (rounding == Rounding::float16) return static_cast<float>(Float16(x));
  constexpr unsigned kUnit = 1 << 13;  // The last of the 11 bits.
  const unsigned units = std::bit_cast<unsigned>(x) / kUnit;
  const unsigned rest = std::bit_cast<unsigned>(x) % kUnit;
  const unsigned least_to_round_up = rounding == Rounding::truncate ? kUnit
                                     : rounding == Rounding::away   ? kUnit / 2
                                                                    : kUnit / 2 + 1 - units % 2;
  return std::bit_cast<float>((units + (rest >= least_to_round_up ? 1 : 0)) * kUnit);
}

StageCheck::StageCheck(const plan::Plan& plan, const Stage& stage, const Policy& policy,
                       const std::vector<void*>& buffers, Handle stream)
    : plan_(plan), stage_(stage), policy_(policy), buffers_(buffers), stream_(stream) {
  sources_.emplace_back(memories_.emplace_back(1).data(), Shape{});  // The slack.
  for (const Step& step : stage.steps) {
    if (computes(step) && !step.open) add_step(step);
  }
}

Id StageCheck::copy_of(Id id, Rounding rounding) {
  const Shape& shape = plan_.graph[id].shape;
  const plan::Placement& placement = plan_.placements[id];
  Dtype dtype = stored_type(plan_, id);
  Index lowest = 0;
  Index span = 1;
  for (int axis = 0; axis < length(shape); ++axis) {
    const Index reach = (shape[axis] - 1) * placement.strides[axis];
    lowest += std::min<Index>(reach, 0);
    span += std::abs(reach);
  }
  std::vector<float>& memory = memories_.emplace_back(floats_for(span, dtype));
  download(memory.data(), advanced(buffers_[placement.buffer], placement.offset + lowest, dtype),
           span * about(dtype).bytes, stream_);
  if (is_floating(dtype)) {
    std::vector<float> values(span);
    for (Index i = 0; i < span; ++i) {
      const double value = rounded_to(plan_.graph[id].dtype, float_at(memory.data(), i, dtype));
      values[i] = round_operand(static_cast<float>(value), rounding);
    }
    memory = std::move(values);
    dtype = Dtype::float32;
  }
  sources_.emplace_back(advanced<const void>(memory.data(), -lowest, dtype), dtype, shape,
                        placement.strides);
  return restatement_.source(shape, dtype);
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
    if (const Node& number = plan_.graph[id]; number.op == Op::constant) {
      // Beside floats, the kernel has it as a float32.
      const bool is_whole = std::ranges::all_of(node.operands, [&](Id each) {
        return !plan_.graph[each].is_float() || plan_.graph[each].op == Op::constant;
      });
      operands.push_back(
          restatement_.number(is_whole ? number.value : static_cast<float>(number.value)));
      continue;
    }
    if (!restated_.contains(id)) restated_[id] = copy_of(id);
    operands.push_back(restated_[id]);
    // The reference remembers a centre, so it counts once and not for each term.
    if (node.kind() != Kind::reduce || operands.size() == 1)
      operand_cost = std::max(operand_cost, costs_[id]);
  }
  restated_[step.node] = restatement_.restate(node, operands);
  compared_[step.node] = ir::rounds_to_16_bits(node.op) ? operands[0] : restated_[step.node];
  costs_[step.node] = operand_cost * fan_in(plan_.graph, node);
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
    Index offset = placement.offset;
    Index rest = sample.position;
    for (int axis = length(shape) - 1; axis >= 0; rest /= shape[axis--])
      offset += rest % shape[axis] * placement.strides[axis];
    const Dtype dtype = plan_.graph[id].dtype;
    const auto read = [&](auto element) {
      download(&element, advanced(buffers_[placement.buffer], offset, dtype), sizeof element,
               stream_);
      return element;
    };
    sample.got =
        is_floating(dtype)
            ? with_floating(dtype, [&](auto x) { return Number{static_cast<float>(read(x))}; })
            : with_storage(dtype, [&](auto x) { return static_cast<Number>(read(x)); });
  }
  return samples;
}

std::vector<StageCheck::Number> StageCheck::expected(const std::vector<Sample>& samples,
                                                     bool rounds) const {
  reference::Evaluator evaluator(restatement_.graph(), sources_, rounds);
  std::vector<Number> values;
  values.reserve(samples.size());
  for (const auto& [node, position, got] : samples) {
    const Id id = compared_.at(node);
    values.push_back(plan_.graph[node].is_float()
                         ? evaluator.at(id, position)
                         : static_cast<Number>(evaluator.whole(id, position)));
  }
  return values;
}

std::vector<std::vector<StageCheck::Number>> StageCheck::across_steps(
    const std::vector<Sample>& samples) {
  if (!restatement_.has_steps()) return {};
  std::vector<std::vector<Number>> others;
  for (const float slack : {-kSlack, kSlack, 0.0f}) {
    memories_[0][0] = slack;
    others.push_back(expected(samples, slack == 0));  // In float32, two values may become equal.
  }
  return others;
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
  const std::vector<Number> exact = expected(samples);
  std::vector<std::vector<Number>> others;
  std::map<Id, Number> allowances;
  const auto passes = [&](int i) {
    const Sample& sample = samples[i];
    const Dtype dtype = plan_.graph[sample.node].dtype;
    Number allowance = allowances[sample.node];
    for (const std::vector<Number>& other : others) {
      if (is_close(sample.got, other[i], allowance, dtype)) return true;
      // A sum may have only some of its terms on the other side.
      if (const Number moved = std::abs(other[i] - exact[i]); std::isfinite(moved))
        allowance += moved;
    }
    return is_close(sample.got, exact[i], allowance, dtype);
  };
  const auto first_miss = [&] {
    int i = 0;
    while (i < length(samples) && passes(i)) ++i;
    return i;
  };
  if (first_miss() == length(samples)) return unchecked;

  others = across_steps(samples);
  std::minstd_rand engine;
  for (int s = 0; s < length(sources_); ++s) {
    if (sources_[s].dtype != Dtype::float32) continue;
    for (float& x : memories_[s]) x *= engine() % 2 == 0 ? 1 + kNudge : 1 - kNudge;
  }
  const std::vector<Number> nudged = expected(samples);
  for (int i = 0; i < length(samples); ++i) {
    const Number moved = std::abs(nudged[i] - exact[i]);
    Number& allowance = allowances[samples[i].node];
    if (std::isfinite(moved) && plan_.graph[samples[i].node].is_float())
      allowance = std::max(allowance, 2 * moved);
  }
  const int miss = first_miss();
  if (miss == length(samples)) return unchecked;
  const Sample& sample = samples[miss];
  throw KernelMismatch(concat("a CUDA kernel failed its first-use check: element ", sample.position,
                              " of ", ir::print_definition(plan_.graph, sample.node), " is ",
                              std::setprecision(plan_.graph[sample.node].is_float() ? 6 : 19),
                              sample.got, ", but should be ", exact[miss]));
}

}  // namespace tailfuse::cuda
