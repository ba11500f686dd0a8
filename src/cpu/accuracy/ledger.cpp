#include "cpu/accuracy/ledger.h"

#include <cmath>
#include <utility>

namespace tailfuse::cpu {
namespace {

// Few layers need much, so each may take this part of what is left, however many follow.
constexpr Index kMostSharers = 4;
constexpr double kMostShareOfFolds = 0.5;
// Attempts round differently, so their readings differ, but by far less than this factor.
constexpr double kDoubt = 1.02;

// For an attempt with caution `from`, whose errors have this much variance and room.
Caution caution_for(double variance, double room, Caution from = 0) {
  constexpr double kBeyondSamples = 1.25;
  if (variance <= room) return from;
  Caution steps = 1;
  while (from + steps < kMostCaution &&
         !(kBeyondSamples * variance * std::pow(share_of_error(steps), 2) <= room))
    ++steps;
  return std::min(from + steps, kMostCaution);
}

}  // namespace

Ledger::Ledger(const ir::Graph& graph, const Accounts& accounts, Caution guess)
    : graph_(graph), accounts_(accounts), is_guess_(guess > 0 && accounts.fast_layers > 0) {
  if (!accounts.empty()) open(is_guess_ ? guess : 0);
}

void Ledger::open(Caution caution) {
  caution_ = caution;
  entries_.clear();
  share_left_ = 1;
  gains_.reset();
  readings_.sizes.assign(accounts_.meters.size(), {});
  readings_.weights.assign(graph_.size(), nullptr);
  readings_.open.assign(graph_.size(), budget::Readings::kHalf);
  for (const Accounts::Round& round : accounts_.rounds) {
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
  const double share =
      std::max(share_left_, 0.0) /
      static_cast<double>(std::min<Index>(accounts_.fast_layers - length(entries_), kMostSharers));
  const double allowed =
      most_deviation(contraction) * std::sqrt(share / gains_->variance(contraction, variances));
  return allowed > 0 ? allowed : 0;  // Not NaN.
}

void Ledger::spend(Entry entry) {
  share_left_ -= share_of(entry, entry.foreseen);
  entries_.push_back(std::move(entry));
}

// The worst places of different layers seldom coincide, so all but the largest count by half.
double Ledger::share_spent(double Entry::* deviation) const {
  double total = 0;
  double largest = 0;
  for (const Entry& entry : entries_) {
    const double share = share_of(entry, entry.*deviation);
    total += share;
    largest = std::max(largest, share);
  }
  return (total + largest) / 2;
}

double Ledger::share_of(const Entry& entry, double deviation) const {
  if (deviation == 0) return 0;
  const double relative = deviation / most_deviation(entry.contraction);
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
  const double deviation = node.folding.growth * sum_error(terms) * size;
  return {fold.node, readings_.weights[fold.node]->outputs, deviation, deviation};
}

// Without a guess, a call starts with no caution and goes on to what it has foreseen. Any attempt
// foresees the same, so one that was guessed right can stand, and any other is thrown away.
Ledger::Verdict Ledger::settle(const std::function<double()>& least_output) {
  if (accounts_.empty()) return Verdict::holds;
  if (!gains_ || !gains_->are_complete()) gains_.emplace(graph_, accounts_.paths, readings_);
  double folds = 0;
  for (const Accounts::Fold& fold : accounts_.folds) {
    const Entry entry = entry_for(fold);
    folds += share_of(entry, entry.deviation);
  }
  const double foreseen = share_spent(&Entry::foreseen);
  const double spent = share_spent(&Entry::deviation);
  const bool is_ample = folds + kDoubt * foreseen <= 1 && folds + spent <= 1;
  const double whole = std::pow(1 + (is_ample ? 0 : least_output()), 2) + 1e-6;
  const double room = whole - folds;
  const auto again = [&](Caution caution) {
    open(caution);
    return Verdict::try_again;
  };

  const bool are_folds_large = !(folds <= kMostShareOfFolds * whole);
  const Caution least = caution_for(foreseen / kDoubt, room);
  const bool is_sure = !are_folds_large && least == caution_for(foreseen * kDoubt, room);
  if (is_guess_ || caution_ == 0) best_guess_ = is_sure ? least : 0;
  if (std::exchange(is_guess_, false) && caution_ != best_guess_) return again(best_guess_);

  Caution needed = caution_ == 0 ? caution_for(foreseen, room) : caution_;
  if (needed == caution_) needed = caution_for(spent, room, caution_);
  if (needed == caution_ && room >= 0) return Verdict::holds;
  return are_folds_large ? Verdict::unfold : again(needed);
}

}  // namespace tailfuse::cpu
