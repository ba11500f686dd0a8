// The engine's part in fit_costs.py.
//
// `measure` times layers under many methods and tiles, and prints a table. Its first line is the
// machine, and each layer's line is followed by those of its timings. Fields end in tabs.
// `predict TABLE` reads lines of coefficients, and answers each with the model's cycles for every
// timing of the table. They are NaN where the engine no longer has that schedule.
#include <bit>
#include <fstream>
#include <iostream>
#include <iterator>
#include <list>
#include <sstream>

#include "base/parallel.h"
#include "cpu/cost/model.h"
#include "layers.h"
#include "workload.h"

namespace tailfuse::bench {
namespace {

constexpr std::size_t kMethodsEach = 4;
constexpr std::size_t kTilesEach = 2;
constexpr int kRounds = 7;

template <class T>
std::vector<T> some_of(const std::vector<T>& all, std::size_t count, std::minstd_rand& engine) {
  std::vector<T> some;
  std::ranges::sample(all, std::back_inserter(some), static_cast<Index>(count), engine);
  return some;
}

// The planner's choice, the direct method, and a few others that are not hopeless.
std::list<cpu::Executable> field_for(const cpu::Schedule& planned, std::minstd_rand& engine) {
  std::vector<cpu::Schedule> methods = with_each_method(planned);
  std::vector<cpu::Schedule> picked = {planned, methods[0]};
  std::erase_if(methods, [&](const cpu::Schedule& each) {
    return each.stages[0].cycles > 1.5 * planned.stages[0].cycles;
  });
  std::ranges::copy(some_of(methods, kMethodsEach, engine), std::back_inserter(picked));
  std::list<cpu::Executable> field;
  const auto enter = [&](const cpu::Schedule& plan) {
    const cpu::Stage& stage = plan.stages[0];
    const auto is_same = [&](const cpu::Executable& entered) {
      const cpu::Stage& other = entered.plan().stages[0];
      return other.tile == stage.tile &&
             other.method().describe(other) == stage.method().describe(stage);
    };
    if (std::ranges::none_of(field, is_same)) field.emplace_back(plan, cpu::best_kernels());
  };
  for (const cpu::Schedule& plan : picked) {
    enter(plan);
    for (const cpu::Schedule& other : some_of(with_other_tiles(plan), kTilesEach, engine))
      enter(other);
  }
  return field;
}

void measure(const Layer& layer, const char* role, const cpu::Machine& machine, double clock) {
  const cpu::Schedule planned = schedule_for(layer.text(), machine);
  if (planned.stages.size() > 1) return;
  std::minstd_rand engine(1);
  const std::list<cpu::Executable> field = field_for(planned, engine);
  const Workload workload(planned.graph);
  std::vector<double> seconds(field.size(), INFINITY);
  for (int round = 0; round < kRounds; ++round) {
    auto least = seconds.begin();
    for (const cpu::Executable& each : field) {
      *least = std::min(*least, workload.seconds(each));
      ++least;
    }
  }
  std::string text = layer.text();
  std::ranges::replace(text, '\n', ';');
  std::cout << role << '\t' << text << '\n';
  auto least = seconds.begin();
  for (const cpu::Executable& each : field) {
    const cpu::Stage& stage = each.plan().stages[0];
    if (const double cycles = *least++ * clock; std::isfinite(cycles)) {
      std::cout << std::llround(cycles) << '\t' << stage.method().describe(stage) << '\t'
                << join(Shape(stage.tile), " ") << '\t' << join(Shape(stage.task), " ") << '\n';
    }
  }
}

void measure_all() {
  const cpu::Kernels& kernels = cpu::best_kernels();
  const cpu::Machine machine = cpu::machine_for(kernels, usable_cores());
  const double clock =
      cpu::measure_peak(kernels, machine.cores) / (4.0 * kernels.vector_width * machine.cores);
  std::cout << join(Shape{machine.l1_bytes, machine.l2_bytes, machine.vector_width,
                          machine.panel_slabs, machine.accumulators, machine.cores,
                          machine.adds_apart ? 1 : 0, machine.has_wide_units ? 1 : 0},
                    " ")
            << '\n';
  for (const Layer& layer : fitted_layers()) measure(layer, "fitted", machine, clock);
  for (const Layer& layer : unseen_layers()) measure(layer, "unseen", machine, clock);
}

Shape numbers_in(const std::string& text) {
  std::istringstream stream(text);
  return {std::istream_iterator<Index>(stream), {}};
}

struct Timed {
  const cpu::Schedule* plan;
  std::optional<cpu::Stage> stage{};
};

Timed restore(const cpu::Schedule& plan, const std::string& line) {
  std::array<std::string, 3> fields;  // The method, the tile and the task.
  std::istringstream stream(line);
  for (std::string& field : fields) std::getline(stream, field, '\t');
  if (plan.stages.size() > 1) return {&plan};
  cpu::Stage stage = plan.stages[0];
  for (const cpu::Offer& offer : offers(plan, stage, plan.policy)) {
    for (const auto& method : offer.methods) {
      adopt(plan, method, stage);
      set_tile(plan.graph, numbers_in(fields[1]), stage);
      stage.task = numbers_in(fields[2]);
      if (method->describe(stage) == fields[0]) return {&plan, stage};
    }
  }
  return {&plan};
}

void predict(const char* path) {
  std::ifstream table(path);
  cpu::Machine machine;
  table >> machine.l1_bytes >> machine.l2_bytes >> machine.vector_width >> machine.panel_slabs >>
      machine.accumulators >> machine.cores >> machine.adds_apart >> machine.has_wide_units >>
      std::ws;
  require(table.good(), path, " is no table of timings");
  std::list<cpu::Schedule> plans;
  std::vector<Timed> timings;
  for (std::string first, rest; std::getline(table, first, '\t') && std::getline(table, rest);) {
    if (first == "fitted" || first == "unseen") {
      std::ranges::replace(rest, ';', '\n');
      plans.push_back(schedule_for(rest, machine.with_all_cores()));
    } else {
      timings.push_back(restore(plans.back(), rest));
    }
  }

  std::cout.precision(17);
  std::array<double, sizeof(cpu::Coefficients) / sizeof(double)> values{};
  while (std::ranges::all_of(values, [](double& value) { return !(std::cin >> value).fail(); })) {
    const auto costs = std::bit_cast<cpu::Coefficients>(values);
    for (const auto& [plan, stage] : timings) {
      cpu::Machine trial = plan->machine;
      trial.costs = &costs;
      cpu::Extents task{};
      if (stage) std::ranges::copy(stage->task, task.begin());
      std::cout << (stage ? cpu::CostModel(*plan, *stage, trial).estimate(*stage, task).cycles
                          : NAN)
                << ' ';
    }
    std::cout << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace tailfuse::bench

int main(int count, char** arguments) try {
  const std::string_view command = count > 1 ? arguments[1] : "";
  if (command == "measure" && count == 2) {
    tailfuse::bench::measure_all();
  } else if (command == "predict" && count == 3) {
    tailfuse::bench::predict(arguments[2]);
  } else {
    tailfuse::fail("usage: tailfuse_costs measure | predict TABLE");
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
