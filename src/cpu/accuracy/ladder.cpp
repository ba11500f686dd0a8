#include "cpu/accuracy/ladder.h"

#include "cpu/accuracy/meter.h"
#include "cpu/schedule/passes.h"

namespace tailfuse::cpu {
namespace {

// So that sampling takes some 0.3% of the stage.
constexpr double kFlopsPerValueSampled = 1 << 17;
constexpr double kLeastSamples = 4;
constexpr double kMostSamples = 16;
// The screens go by the largest of dozens of positions, and few patches should fail.
constexpr double kEnergyBeyondSamples = 2;
// The screens' sizes bound the worst channel at the worst position. Where errors are summed,
// typical ones count instead, and the bounds exceed those by measured factors.
struct Slack {
  double of_peaks;
  double of_weights;
};

Slack slack_for(budget::Exposure exposure, const Stage& stage) {
  constexpr std::array<Slack, 4> kByExposure = {{{8, 1.4}, {4, 1.4}, {4, 1.25}, {1.4, 1}}};
  return stage.has_blocks() ? Slack{1, 1} : kByExposure[static_cast<std::size_t>(exposure)];
}

// Whether a few positions with values lie among blank ones, along the last axis near this one. In
// such a part of the input, most patches would fail their screen.
bool is_speckled(const TileLayout& layout, Reader& reader, const Shape& shape, Box box) {
  constexpr Index kPositions = 48;
  constexpr Index kLeastBlanksForEach = 5;
  const int last = layout.rank() - 1;
  const Index count = std::min(kPositions, shape[last]);
  const Index first = std::min(box[last].begin, shape[last] - count);
  const Index channels = box[layout.lane_axis()].size();
  box[last] = {first, first + count};
  std::vector<float> values(count * channels);
  reader.read(box, values.data(), layout.packed_positions(box, channels).first);
  Index filled = 0;
  for (Index i = 0; i < count; ++i)
    filled += layout.kernels().energy(&values[i * channels], channels) != 0 ? 1 : 0;
  return filled > 0 && filled * kLeastBlanksForEach < count;
}

}  // namespace

double Ladder::Rung::error_that_counts(budget::Exposure exposure) const {
  const double error = stage.method().error;
  if (exposure > budget::Exposure::blurred) return error;
  return error / std::sqrt(std::sqrt(stage.method().unevenness));
}

Ladder::Rung& Ladder::fastest_within(double relative_error) {
  if (top_.stage.method().error <= relative_error) return top_;
  const std::scoped_lock lock(mutex_);
  if (errors_.empty()) errors_ = lesser_errors(plan_, top_.stage);
  const double most = relative_error > 0 ? *--std::ranges::upper_bound(errors_, relative_error) : 0;
  std::unique_ptr<Lower>& lower = lower_[most];
  if (!lower) lower.reset(new Lower{step_down(plan_, top_.stage, most)});
  return lower->rung;
}

double headroom(budget::Exposure exposure, const Stage& stage) {
  return slack_for(exposure, stage).of_peaks;
}

double InputSample::size_that_counts(budget::Exposure exposure, const Stage& stage,
                                     double peak) const {
  const Slack slack = slack_for(exposure, stage);
  return std::max(peak / slack.of_peaks, std::min(typical, peak) / slack.of_weights);
}

double InputSample::largest_seen() const { return largest / size_of(kEnergyBeyondSamples); }

InputSample sample_input(const ir::Graph& graph, const TileLayout& layout, const Stage& stage,
                         const ContractionOperands& operands) {
  const Node& node = graph[stage.steps[0].node];
  const Shape& shape = graph[node.operands[0]].shape;
  const Index channels = shape[layout.lane_axis()];
  const Index depth = stage.layer().depth;
  const auto count = static_cast<Index>(
      std::clamp(ir::flops(graph, node) / kFlopsPerValueSampled / static_cast<double>(channels),
                 kLeastSamples, kMostSamples));
  if (element_count(shape) == 0) return {};
  Reader reader(layout, operands.input);
  std::vector<float> values(channels);
  EnergyRange inputs;
  double squares = 0;
  bool repeats = false;
  Index speckled = 0;
  std::vector<std::pair<double, Strides>> signatures;
  for (Index i = 0; i < count; ++i) {
    const Strides index = scattered_index(shape, i);
    Box box{};
    for (int axis = 0; axis < layout.rank(); ++axis) box[axis] = {index[axis], index[axis] + 1};
    box[layout.lane_axis()] = {0, channels};
    reader.read(box, values.data(), layout.packed_positions(box, channels).first);
    for (Index first = 0; first < channels; first += depth)
      inputs.add(layout.kernels().energy(&values[first], depth));
    double signature = 0;
    for (Index c = 0; c < channels; ++c) {
      squares += double{values[c]} * values[c];
      signature += values[c] * static_cast<double>(c * c + 1);
    }
    if (signature == 0 && !stage.has_blocks() && is_speckled(layout, reader, shape, box))
      ++speckled;
    repeats = repeats || std::ranges::any_of(signatures, [&](const auto& other) {
                return signature != 0 && other.first == signature && other.second != index;
              });
    signatures.emplace_back(signature, index);
  }
  if (2 * speckled > count || (squares != 0 && !(inputs.most() >= kLeastEnergy)))
    return {.largest = INFINITY};
  const double energy = kEnergyBeyondSamples * inputs.most();

  if (stage.has_blocks()) {
    const Tensor w = operands.packer.weights();
    EnergyRange weights;
    for (Index i = 0; i < static_cast<Index>(kLeastSamples); ++i) {
      const Index row = scattered_index(graph[node.operands[1]].shape, i)[0];
      weights.add(energy_of(layout.kernels(), w.data + row * w.strides->front(), depth));
    }
    return {.largest = size_of(energy * weights.most()), .repeats = repeats};
  }
  const double mean = squares / static_cast<double>(count * channels);
  return {.largest = size_of(energy),
          .typical = size_of(mean * mean * static_cast<double>(depth)),
          .repeats = repeats};
}

}  // namespace tailfuse::cpu
