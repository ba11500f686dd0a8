// By how much the outputs magnify an error in each value, given the sizes that one call has met.
#pragma once

#include <array>
#include <memory>
#include <span>

#include "budget/paths.h"

namespace tailfuse::budget {

// The magnitudes that a gauge has read. With no channels, it has not been read yet.
struct Sizes {
  struct Sample {
    Index channel = 0;
    float size = -1;  // Negative where the element was not computed.
  };

  bool empty() const { return bounds.empty(); }
  int channels() const { return length(bounds) / 2; }
  float least(Index channel) const { return bounds[channel]; }
  float most(Index channel) const { return bounds[channels() + channel]; }

  std::vector<float> bounds{};
  std::vector<Sample> samples{};
};

// The sums of a contraction's squared weights, for each of its output and input channels.
struct WeightSquares {
  std::vector<double> outputs{};
  std::vector<double> inputs{};
};

struct Readings {
  static constexpr float kHalf = 0.5f;  // For a gate that cannot be read.
  static constexpr float kUnread = -1;  // For one that is yet to be.

  std::vector<Sizes> sizes{};                                   // For each gauge.
  std::vector<std::shared_ptr<const WeightSquares>> weights{};  // For each node.
  // For each node that is a gate, the share of its results that are positive.
  std::vector<float> open{};
};

class Gains {
 public:
  // A path counts for nothing if it passes a gauge or weights that have not been read.
  Gains(const ir::Graph& graph, const Paths& paths, const Readings& readings);

  bool are_complete() const { return complete_; }

  // The variance of the error in the worst output, if the channels of this contraction have errors
  // with these variances. If there are none, each is 1.
  double variance(Id contraction, std::span<const double> variances = {}) const;

 private:
  struct Gain {
    std::vector<double> squares{};  // For each channel, with typical slopes.
    // Steep places rarely lie one behind the other, so a path counts only its steepest.
    double excess = 1;
    // Whether each output depends on one channel alone, and not on a sum of them all.
    bool shows = false;
  };

  void follow(const Link& link, Gain gain);
  double gate_slope(const Link& link, const Gain& gain);
  static double combine(const Gain& gain, std::span<const double> squares);
  static void apply(const Factor& factor, const Sizes& sizes, Gain& gain);
  static void apply(const WeightSquares& weights, Index groups, Gain& gain);
  static Gain in_operand(const Link& link, Index channels, Gain gain);
  static void add(Gain& sum, Gain more);

  const ir::Graph& graph_;
  const Paths& paths_;
  const Readings& readings_;
  std::vector<std::array<Gain, 2>> gains_;  // For each node, by `shows`.
  bool complete_ = true;
};

}  // namespace tailfuse::budget
