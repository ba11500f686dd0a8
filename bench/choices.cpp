// Times the planner's choice against forced ones: every algorithm, and other tiles for the best.
#include <cstdio>

#include "base/parallel.h"
#include "layers.h"
#include "plan/algorithm.h"
#include "plan/tiling.h"
#include "workload.h"

namespace tailfuse::bench {
namespace {

struct Entrant {
  std::shared_ptr<const cpu::Executable> executable;
  double seconds = INFINITY;

  const plan::Stage& stage() const {
    return *std::ranges::find_if(executable->plan().stages, [](const plan::Stage& each) {
      return each.contraction.has_value();
    });
  }
  std::string name() const {
    return concat(plan::describe_algorithm(stage()), ", tile ", stage().tile);
  }
};

class Race {
 public:
  explicit Race(const Layer& layer) : workload_(layer.text()) {}

  // Returns the planner's time over the best.
  double run() {
    const plan::Policy policy = plan::policy_for({}, false);
    const Entrant chosen = enter(workload_.plan(machine_, policy));
    std::vector<Entrant> field = {chosen, enter(workload_.plan(machine_, {}))};
    for (const plan::Contraction& algorithm :
         fast_algorithms(chosen.executable->plan(), chosen.stage(), policy)) {
      field.push_back(vary(chosen, [&](const plan::Plan& plan, plan::Stage& stage) {
        stage.contraction = algorithm;
        plan::choose_tile(plan, machine_, stage);
      }));
    }
    heat(field, 2, 8);
    heat(field, 5, 3);
    add_other_tiles(field);
    heat(field, 2, 6);
    heat(field, 9, 1);

    // The winner of the heats had luck too, so the final is timed afresh.
    constexpr int kFinalRounds = 21;
    std::vector<double> ratios;
    ratios.reserve(kFinalRounds);
    for (int round = 0; round < kFinalRounds; ++round)
      ratios.push_back(time(chosen) / time(field[0]));
    std::ranges::sort(ratios);
    const double ratio = ratios[kFinalRounds / 2];
    std::printf("  %.2f  planned: %s\n        best:    %s\n", ratio, chosen.name().c_str(),
                field[0].name().c_str());
    return ratio;
  }

 private:
  Entrant enter(plan::Plan plan) const {
    return {std::make_shared<cpu::Executable>(std::move(plan), kernels_)};
  }

  template <class Edit>
  Entrant vary(const Entrant& from, Edit edit) const {
    plan::Plan plan = from.executable->plan();
    for (plan::Stage& stage : plan.stages) {
      if (stage.contraction) edit(plan, stage);
    }
    return enter(std::move(plan));
  }

  void add_other_tiles(std::vector<Entrant>& field) const {
    for (const Entrant& from : std::vector(field)) {
      const plan::Stage& old = from.stage();
      const bool has_blocks = old.has_blocks();
      for (int axis = 0; axis < old.rank(); ++axis) {
        for (const bool grows : {false, true}) {
          Entrant other = vary(from, [&](const plan::Plan& plan, plan::Stage& stage) {
            Shape extents = has_blocks ? old.task : old.tile;
            extents[axis] = grows ? 2 * extents[axis] : ceil_div(extents[axis], 2);
            if (has_blocks) {
              stage.task[axis] = std::min(extents[axis], stage.tile_counts[axis]);
            } else {
              plan::force_tile(plan, machine_, extents, stage);
            }
          });
          if (other.stage().tile != old.tile || other.stage().task != old.task)
            field.push_back(std::move(other));
        }
      }
    }
  }

  double time(const Entrant& entrant) const {
    return workload_.seconds(*entrant.executable, machine_.threads);
  }

  void heat(std::vector<Entrant>& field, int rounds, std::size_t survivors) const {
    for (Entrant& entrant : field) entrant.seconds = INFINITY;
    for (int round = 0; round < rounds; ++round) {
      for (Entrant& entrant : field) entrant.seconds = std::min(entrant.seconds, time(entrant));
    }
    std::ranges::sort(field, {}, &Entrant::seconds);
    field.resize(std::min(field.size(), survivors));
  }

  const cpu::Kernels& kernels_ = cpu::best_kernels();
  plan::Machine machine_ = cpu::machine_for(kernels_, thread_count(0));
  Workload workload_;
};

void report(const char* kind, const std::vector<Layer>& layers) {
  int close = 0;
  double worst = 0;
  for (const Layer& layer : layers) {
    std::printf("%s\n", layer.name().c_str());
    const double ratio = Race(layer).run();
    close += ratio <= 1.1 ? 1 : 0;
    worst = std::max(worst, ratio);
  }
  std::printf("%s layers: %d of %d within 10%% of the best; the worst takes %.2f times as long\n",
              kind, close, length(layers), worst);
}

}  // namespace
}  // namespace tailfuse::bench

int main() try {
  using namespace tailfuse::bench;
  report("fitted", fitted_layers());
  report("unseen", unseen_layers(60));
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
