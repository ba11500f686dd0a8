// The five headline problems, in both precisions and on both cores.
#include <regex>

#include "api/access.h"
#include "api/tooling.h"
#include "cuda/check.h"
#include "cuda/gpu.h"
#include "cuda/jit/loaded_module.h"

namespace tailfuse::testing {
namespace {

struct Problem {
  const char* number;
  const char* few_rows;  // A smaller input, with the real channels and row width.
  const char* features;  // And for a linear layer, fewer of these.
};

const std::vector<Problem> kProblems = {{"3", "[1, 32, 2, 3, 32]", nullptr},
                                        {"5", "[1, 64, 2, 256]", nullptr},
                                        {"82", "[2, 8, 11, 256]", nullptr},
                                        {"94", "[5, 8192]", "288"},
                                        {"100", "[1, 64, 2, 2, 48]", nullptr}};

std::ostream& operator<<(std::ostream& out, const Problem& problem) {
  return out << problem.number;
}

class Headline : public Gpu, public ::testing::WithParamInterface<std::tuple<Problem, Mode>> {
 protected:
  Headline() { use(std::get<Mode>(GetParam())); }

  const Problem& problem = std::get<Problem>(GetParam());
};

TEST_P(Headline, EveryElementOfAFewRowsMatches) {
  std::string text =
      std::regex_replace(problem_text(problem.number), std::regex(R"(input f32\[[^\]]*\])"),
                         concat("input f32", problem.few_rows));
  if (problem.features != nullptr) {
    text = std::regex_replace(text, std::regex(R"(param f32\[8192)"),
                              concat("param f32[", problem.features));
    text = std::regex_replace(text, std::regex("groups=256"), "groups=9");
  }
  const std::string plan = expect_matches(text);
  EXPECT_TRUE(mentions(plan, controls().capability == 90 ? "wgmma" : "mma.sync")) << plan;
}

// Narrows the launches of a stage to blocks that hold its first and its last tiles. A wider grid
// leaves each block only a few.
void excerpt_first_and_last(const cuda::Tiling& tiling) {
  const Index per_block = Index{3} * tiling.pipe.consumers;  // So few that none is drawn.
  const int phases = length(tiling.work);
  const auto count = static_cast<int>(
      std::max(tiling.blocks / tiling.channel_blocks, phases * ceil_div(tiling.tiles, per_block)));
  emulator::Excerpt excerpt{.blocks = static_cast<int>(count * tiling.channel_blocks)};
  const int round = tiling.draws ? tiling.pipe.consumers : 1;
  for (int phase = 0; phase < phases; ++phase) {
    const int first = tiling.first_block(count, phase);
    const int own = tiling.first_block(count, phase + 1) - first;
    for (const Index block : {Index{0}, (tiling.tiles - 1) / round % own}) {
      for (Index i = 0; i < tiling.channel_blocks; ++i)
        excerpt.chosen.push_back(static_cast<int>((first + block) * tiling.channel_blocks + i));
    }
  }
  controls().excerpts["tailfuse_convolution"] = controls().excerpts["tailfuse_linear"] = excerpt;
}

// The very kernels that the real GPU gets, at offsets past 2^31 bytes.
TEST_P(Headline, FirstAndLastTilesOfTheFullShapeMatch) {
  constexpr Index kFilled = Index{1} << 22;  // Floats at each end of a source. The rest stays 0.
  constexpr Index kCompared = 6;
  const tooling::CudaDevice device = device_for(std::get<Mode>(GetParam()));
  controls().multiprocessors = device.multiprocessors;
  const Graph graph = Graph::parse(problem_text(problem.number));
  const Program program = tooling::compile(graph, options, tuning);
  const cuda::Blueprint blueprint = blueprint_of(program, graph, device);
  ASSERT_EQ(blueprint.modules().size(), 1);  // The whole tail is in the contraction's stage.
  excerpt_first_and_last(blueprint.variants[0].schedule.kernels.back().tiling.value());
  // The first-use check would find the tiles that were left out.
  for (cuda::LoadedModule* module : cuda::LoadedModule::get(cuda::Context(0), blueprint.modules()))
    module->trusted = true;

  Random random(3);
  std::vector<tooling::CudaBuffer> buffers;
  const auto allocate = [&](const Shape& shape) {
    return static_cast<float*>(buffers.emplace_back(0, 4 * element_count(shape), nullptr).data());
  };
  std::vector<Input> inputs;
  const auto for_filled = [&](const Input& input, const auto& visit) {
    const Index size = element_count(input.shape);
    for (Index i = 0; i < size; i = i + 1 == kFilled ? std::max(i + 1, size - kFilled) : i + 1)
      visit(const_cast<float&>(input.data[i]));
  };
  for (const Port& port : graph.inputs()) {
    const Index size = element_count(port.shape);
    const double scale = port.name == "w" ? 2 / std::sqrt(size / port.shape[0]) : 1;
    float* const data = allocate(port.shape);
    if (size <= Index{16} << 20) std::fill_n(data, size, 0.0f);
    for_filled(inputs.emplace_back(Input{data, port.shape}),
               [&](float& x) { x = static_cast<float>(scale * random.signed_unit()); });
  }
  const Shape shape = graph.outputs()[0].shape;
  float* const result = allocate(shape);
  program.run(inputs, {{result, shape}}, {.cuda = CudaOptions{}});
  ASSERT_EQ(cuStreamSynchronize(nullptr), CUDA_SUCCESS) << controls().fault;

  for (int i = 0; i < 2 && options.precision == "tf32"; ++i)
    for_filled(inputs[i], [](float& x) { x = cuda::round_operand(x, cuda::Rounding::even); });
  // The start of each channel of the first sample, and the end of each of the last.
  const Index size = element_count(shape);
  const Index channels = shape.size() > 2 ? shape[1] : 3;
  const Index channel_size = shape.size() > 2 ? size / shape[0] / channels : shape[1];
  Shape positions;
  for (Index i = 0; i < channels * kCompared; ++i) {
    positions.push_back(i / kCompared * channel_size + i % kCompared);
    positions.push_back(size - 1 - positions.back());
  }
  const std::vector<double> expected = tooling::reference(graph, typed(inputs), 0, positions);
  for (int i = 0; i < length(positions); ++i) {
    ASSERT_LE(error_ratio(result[positions[i]], expected[i]), 1)
        << result[positions[i]] << " for " << expected[i] << " at " << positions[i];
  }
}

INSTANTIATE_TEST_SUITE_P(Five, Headline,
                         ::testing::Combine(::testing::ValuesIn(kProblems),
                                            ::testing::ValuesIn(kModes)));

}  // namespace
}  // namespace tailfuse::testing
