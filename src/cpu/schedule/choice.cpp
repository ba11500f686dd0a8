#include "cpu/schedule/passes.h"

#include <utility>

#include "cpu/cost/model.h"

namespace tailfuse::cpu {
namespace {

// A panel of weights should stay in L1 while the rows stream past it. With many taps it cannot,
// and a longer step at least spares passes over the accumulators, as long as L2 holds it.
Index choose_depth_step(const Contraction& contraction, const Machine& machine) {
  constexpr Index kLineBytes = kCell * sizeof(float);
  const Index in_l1 = machine.l1_bytes / 2 / kLineBytes / contraction.taps;
  const Index in_l2 = machine.l2_bytes / 4 / (contraction.taps * machine.panel_slabs * kLineBytes);
  const Index most = std::max(in_l1, std::clamp<Index>(in_l2 / kCell, 2, 8) * kCell);
  if (contraction.depth <= most) return contraction.depth;
  return round_up(ceil_div(contraction.depth, ceil_div(contraction.depth, most)), kCell);
}

// The most promising few of each family, of those that may take less than `limit`.
Methods shortlist(const Methods& methods, const Stage& stage, const Machine& machine,
                  double limit) {
  constexpr int kOfEachFamily = 5;
  if (methods.size() == 1)
    return methods[0]->rough_cycles(stage, machine) < limit ? methods : Methods{};
  std::multimap<double, std::shared_ptr<const Method>> ranked;
  for (const auto& method : methods) {
    ranked.emplace(method->rough_cycles(stage, machine), method);
    if (method->shuts_out_later) break;
  }
  Methods kept;
  std::map<int, int> counts;
  for (const auto& [cycles, method] : ranked) {
    if (cycles < limit && counts[method->family]++ < kOfEachFamily) kept.push_back(method);
  }
  return kept;
}

// Methods without blocks or patches like much the same tiles. One tile then shows which of them is
// worth a search, unless the stage is long. Nor do blocks pay then, if packing costs nothing.
void keep_best_plain(const Schedule& plan, const Machine& machine, std::vector<Offer>& offers,
                     Stage& stage) {
  const auto is_plain = [&](const std::shared_ptr<const Method>& method) {
    for (int axis = 0; axis < stage.rank(); ++axis) {
      if (axis != stage.lane_axis && method->grid[axis].span > 1) return false;
    }
    return !method->has_blocks && !method->shuts_out_later;
  };
  Index count = 0;
  for (const Offer& offer : offers) count += std::ranges::count_if(offer.methods, is_plain);
  if (count < 2 || offers.back().is_forced) return;
  const Method* best = nullptr;
  double least = INFINITY;
  for (const Offer& offer : offers) {
    for (const auto& method : offer.methods) {
      if (!is_plain(method)) continue;
      adopt(plan, method, stage);
      guess_tile(plan, machine, stage);
      if (stage.cycles < least) std::tie(best, least) = std::pair(method.get(), stage.cycles);
    }
  }
  if (least > 2 * kCyclesWorthSearching) return;
  for (Offer& offer : offers)
    std::erase_if(offer.methods, [&](const auto& each) {
      return each->has_blocks ? stage.layer().frozen : is_plain(each) && each.get() != best;
    });
}

}  // namespace

std::vector<Offer> offers(const Schedule& plan, const Stage& stage, const Policy& policy) {
  std::vector<Offer> all;
  all.reserve(algorithms().size());
  for (const Algorithm& algorithm : algorithms()) {
    if ((stage.layer().is_planar || stage.layer().is_batched) && algorithm.option != nullptr)
      continue;
    const Use use = algorithm.option == nullptr ? Use::if_it_pays
                    : algorithm.rounds_operands && plan.graph[stage.steps[0].node].must_round
                        ? Use::wherever_possible
                        : policy.use(algorithm.option);
    Methods methods = use == Use::never ? Methods{} : algorithm.offer(plan, stage);
    if (methods.empty()) continue;
    std::erase_if(methods, [&](const auto& method) {
      return method->error > policy.most_error ||
             (policy.takes_any_tiles && method->rounds_by_tile && !stage.layer().is_linear);
    });
    all.push_back({use == Use::wherever_possible, std::move(methods)});
  }
  // The first that is forced shuts out the others, but for the direct one.
  if (const auto forced = std::ranges::find_if(all, &Offer::is_forced); forced != all.end())
    all = {all.front(), *forced};
  return all;
}

void adopt(const Schedule& plan, std::shared_ptr<const Method> method, Stage& stage) {
  Contraction& contraction = stage.contraction.value();
  const Shape& strides = plan.placements[stage.intake.source].strides;
  const bool in_place =
      method->reads_in_place && (stage.intake.nodes.empty() || method->applies_gate) &&
      plan.graph[stage.intake.source].dtype == Dtype::float32 && strides[stage.lane_axis] == 1;
  contraction.in_place = in_place ? Axes(strides) : Axes();
  contraction.depth_step = method->steps_through_depth
                               ? choose_depth_step(contraction, plan.machine)
                               : contraction.depth;
  contraction.method = std::move(method);
}

void choose_method(const Schedule& plan, const Machine& machine, const Policy& policy,
                   Stage& stage) {
  if (!stage.contraction) return choose_tile(plan, machine, stage);
  std::optional<Choice> best;
  double least = INFINITY;
  std::vector<Offer> all = offers(plan, stage, policy);
  if (policy.hurries) keep_best_plain(plan, machine, all, stage);
  for (const Offer& offer : all) {
    if (offer.is_forced) least = INFINITY;
    for (const auto& method : shortlist(offer.methods, stage, machine, least * machine.threads)) {
      adopt(plan, method, stage);
      choose_tile(plan, machine, stage);
      if (best && stage.cycles >= least) continue;
      least = stage.cycles;
      best = choice_of(stage);
    }
  }
  if (best.value().method != stage.layer().method) follow(plan, best.value(), stage);
}

Choice choice_of(const Stage& stage) {
  return {stage.layer().method, stage.tile, stage.task, stage.layer().loops, stage.cycles};
}

void follow(const Schedule& plan, const Choice& choice, Stage& stage) {
  adopt(plan, choice.method, stage);
  set_tile(plan.graph, choice.tile, stage);
  stage.task = choice.task;
  stage.contraction.value().loops = choice.loops;
  stage.cycles = choice.cycles;
}

}  // namespace tailfuse::cpu
