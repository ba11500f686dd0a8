#include "cpu/contraction/winograd/algorithm.h"

#include <map>

#include "cpu/contraction/paired/inside.h"
#include "cpu/contraction/winograd/contractor.h"

namespace tailfuse::cpu::winograd {
namespace {

// A patch can be pooled if it holds whole windows, and if nothing else needs its outputs.
Window window_within(const Schedule& plan, const Stage& stage, const Form& form) {
  const std::vector<Step>& steps = stage.steps;
  if (steps.size() < 2 || steps[1].action != Action::window ||
      plan.graph[steps[1].node].op != Op::max_pool || steps[0].stored ||
      std::ranges::count_if(steps, [](const Step& step) { return contains(step.operands, 0); }) >
          1 ||
      plan.is_training_step)
    return kUnpooled;
  Window window = kUnpooled;
  Index innermost = 1;
  for (int a = 0; a < stage.rank(); ++a) {
    const Sliding& pool = steps[1].sliding[a];
    const Cut& cut = form[a];
    if (cut.transformed()) innermost = pool.kernel;
    if (cut.phases > 1 || cut.dilation > 1 || cut.first_output != 0) return kUnpooled;
    if (pool.is_identity()) continue;
    if (pool.mode != Sliding::Mode::forward || pool.stride != pool.kernel || pool.padding != 0 ||
        pool.dilation != 1 || pool.output * pool.kernel > pool.input ||
        cut.outputs % pool.kernel != 0)
      return kUnpooled;
    window[a] = pool.kernel;
  }
  return innermost > 1 && innermost <= kMostPooled ? window : kUnpooled;
}

// Whether the last two axes that are transformed are alike, and small enough for the registers. A
// pool's window may not reach along a third.
bool ends_with_square(const Form& form, const Window& window, int vector_width) {
  Shape axes;
  for (int a = length(form) - 1; a >= 0; --a) {
    if (form[a].transformed()) axes.push_back(a);
  }
  if (axes.size() < 2 || (axes.size() > 2 && window[axes[2]] > 1)) return false;
  const Cut& outer = form[axes[0]];
  const Cut& inner = form[axes[1]];
  return outer.outputs == inner.outputs && outer.taps == inner.taps &&
         window[axes[0]] == window[axes[1]] && winograd::has_squares(vector_width, outer.points());
}

}  // namespace

Winograd::Winograd(const Schedule& plan, const Stage& stage, Form form, int pair_width)
    : form_(std::move(form)),
      window_(window_within(plan, stage, form_)),
      pairs_(pair_width > 0),
      has_squares_(ends_with_square(form_, window_, plan.machine.vector_width)) {
  pools = window_ != kUnpooled;
  clamps_tiles = true;
  may_pack_by_tile = !stage.layer().frozen;
  Index terms = stage.layer().depth;
  packing.reserve(4 * form_.size() + 1);
  for (int a = 0; a < length(form_); ++a) {
    const Cut& cut = form_[a];
    terms *= cut.direct ? stage.steps[0].sliding[a].most_taps() : cut.chunks;
    if (cut.direct) family = 1;
    grid[a] = {cut.span(), -cut.first_output};
    packing.insert(packing.end(), {cut.outputs, cut.taps, cut.phases, cut.chunks});
  }
  unevenness = error_growth(form_);
  error = sum_error(std::min(terms, kPassDepth)) * unevenness;
  if (!pairs_) return;
  if (unevenness * paired::kErrorGrowth > kMostGrowth) error_before_norm = error;
  error = sum_error(stage.layer().depth) * unevenness * paired::kErrorGrowth;
  family += 2;
  packing.push_back(pair_width);
  grid[stage.lane_axis].span = paired::slabs_at_once(pair_width) * kCell;
  rounds_by_tile = true;  // On other tiles, other terms would be paired.
}

std::string Winograd::describe(const Stage&) const {
  Shape outputs;
  Shape taps;
  std::string rest;
  Index phases = 1;
  for (int a = 0; a < length(form_); ++a) {
    const Cut& cut = form_[a];
    if (cut.direct) rest = concat(", direct along axis ", a);
    if (!cut.transformed()) continue;
    outputs.push_back(cut.outputs);
    taps.push_back(cut.taps);
    phases *= cut.phases;
    if (cut.chunks > 1) rest = concat(", on ", cut.chunks, " chunks of the kernel");
  }
  return concat("winograd F(", join(outputs, "x"), ", ", join(taps, "x"), ")",
                phases > 1 ? concat(" in ", phases, " phases") : "", rest, pairs_ ? ", paired" : "",
                pools ? ", pooled" : "");
}

std::unique_ptr<Contractor> Winograd::contractor(const TileLayout& layout, const Stage& stage,
                                                 const ContractionOperands& operands) const {
  return std::make_unique<PatchContractor>(layout, stage, operands, *this);
}

namespace {

// Each form packs its own weights. So where the positions follow dimensions, the forms are ranked
// for a stage of one middling size, and every shape takes the first that is accurate enough.
std::optional<Stage> typical(const Node& node, const Stage& stage) {
  constexpr std::array<Index, 3> kExtentByRank = {2304, 48, 24};
  if (node.op == Op::linear || (node.open_axes >> 2).none()) return std::nullopt;
  Stage made = stage;
  for (int axis = 0; axis < stage.rank(); ++axis) {
    if (axis == 1 || (axis > 0 && !node.open_axes[axis])) continue;
    Sliding& sliding = made.steps[0].sliding[axis];
    const bool is_transposed = sliding.mode == Sliding::Mode::transposed;
    const Index extent = axis == 0 ? 1 : kExtentByRank.at(stage.rank() - 3);
    const Index span = (sliding.kernel - 1) * sliding.dilation + 1 - 2 * sliding.padding;
    const Index fine = std::max<Index>((extent - 1) * sliding.stride + span, 1);
    sliding.input = is_transposed ? extent : fine;
    made.domain[axis] = sliding.output = is_transposed ? fine : extent;
  }
  return made;
}

Index packed_floats(const Stage& stage, const Form& form) {
  Index floats = stage.layer().depth * stage.domain[stage.lane_axis];
  for (int axis = 0; axis < stage.rank(); ++axis)
    floats *= weight_slots(form[axis], stage.steps[0].sliding[axis]);
  return floats;
}

}  // namespace

Methods offer(const Schedule& plan, const Stage& stage) {
  const Contraction& layer = stage.layer();
  Methods methods;
  if (layer.taps == 1 || (layer.groups > 1 && layer.group_channels % kCell != 0)) return methods;
  constexpr Index kMostPairedTerms = 512;  // They make one serial sum.
  // A backward pass packs them when memory is fullest, and only to gain a few percent.
  constexpr Index kMostBesideSaved = 5 << 20;
  const std::optional<Stage> stand_in = typical(plan.graph[stage.steps[0].node], stage);
  const std::vector<Form> forms = accurate_forms((stand_in ? *stand_in : stage).steps[0].sliding);
  std::multimap<double, std::shared_ptr<const Method>> ranked;
  // With wide units its operands come too slowly for pairs, which read the input twice as often.
  const bool may_pay =
      !plan.machine.has_wide_units || plan.policy.use("paired_products") == Use::wherever_possible;
  for (const bool pairs :
       paired::variants(plan, may_pay && layer.groups == 1 && layer.depth % kCell == 0 &&
                                  layer.depth > kCell && layer.depth <= kMostPairedTerms)) {
    for (const Form& form : forms) {
      if (plan.policy.training.is_backward && packed_floats(stage, form) > kMostBesideSaved)
        continue;
      auto method =
          std::make_shared<Winograd>(plan, stage, form, pairs ? plan.machine.vector_width : 0);
      method->shuts_out_later = stand_in.has_value();
      ranked.emplace(stand_in ? method->rough_cycles(*stand_in, plan.machine) : 0, method);
    }
  }
  for (const auto& [cycles, method] : ranked) methods.push_back(method);
  return methods;
}

}  // namespace tailfuse::cpu::winograd
