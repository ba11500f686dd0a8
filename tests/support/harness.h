// Runs graphs on every set of kernels and compares them with the reference.
#pragma once

#include <functional>
#include <random>
#include <string>

#include "cpu/dispatch.h"
#include "cpu/schedule/schedule.h"
#include "tailfuse/tailfuse.h"

namespace tailfuse::testing {

class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  Index between(Index low, Index high) {
    return low + static_cast<Index>(engine_() % (high - low + 1));
  }
  bool one_in(Index n) { return between(1, n) == 1; }
  double signed_unit() { return static_cast<double>(between(-(1 << 23), 1 << 23)) / (1 << 23); }

  template <class T>
  T pick(const std::vector<T>& items) {
    return items[between(0, length(items) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

// A tensor that owns its memory. What lies between its elements holds a canary.
class Array {
 public:
  Array(Shape shape, Shape strides);
  explicit Array(const Shape& shape) : Array(shape, dense_strides(shape)) {}

  Index size() const { return element_count(shape_); }
  float& operator[](Index position) { return memory_[offset(position)]; }
  float operator[](Index position) const { return memory_[offset(position)]; }
  Input input() const { return {memory_.data() + origin_, shape_, strides_}; }
  Output output() { return {memory_.data() + origin_, shape_, strides_}; }
  std::vector<float> values() const;
  bool gaps_are_untouched() const;

 private:
  Index offset(Index position) const;

  Shape shape_;
  Shape strides_;
  Index origin_ = 0;
  std::vector<float> memory_;
};

using Arrays = std::vector<Array>;

enum class Layout : std::uint8_t { row_major, channels_last, scattered };

// Forces most rewrites on, so that they apply at small sizes, and the others off.
std::map<std::string, bool> random_rewrites(Random& random);

// Signed values, with params scaled so that sums stay near 1.
Arrays random_inputs(const ir::Graph& graph, Random& random, Layout layout = Layout::row_major);
std::vector<std::vector<double>> reference_outputs(const ir::Graph& graph, const Arrays& inputs);

// |error| / (1e-4 + 1e-4 |expected|), or infinity where NaN or Inf differ.
double error_ratio(double got, double expected);

// Whether no float32 program could be held to the tolerance: exact ops with float32 results already
// take half of it, or a relative `noise` on the inputs takes this share.
bool is_ill_conditioned(const ir::Graph& graph, Arrays inputs,
                        const std::vector<std::vector<double>>& expected, Random& random,
                        double noise = 3e-7, double share = 0.1);

// Those of this CPU, and the widest in portable form if the build has them.
std::vector<const cpu::Kernels*> all_kernels();

struct Outcome {
  std::string plan{};
  Index attempts = 0;  // These three sum the reports of all plans that ran.
  Index steps_down = 0;
  Index screened_out = 0;
  double error = 0;  // The largest error_ratio.

  // How often some work was taken from the planned method.
  Index retreats() const { return steps_down + screened_out; }
};

struct Trial {
  const cpu::Kernels* kernels = &cpu::best_kernels();
  Layout layout = Layout::row_major;  // Of the outputs.
  std::map<std::string, bool> rewrites{};
  bool frozen = false;
  // With one, the cache sizes, methods, tiles and depth steps are random, so that small graphs
  // get many tiles, open reductions and short last steps.
  Random* upset = nullptr;
  Outcome* outcome = nullptr;
};

cpu::Schedule plan_for(const std::string& text, const cpu::Machine& machine = {},
                       const cpu::Policy& policy = {});

// Runs the graph as a Program, and fails the test unless the outputs match `expected`.
void expect_outputs(const ir::Graph& graph, const Arrays& inputs,
                    const std::vector<std::vector<double>>& expected, const Trial& trial);

// On all kernels and layouts, with the planner's tiles and with random ones. `edit` may change the
// random inputs.
void expect_matches_reference(const std::string& text,
                              const std::function<void(Arrays&)>& edit = {},
                              const std::map<std::string, bool>& rewrites = {});

// Through the public API.
Arrays run(const Program& program, const Graph& graph, const Arrays& inputs,
           const RunOptions& options = {});

// The message of the Error that `action` throws, or "no error".
std::string error_of(const std::function<void()>& action);

// A number from the environment, by which long runs ask for more than the default.
Index from_environment(const char* name, Index otherwise);

}  // namespace tailfuse::testing
