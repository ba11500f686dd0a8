#include "support/harness.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <numeric>
#include <utility>

#include "api/access.h"
#include "cpu/runner.h"
#include "cpu/schedule/passes.h"
#include "ir/text_form.h"
#include "reference/reference.h"
#include "rewrite/rewrite.h"

namespace tailfuse::cpu::portable16 {
extern const Kernels kKernels;
}

namespace tailfuse::testing {
namespace {

constexpr float kCanary = -7777.25f;
constexpr std::uint8_t kCanaryByte = 0xA5;

void draw_integers(const Node& source, Random& random, Array& array) {
  const bool is_tame = random.one_in(2);
  const Index sign_bit =
      Index{1} << (source.dtype == Dtype::int64 ? 63 : 8 * about(source.dtype).bytes - 1);
  const std::vector<Index> edges = {0, -1, sign_bit, ~sign_bit, sign_bit + 1, (Index{1} << 53) + 1};
  for (Index i = 0; i < array.size(); ++i) {
    const Index value =
        !source.draw.distribution.empty()
            ? random.between(std::llround(source.draw.a), std::llround(source.draw.b) - 1)
        : source.dtype == Dtype::boolean ? Index{!random.one_in(3)}
        : is_tame || random.one_in(3)    ? random.between(-4, 6)
        : random.one_in(2)               ? random.pick(edges)
                                         : random.any_bits();
    array.set(i, static_cast<Exact>(reference::narrowed(value, source.dtype)));
  }
}

Shape strides_for(const Shape& shape, Layout layout, Random& random) {
  if (layout != Layout::scattered)
    return dense_strides(shape, layout == Layout::channels_last && shape.size() > 2 ? 1 : -1);
  Shape order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  for (int i = 1; i < length(order); ++i) std::swap(order[i], order[random.between(0, i)]);
  Shape strides(shape.size());
  Index stride = random.one_in(4) ? 2 : 1;
  for (const Index axis : order) {
    strides[axis] = random.one_in(6) ? -stride : stride;
    stride = stride * std::max<Index>(shape[axis], 1) + (random.one_in(3) ? 3 : 0);
  }
  return strides;
}

void upset_contraction(const cpu::Schedule& plan, const cpu::Policy& policy,
                       const cpu::Machine& machine, Random& random, cpu::Stage& stage) {
  const std::vector<cpu::Offer> offers = cpu::offers(plan, stage, policy);
  cpu::Methods others;  // Than the direct ones.
  for (int i = 1; i < length(offers); ++i)
    std::ranges::copy(offers[i].methods, std::back_inserter(others));
  cpu::Contraction& contraction = stage.contraction.value();
  if (!others.empty() && contraction.through.empty() &&
      (offers.back().is_forced || random.one_in(2)))
    cpu::adopt(plan, random.pick(others), stage);
  if (random.one_in(2) || contraction.finish.clamp.applies) cpu::absorb_clamp(plan.graph, stage);
  if (stage.method().steps_through_depth)
    contraction.depth_step = random.between(ceil_div(contraction.depth, 4), contraction.depth);
  contraction.loops.depth = random.between(1, 3) * cpu::kPassDepth;
  if (random.one_in(3)) contraction.in_place = {};
  contraction.loops.packs_ahead = random.one_in(2) || !stage.method().may_pack_by_tile;
  contraction.loops.rows = random.between(1, 40);
  contraction.loops.slabs = random.between(1, machine.panel_slabs);
}

cpu::Schedule upset_plan(const ir::Graph& graph, const std::vector<Shape>& strides,
                         cpu::Machine machine, const cpu::Policy& policy, Random& random) {
  if (!random.one_in(3)) machine.l1_bytes = machine.l2_bytes = 64;
  const bool is_forcing = std::ranges::any_of(cpu::algorithms().subspan(1), [&](const auto& each) {
    return policy.use(each.option) == cpu::Use::wherever_possible;
  });
  const auto often = [&](const char* option, bool chance) {
    return std::pair(option, policy.forced.contains(option) ? policy.forced.at(option) : chance);
  };
  cpu::Schedule plan = cpu::make_schedule(
      graph, strides, machine,
      {.forced = {often("planar", !is_forcing && random.one_in(3)), often("bf16_dots", false),
                  often("amx", false), often("merge_axes", !random.one_in(3)),
                  often("carry_rows", !is_forcing && random.one_in(2)),
                  often("paired_products", !is_forcing && random.one_in(4)),
                  often("winograd", false)},
       .writes_through = !is_forcing && random.one_in(2),
       .frozen = policy.frozen,
       .probed = policy.probed,
       .training = policy.training});
  for (int s = 0; s < length(plan.stages); ++s) {
    cpu::Stage& stage = plan.stages[s];
    if (stage.is_routine()) continue;
    const bool is_relayed = plan.relay_of(s) != nullptr;
    if (stage.contraction)
      upset_contraction(plan, is_relayed ? cpu::Policy{} : policy, machine, random, stage);
    Axes tile = stage.domain;
    for (Index& extent : tile)
      extent = random.between(1, random.one_in(2) ? extent : ceil_div(extent, 3));
    if (is_relayed) tile[0] = 1;
    cpu::set_tile(plan.graph, tile, stage);
    for (int axis = 0; axis < stage.rank(); ++axis)
      stage.task[axis] = random.between(1, stage.tile_counts[axis]);
  }
  cpu::lay_out_with_bands(plan, machine.threads, cpu::Use::wherever_possible);
  return plan;
}

}  // namespace

Array::Array(Shape shape, Shape strides, Dtype dtype)
    : shape_(std::move(shape)), strides_(std::move(strides)), dtype_(dtype) {
  Index span = 1;
  for (int axis = 0; axis < length(shape_); ++axis) {
    const Index reach = std::max<Index>(shape_[axis] - 1, 0) * strides_[axis];
    span += std::abs(reach);
    origin_ -= std::min<Index>(reach, 0);
  }
  floats_.assign(is_float() ? span : 0, kCanary);
  bytes_.assign(is_float() ? 0 : span * about(dtype).bytes, kCanaryByte);
}

Index Array::offset(Index position) const {
  Index offset = origin_;
  for (int axis = length(shape_) - 1; axis >= 0; --axis) {
    offset += position % shape_[axis] * strides_[axis];
    position /= shape_[axis];
  }
  return offset;
}

std::vector<float> Array::values() const {
  std::vector<float> result(size());
  for (Index i = 0; i < size(); ++i) result[i] = (*this)[i];
  return result;
}

bool Array::gaps_are_untouched() const {
  return std::ranges::count(floats_, kCanary) >= length(floats_) - size() &&
         std::ranges::count(bytes_, kCanaryByte) >= length(bytes_) - size() * about(dtype_).bytes;
}

Exact Array::get(Index position) const {
  if (is_float()) return (*this)[position];
  if (has_16_bits(dtype_)) return float_at(bytes_.data(), offset(position), dtype_);
  return with_storage(dtype_, [&]<class T>(T value) {
    std::memcpy(&value, &bytes_[offset(position) * sizeof value], sizeof value);
    return static_cast<Exact>(value);
  });
}

void Array::set(Index position, Exact value) {
  if (is_float()) return void((*this)[position] = static_cast<float>(value));
  const auto store = [&](auto stored) {
    std::memcpy(&bytes_[offset(position) * sizeof stored], &stored, sizeof stored);
  };
  if (has_16_bits(dtype_))
    return with_floating(dtype_, [&]<class T>(T) { store(T(static_cast<float>(value))); });
  with_storage(dtype_, [&]<class T>(T) { store(static_cast<T>(value)); });
}

TypedInput Array::typed_input() const {
  if (is_float()) return input();
  return {advanced<const void>(bytes_.data(), origin_, dtype_), dtype_, shape_, strides_};
}

TypedOutput Array::typed_output() {
  return {const_cast<void*>(typed_input().data), dtype_, shape_, strides_};
}

double Array::error_at(Index position, Exact expected) const {
  const Exact got = get(position);
  if (!is_floating(dtype_)) return got == expected ? 0 : INFINITY;
  const auto rounded = [&](double tolerances) {
    return rounded_to(dtype_,
                      static_cast<double>(expected + tolerances * 1e-4 * (1 + std::abs(expected))));
  };
  if (has_16_bits(dtype_) && got >= rounded(-1) && got <= rounded(1)) return 0;
  return error_ratio(got, expected);
}

Arrays random_inputs(const ir::Graph& graph, Random& random, Layout layout) {
  Arrays arrays;
  for (const ir::Id id : graph.sources()) {
    const Shape& shape = graph[id].shape;
    Array& array = arrays.emplace_back(shape, strides_for(shape, layout, random), graph[id].dtype);
    if (!graph[id].is_float()) draw_integers(graph[id], random, array);
    if (!graph[id].is_float() || array.size() == 0) continue;
    const Index fan_in =
        graph[id].op == ir::Op::param && shape.size() > 1 ? array.size() / shape[0] : 1;
    const double scale = 2 / std::sqrt(static_cast<double>(fan_in));
    for (Index i = 0; i < array.size(); ++i) array.set(i, random.signed_unit() * scale);
  }
  return arrays;
}

Arrays blank_outputs(const ir::Graph& graph, Random& random, Layout layout) {
  Arrays arrays;
  for (const ir::Id id : graph.outputs())
    arrays.emplace_back(graph[id].shape, strides_for(graph[id].shape, layout, random),
                        graph[id].dtype);
  return arrays;
}

std::vector<TypedInput> views(const Arrays& arrays) {
  std::vector<TypedInput> result;
  for (const Array& array : arrays) result.push_back(array.typed_input());
  return result;
}

std::vector<TypedOutput> targets(Arrays& arrays) {
  std::vector<TypedOutput> result;
  for (Array& array : arrays) result.push_back(array.typed_output());
  return result;
}

Expected reference_outputs(const ir::Graph& graph, const Arrays& inputs) {
  reference::Evaluator evaluator(graph, views(inputs));
  Expected outputs;
  for (const ir::Id id : graph.outputs()) {
    std::vector<Exact>& values = outputs.emplace_back(element_count(graph[id].shape));
    for (Index i = 0; i < length(values); ++i)
      values[i] =
          graph[id].is_float() ? evaluator.at(id, i) : static_cast<Exact>(evaluator.whole(id, i));
  }
  return outputs;
}

double error_ratio(Exact got, Exact expected) {
  if (std::isfinite(got) && std::isfinite(expected))
    return static_cast<double>(std::abs(got - expected) / (1e-4 + 1e-4 * std::abs(expected)));
  return got == expected || (std::isnan(got) && std::isnan(expected)) ? 0 : INFINITY;
}

void expect_close(const Arrays& got, const Expected& expected) {
  for (int o = 0; o < length(got); ++o) {
    ASSERT_TRUE(got[o].gaps_are_untouched()) << "output " << o;
    for (Index i = 0; i < got[o].size(); ++i) {
      if (got[o].error_at(i, expected[o][i]) <= 1) continue;
      FAIL() << "output " << o << " has " << got[o].get(i) << " for " << expected[o][i] << " at "
             << i;
    }
  }
}

void expect_same_bits(const Arrays& got, const Arrays& expected) {
  for (int o = 0; o < length(got); ++o) {
    for (Index i = 0; i < got[o].size(); ++i)
      ASSERT_EQ(error_ratio(got[o].get(i), expected[o].get(i)), 0) << "output " << o << " at " << i;
  }
}

std::vector<const cpu::Kernels*> all_kernels() {
  std::vector<const cpu::Kernels*> kernels = cpu::supported_kernels();
#ifdef TAILFUSE_PORTABLE16
  kernels.push_back(&cpu::portable16::kKernels);
#endif
  return kernels;
}

cpu::Schedule plan_for(const std::string& text, const cpu::Machine& machine,
                       const cpu::Policy& policy) {
  return plan_for(rewrite::run(ir::parse(text, "test"), {}, true).graph, machine, policy);
}

cpu::Schedule plan_for(const ir::Graph& graph, const cpu::Machine& machine,
                       const cpu::Policy& policy) {
  std::vector<Shape> strides;
  for (const ir::Id id : graph.sources()) strides.push_back(dense_strides(graph[id].shape));
  for (const ir::Id id : graph.outputs()) strides.push_back(dense_strides(graph[id].shape));
  return cpu::make_schedule(graph, strides, machine, policy);
}

void expect_outputs(const ir::Graph& graph, const Arrays& inputs, const Expected& expected,
                    const Trial& trial) {
  Random fixed(0);
  Arrays outputs =
      blank_outputs(graph, trial.upset != nullptr ? *trial.upset : fixed, trial.layout);

  Outcome unused;
  Outcome& outcome = trial.outcome != nullptr ? *trial.outcome : unused;
  outcome = {};
  std::mutex mutex;  // The parts of a split batch run at once.
  cpu::Tuning tuning{.kernels = trial.kernels, .training = trial.training};
  tuning.observer = [&](const cpu::Schedule& plan, const cpu::Report& report) {
    const std::scoped_lock lock(mutex);
    outcome.plan = cpu::describe(plan);
    outcome.attempts += report.attempts;
    outcome.steps_down += report.steps_down;
    outcome.screened_out += report.screened_out;
  };
  tuning.planner = [&](const ir::Graph& rewritten, const std::vector<Shape>& strides,
                       cpu::Machine machine, const cpu::Policy& policy) {
    if (trial.unit != nullptr) machine.bf16_dots = machine.amx = trial.unit;
    return trial.upset != nullptr ? upset_plan(rewritten, strides, machine, policy, *trial.upset)
                                  : cpu::make_schedule(rewritten, strides, machine, policy);
  };
  Graph source;
  Access::ir(source) = graph;
  const Program program = Access::compile(
      source, {.precision = trial.precision, .rewrites = trial.rewrites, .freeze = trial.frozen},
      {}, tuning);
  if (trial.upset != nullptr && trial.upset->one_in(2)) {
    // What one call leaves ready for the next must hold nothing of its data, nor of its places.
    Arrays others = inputs;
    for (Array& other : others) {
      for (Index i = 0; i < other.size(); ++i)  // Indices must stay in range.
        other.set(i, is_floating(other.dtype()) ? other.get(i) * 0.5f + 0.25f
                                                : other.get((i + 1) % other.size()));
    }
    Arrays spare = outputs;
    program.run_typed(views(others), targets(spare), {.threads = 2});
    outcome = {};
  }
  program.run_typed(views(inputs), targets(outputs), {.threads = 2});

  for (int o = 0; o < length(outputs); ++o) {
    for (Index i = 0; i < outputs[o].size(); ++i)
      outcome.error = std::max(outcome.error, outputs[o].error_at(i, expected[o][i]));
  }
  SCOPED_TRACE(concat("on ", trial.kernels->name, "\n", ir::print(graph), outcome.plan));
  trial.judge(outputs, expected);
}

std::map<std::string, bool> random_rewrites(Random& random) {
  std::map<std::string, bool> rewrites;
  for (const std::string_view name : rewrite::names())
    rewrites[std::string(name)] = !random.one_in(5);
  // These would leave few strides and paddings for the kernels to meet.
  for (const char* name : {"split_stride", "merge_phases", "pad_ahead"})
    rewrites[name] = random.one_in(3);
  return rewrites;
}

void expect_matches_reference(const std::string& text, const std::function<void(Arrays&)>& edit,
                              const std::map<std::string, bool>& rewrites) {
  const ir::Graph graph = ir::parse(text, "test");
  Random random(1);
  Arrays values = random_inputs(graph, random);
  if (edit) edit(values);
  const auto expected = reference_outputs(graph, values);
  for (const Layout layout : {Layout::row_major, Layout::channels_last, Layout::scattered}) {
    Arrays inputs = random_inputs(graph, random, layout);
    for (int s = 0; s < length(inputs); ++s) {
      for (Index i = 0; i < inputs[s].size(); ++i) inputs[s].set(i, values[s].get(i));
    }
    for (const cpu::Kernels* kernels : all_kernels()) {
      for (Random* upset : {static_cast<Random*>(nullptr), &random}) {
        expect_outputs(graph, inputs, expected,
                       {.kernels = kernels,
                        .layout = layout,
                        .rewrites = rewrites,
                        .frozen = random.one_in(2),
                        .upset = upset});
        if (::testing::Test::HasFatalFailure()) return;
      }
    }
  }
}

Arrays run(const Program& program, const Graph& graph, const Arrays& inputs,
           const RunOptions& options) {
  Random unused(0);
  Arrays outputs = blank_outputs(Access::ir(graph), unused);
  program.run_typed(views(inputs), targets(outputs), options);
  return outputs;
}

std::string error_of(const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

Index from_environment(const char* name, Index otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::stoll(text) : otherwise;
}

}  // namespace tailfuse::testing
