#include "budget/gains.h"

#include <cmath>
#include <numeric>

namespace tailfuse::budget {
namespace {

double mean_of(std::span<const double> values) {
  return std::reduce(values.begin(), values.end()) / static_cast<double>(values.size());
}

// The square of a slope.
double squared(double size, const Factor& factor) {
  return factor.power == 1 ? size * size : std::pow(size, 2 * factor.power);
}

}  // namespace

Gains::Gains(const ir::Graph& graph, const Paths& paths, const Readings& readings)
    : graph_(graph), paths_(paths), readings_(readings), gains_(graph.size()) {
  for (const Id id : paths.outputs)
    gains_[id][1] = {.squares = std::vector<double>(paths.channels[id], 1), .shows = true};
  const auto is_unread = [&](const Factor& factor) { return readings.sizes[factor.gauge].empty(); };
  for (auto link = paths.links.begin(); link != paths.links.end(); ++link) {
    if (std::ranges::any_of(link->factors, is_unread) ||
        (link->weighted && !readings.weights[link->user])) {
      complete_ = false;
      continue;
    }
    const bool is_needed_again = graph[link->user].kind() == Kind::contraction ||
                                 (link + 1 != paths.links.end() && link[1].user == link->user);
    for (Gain& gain : gains_[link->user]) {
      if (!gain.squares.empty()) follow(*link, is_needed_again ? gain : std::move(gain));
    }
  }
}

double Gains::variance(Id contraction, std::span<const double> variances) const {
  double total = 0;
  for (const Gain& gain : gains_[contraction]) {
    std::vector<double> squares = gain.squares;
    for (int c = 0; c < length(squares) && !variances.empty(); ++c) squares[c] *= variances[c];
    if (!squares.empty()) total += combine(gain, squares) * gain.excess;
  }
  return total;
}

void Gains::follow(const Link& link, Gain gain) {
  double slope = gain.shows ? link.steepest : link.typical;
  gain.excess = std::max(gain.excess, (link.steepest / slope) * (link.steepest / slope));
  if (link.shut && !gain.shows) slope = gate_slope(link, gain);
  if (slope != 1) {
    for (double& square : gain.squares) square *= slope * slope;
  }
  for (const Factor& factor : link.factors) apply(factor, readings_.sizes[factor.gauge], gain);
  if (link.weighted)
    apply(*readings_.weights[link.user], graph_[link.user].attributes.groups, gain);
  if (paths_.exposures[link.operand] == Exposure::averaged) gain.excess = 1;
  gain = in_operand(link, paths_.channels[link.operand], std::move(gain));
  Gain& sum = gains_[link.operand][gain.shows ? 1 : 0];
  add(sum, std::move(gain));
}

// NaN, from a slope of 0 times one without bound, stays NaN.
double Gains::combine(const Gain& gain, std::span<const double> squares) {
  const double mean = mean_of(squares);
  return gain.shows && !std::isnan(mean) ? std::ranges::max(squares) : mean;
}

// Trained networks have gates that are mostly shut, and weights that make up for it. So until a
// gate has been read, it is taken to be shut as far as that would explain a large gain.
double Gains::gate_slope(const Link& link, const Gain& gain) {
  constexpr double kLeastOpen = 1.0 / 16;
  constexpr double kUsualSquare = 1.0 / 16;
  double open = readings_.open[link.user];
  if (open == Readings::kUnread) {
    complete_ = false;
    open = std::min<double>(Readings::kHalf, kUsualSquare / mean_of(gain.squares));
  }
  const double shut = link.shut.value();
  open = std::max(open, kLeastOpen);
  return link.typical * std::sqrt(2 * (open + (1 - open) * shut * shut) / (1 + shut * shut));
}

void Gains::apply(const Factor& factor, const Sizes& sizes, Gain& gain) {
  const auto steepest = [&](Index channel) {
    return squared(factor.power > 0 ? sizes.most(channel) : sizes.least(channel), factor);
  };
  // The samples tell what share of its channel's largest square a slope typically has.
  double shares = 0;
  double count = 0;
  for (const auto [channel, size] : sizes.samples) {
    const double share = squared(size, factor) / steepest(channel);
    if (size < 0 || !(share <= 1)) continue;
    shares += share;
    ++count;
  }
  // One more, for the steepest itself, which the samples may all have missed.
  const double typical = factor.leaks ? 1 : (shares + 1) / (count + 1);
  gain.excess = std::max(gain.excess, factor.leaks && !gain.shows ? 2 : 1 / typical);
  const auto scale = [&](Index channel) {
    const double square = typical * steepest(channel);
    return !factor.leaks ? square : gain.shows ? std::max(square, 1.0) : (square + 1) / 2;
  };
  const double first = scale(0);
  for (int c = 0; c < length(gain.squares); ++c)
    gain.squares[c] *= sizes.channels() > 1 ? scale(c) : first;
}

// Within a group, each weight is taken to be as large as its row and its column suggest.
void Gains::apply(const WeightSquares& weights, Index groups, Gain& gain) {
  for (int c = 0; c < length(gain.squares); ++c) gain.squares[c] *= weights.outputs[c];
  const std::size_t outputs = weights.outputs.size() / groups;
  const std::size_t inputs = weights.inputs.size() / groups;
  std::vector<double> squares = weights.inputs;
  for (Index group = 0; group < groups; ++group) {
    const std::span own = std::span(squares).subspan(group * inputs, inputs);
    const double mean = mean_of(own);
    const double passed = combine(gain, std::span(gain.squares).subspan(group * outputs, outputs));
    const double scale = mean == 0 ? 0 : passed / mean;
    for (double& square : own) square *= scale;
  }
  gain.squares = std::move(squares);
}

Gains::Gain Gains::in_operand(const Link& link, Index channels, Gain gain) {
  const auto [count, from, to, step] = link.channels;
  const Index own = length(gain.squares);
  if (count == 0) {
    gain.squares.assign(channels, combine(gain, gain.squares));
  } else if (count != own || count != channels || step != 1) {
    // A mean over more channels, or over fewer, must still come to the same.
    const double scale = gain.shows ? 1 : static_cast<double>(channels) / static_cast<double>(own);
    std::vector<double> squares(channels);
    for (Index c = 0; c < count; ++c) squares[to + c * step] += scale * gain.squares[from + c];
    gain.squares = std::move(squares);
  }
  gain.shows = gain.shows && !link.mixes;
  return gain;
}

void Gains::add(Gain& sum, Gain more) {
  if (sum.squares.empty()) {
    sum = std::move(more);
    return;
  }
  const double before = mean_of(sum.squares);
  const double added = mean_of(more.squares);
  if (before + added > 0 && std::isfinite(before + added))
    sum.excess = (before * sum.excess + added * more.excess) / (before + added);
  for (int c = 0; c < length(sum.squares); ++c) sum.squares[c] += more.squares[c];
}

}  // namespace tailfuse::budget
