// Times the planner's choice against forced ones: every method, and other tiles for the best.
#include <cstdio>

#include "base/parallel.h"
#include "layers.h"
#include "workload.h"

namespace tailfuse::bench {
namespace {

struct Entrant {
  std::shared_ptr<const cpu::Executable> executable;
  double seconds = INFINITY;

  std::string name() const {
    const cpu::Stage& stage = executable->plan().stages[0];
    return concat(stage.method().describe(stage), ", tile ", stage.tile);
  }
};

class Race {
 public:
  explicit Race(const Layer& layer)
      : planned_(schedule_for(layer.text(), cpu::machine_for(kernels_, thread_count(0)))),
        workload_(planned_.graph) {}

  // Returns the planner's time over the best.
  double run() {
    const Entrant chosen = enter(planned_);
    std::vector<Entrant> field = {chosen};
    for (const cpu::Schedule& plan : with_each_method(planned_)) field.push_back(enter(plan));
    heat(field, 2, 8);
    heat(field, 5, 3);
    for (const Entrant& from : std::vector(field)) {
      for (const cpu::Schedule& plan : with_other_tiles(from.executable->plan()))
        field.push_back(enter(plan));
    }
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
  Entrant enter(cpu::Schedule plan) const {
    return {std::make_shared<cpu::Executable>(std::move(plan), kernels_)};
  }

  double time(const Entrant& entrant) const { return workload_.seconds(*entrant.executable); }

  void heat(std::vector<Entrant>& field, int rounds, std::size_t survivors) const {
    for (Entrant& entrant : field) entrant.seconds = INFINITY;
    for (int round = 0; round < rounds; ++round) {
      for (Entrant& entrant : field) entrant.seconds = std::min(entrant.seconds, time(entrant));
    }
    std::ranges::sort(field, {}, &Entrant::seconds);
    field.resize(std::min(field.size(), survivors));
  }

  const cpu::Kernels& kernels_ = cpu::best_kernels();
  cpu::Schedule planned_;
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
  report("typical", typical_layers());
  report("unseen", unseen_layers());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
