// Runs graphs on every set of kernels and compares them with the reference.
#pragma once

#include <functional>
#include <limits>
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
    require(low <= high, "there is nothing to draw from");
    return low + static_cast<Index>(engine_() % (high - low + 1));
  }
  Index any_bits() { return static_cast<Index>(engine_()); }
  bool one_in(Index n) { return between(1, n) == 1; }
  double signed_unit() { return static_cast<double>(between(-(1 << 23), 1 << 23)) / (1 << 23); }

  template <class T>
  T pick(const std::vector<T>& items) {
    return items[between(0, length(items) - 1)];
  }

 private:
  std::mt19937_64 engine_;
};

// It holds every float64 and every int64.
using Exact = long double;
static_assert(std::numeric_limits<Exact>::digits >= 64);
using Expected = std::vector<std::vector<Exact>>;  // The elements of each output.

// A tensor that owns its memory. What lies between its elements holds a canary.
class Array {
 public:
  Array(Shape shape, Shape strides, Dtype dtype = Dtype::float32);
  explicit Array(const Shape& shape) : Array(shape, dense_strides(shape)) {}

  Index size() const { return element_count(shape_); }
  Dtype dtype() const { return dtype_; }
  bool is_float() const { return dtype_ == Dtype::float32; }
  bool gaps_are_untouched() const;

  // These are for floats.
  float& operator[](Index position) { return floats_[offset(position)]; }
  float operator[](Index position) const { return floats_[offset(position)]; }
  Input input() const { return {floats_.data() + origin_, shape_, strides_}; }
  Output output() { return {floats_.data() + origin_, shape_, strides_}; }
  std::vector<float> values() const;

  // These are for any type.
  Exact get(Index position) const;
  void set(Index position, Exact value);
  TypedInput typed_input() const;
  TypedOutput typed_output();
  // As error_ratio, but an integer must be equal. A float of 16 bits has no error if it is the
  // rounding of a value within the tolerance.
  double error_at(Index position, Exact expected) const;

 private:
  Index offset(Index position) const;

  Shape shape_;
  Shape strides_;
  Dtype dtype_;
  Index origin_ = 0;
  std::vector<float> floats_;
  std::vector<std::uint8_t> bytes_;  // Of any other type.
};

using Arrays = std::vector<Array>;

enum class Layout : std::uint8_t { row_major, channels_last, scattered };

// Forces most rewrites on, so that they apply at small sizes, and the others off.
std::map<std::string, bool> random_rewrites(Random& random);

// Signed values, with params scaled so that sums stay near 1. Integers lie in the range of their
// source's draw. Without one they are small, or else anywhere and often at their type's limits.
Arrays random_inputs(const ir::Graph& graph, Random& random, Layout layout = Layout::row_major);
// With a canary in each element.
Arrays blank_outputs(const ir::Graph& graph, Random& random, Layout layout = Layout::row_major);
std::vector<TypedInput> views(const Arrays& arrays);
std::vector<TypedOutput> targets(Arrays& arrays);
Expected reference_outputs(const ir::Graph& graph, const Arrays& inputs);

// |error| / (1e-4 + 1e-4 |expected|), or infinity where NaN or Inf differ.
double error_ratio(Exact got, Exact expected);

// Fails the test unless the outputs are within the tolerance, with nothing written between them.
void expect_close(const Arrays& got, const Expected& expected);
void expect_same_bits(const Arrays& got, const Arrays& expected);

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
  using Judge = std::function<void(const Arrays&, const Expected&)>;

  const cpu::Kernels* kernels = &cpu::best_kernels();
  Layout layout = Layout::row_major;  // Of the outputs.
  std::map<std::string, bool> rewrites{};
  bool frozen = false;
  // With one, the cache sizes, methods, tiles and depth steps are random, so that small graphs
  // get many tiles, open reductions and short last steps.
  Random* upset = nullptr;
  Outcome* outcome = nullptr;
  std::string precision = "fp32";
  const cpu::Bfloat16Unit* unit = nullptr;  // In place of any that the processor has.
  Judge judge = expect_close;
  cpu::Training training{};
};

cpu::Schedule plan_for(const std::string& text, const cpu::Machine& machine = {},
                       const cpu::Policy& policy = {});
// Of a graph that has been rewritten.
cpu::Schedule plan_for(const ir::Graph& graph, const cpu::Machine& machine = {},
                       const cpu::Policy& policy = {});

// Runs the graph as a Program, and fails the test unless the outputs match `expected`.
void expect_outputs(const ir::Graph& graph, const Arrays& inputs, const Expected& expected,
                    const Trial& trial);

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
