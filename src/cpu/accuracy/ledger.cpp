#include "cpu/accuracy/ledger.h"

#include <cmath>

namespace tailfuse::cpu {
namespace {

constexpr int kLastAttempt = 2;
// Few layers need much, so each may take this part of what is left, however many follow.
constexpr int kMostSharers = 4;
constexpr double kMostShareOfFolds = 0.5;
// Gains move a little from one attempt to the next.
constexpr double kShareOfSecondAttempt = 0.8;

}  // namespace

Ledger::Ledger(const ir::Graph& graph, const Accounts& accounts)
    : graph_(graph), accounts_(accounts), layers_left_(accounts.fast_layers) {
  if (accounts.empty()) return;
  readings_.sizes.resize(accounts.meters.size());
  readings_.weights.resize(graph.size());
  readings_.open.assign(graph.size(), budget::Readings::kHalf);
  for (const Accounts::Round& round : accounts.rounds) {
    for (const Accounts::Gate& gate : round.gates)
      readings_.open[gate.node] = budget::Readings::kUnread;
  }
}

// PyTorch rounds the result of a layer of 16 bits, which is as large an error as that at a size
// of 1.
double Ledger::most_deviation(Id contraction) const {
  const Node& node = graph_[contraction];
  const Dtype precision = node.folding.growth > 0 ? node.folding.precision : node.precision;
  const double tolerance = precision == Dtype::bfloat16  ? 0x1p-8
                           : precision == Dtype::float16 ? 0x1p-11
                                                         : 1e-4;
  return tolerance / accounts_.deviations;
}

double Ledger::allowance(Id contraction, std::span<const double> variances) {
  if (!gains_) gains_.emplace(graph_, accounts_.paths, readings_);
  const double share = std::max(share_left_, 0.0) / std::min(layers_left_--, kMostSharers);
  const double allowed =
      most_deviation(contraction) * std::sqrt(share / gains_->variance(contraction, variances));
  return allowed > 0 ? allowed : 0;  // Not NaN.
}

void Ledger::expect_little() {
  if (!std::ranges::count(readings_.open, budget::Readings::kUnread)) return;
  std::ranges::replace(readings_.open, budget::Readings::kUnread, budget::Readings::kHalf);
  gains_.emplace(graph_, accounts_.paths, readings_);
  has_guessed_ = true;
  const bool is_young = 3 * layers_left_ >= 2 * accounts_.fast_layers;
  is_lost_ = is_young && !(share_spent() <= 1);
}

void Ledger::start_over() { reopen(1); }

void Ledger::reopen(double share) {
  entries_.clear();
  layers_left_ = accounts_.fast_layers;
  share_left_ = share;
  is_lost_ = false;
  std::ranges::fill(readings_.sizes, budget::Sizes{});
}

// The worst places of different layers seldom coincide, so all but the largest count by half.
double Ledger::share_spent() const {
  double total = 0;
  double largest = 0;
  for (const Entry& entry : entries_) {
    const double share = share_of(entry);
    total += share;
    largest = std::max(largest, share);
  }
  return (total + largest) / 2;
}

void Ledger::spend(Id contraction, std::vector<double> variances, double deviation) {
  share_left_ -=
      share_of(entries_.emplace_back(Entry{contraction, std::move(variances), deviation}));
}

double Ledger::share_of(const Entry& entry) const {
  if (entry.deviation == 0) return 0;
  const double relative = entry.deviation / most_deviation(entry.contraction);
  return relative * relative * gains_.value().variance(entry.contraction, entry.variances);
}

Ledger::Entry Ledger::entry_for(const Accounts::Fold& fold) const {
  constexpr double kPeakOverTypical = 4;  // As among many normal numbers.
  constexpr double kLongestSum = 4096;    // The direct method starts a new one before that.
  const Node& node = graph_[fold.node];
  const budget::Sizes& input = readings_.sizes[fold.gauge];
  const double peak = input.empty() ? 0 : input.most(0);
  double squares = peak * peak;
  for (const auto [channel, size] : input.samples) squares += double{size} * std::max(size, 0.0f);
  const double size =
      std::max(std::sqrt(squares / (length(input.samples) + 1)), peak / kPeakOverTypical);
  const auto terms = static_cast<Index>(std::min(ir::terms_per_output(graph_, node), kLongestSum));
  return {fold.node, readings_.weights[fold.node]->outputs,
          node.folding.growth * sum_error(terms) * size};
}

Ledger::Verdict Ledger::settle(const std::function<double()>& least_output) {
  if (accounts_.empty() || attempt_ == kLastAttempt) return Verdict::holds;
  if (!gains_ || !gains_->are_complete() || has_guessed_ || attempt_ > 0)
    gains_.emplace(graph_, accounts_.paths, readings_);
  double folds = 0;
  for (const Accounts::Fold& fold : accounts_.folds) folds += share_of(entry_for(fold));
  const double total = folds + share_spent();
  if (total <= 1 + 1e-6) return Verdict::holds;
  const double room = std::pow(1 + least_output(), 2);
  if (total <= room) return Verdict::holds;
  if (!(folds <= kMostShareOfFolds * room)) return Verdict::unfold;
  reopen(++attempt_ < kLastAttempt ? kShareOfSecondAttempt * room - folds : 0);
  return Verdict::try_again;
}

}  // namespace tailfuse::cpu
