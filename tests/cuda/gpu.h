// Runs graphs through the public API on the emulated GPU, and compares them with the reference.
#pragma once

#include <cuda.h>
#include <gtest/gtest.h>

#include "api/cuda_tooling.h"
#include "cuda/blueprint.h"
#include "cuda/emulator/controls.h"
#include "cuda/emulator/image.h"
#include "support/harness.h"

namespace tailfuse::testing {

using emulator::controls;

// Which GPU and precision.
struct Mode {
  int capability = 90;
  bool tf32 = false;
};

inline const std::vector<Mode> kModes = {{90, false}, {90, true}, {80, false}, {80, true}};
std::ostream& operator<<(std::ostream& out, const Mode& mode);

// An H100 or an A100.
tooling::CudaDevice device_for(const Mode& mode);
// A built-in problem's text.
std::string problem_text(const std::string& number);
cuda::Blueprint blueprint_of(const Program& program, const Graph& graph,
                             const tooling::CudaDevice& device);

// While it lives, the arrays pass for device memory, each with exact bounds.
class OnDevice {
 public:
  OnDevice(const Arrays& input_arrays, Arrays& output_arrays);
  OnDevice(const OnDevice&) = delete;
  OnDevice& operator=(const OnDevice&) = delete;
  ~OnDevice();

  std::vector<TypedInput> inputs;
  std::vector<TypedOutput> outputs;

 private:
  void adopt(const TypedInput& tensor);

  std::vector<void*> adopted_;
};

// Each test has a context and a kernel cache of its own, so it compiles and checks afresh.
class Gpu : public ::testing::Test {
 protected:
  Gpu();
  ~Gpu() override;

  // Sums are not taken again unless a test asks for it, as that could hide a broken pipeline.
  static void allow_recomputing() { controls().may_recompute = true; }
  void use(const Mode& mode);
  void forget_kernels();

  // Through the public API, with any warning counted as a failure.
  Arrays run_on_gpu(const Program& program, const Graph& graph, const Arrays& inputs,
                    Layout layout = Layout::row_major);

  // Runs in both orders of warps. Under tf32, contractions must take their operands from sources.
  // `edit` may change the random inputs. Returns the plan's description.
  std::string expect_matches(const std::string& text,
                             const std::function<void(Arrays&)>& edit = {});
  std::string expect_matches(const Graph& graph, const Arrays& inputs);
  std::string expect_matches(const Graph& graph, const Arrays& inputs, const Expected& expected);

  int launches(const char* entry) const { return tailfuse_emulator_launches(entry); }

  Options options;
  tooling::CudaTuning tuning{.falls_back = false};
  Layout layout = Layout::row_major;
  bool may_go_unchecked = false;  // A stage may warn that it is too deep for its own first check.
  CUcontext context = nullptr;
  std::optional<emulator::TemporaryFolder> cache;
};

inline bool mentions(const std::string& text, const std::string& part) {
  return text.find(part) != std::string::npos;
}

// With the operands of contractions rounded as the options say.
Arrays rounded_inputs(const ir::Graph& graph, Arrays inputs, const Options& options);

}  // namespace tailfuse::testing
