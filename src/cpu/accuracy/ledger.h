// One call's error budget: what fast algorithms and folds add to the outputs must
// stay within the absolute tolerance. Independent errors add their variances.
#pragma once

#include <functional>
#include <optional>

#include "cpu/accuracy/accounts.h"
#include "cpu/accuracy/caution.h"

namespace tailfuse::cpu {

class Ledger {
 public:
  // The first attempt has the caution `guess`, which has no say in what the last one has.
  Ledger(const ir::Graph& graph, const Accounts& accounts, Caution guess);

  budget::Readings& readings() { return readings_; }
  Caution caution() const { return caution_; }
  // The guess that would have saved the most attempts.
  Caution best_guess() const { return best_guess_; }

  // The deviation that a fast layer's error may have, if each channel's is that times the root of
  // its entry in `variances`. It goes by what has been read before the first such layer.
  double allowance(Id contraction, std::span<const double> variances);

  struct Entry {
    Id contraction;
    std::vector<double> variances;
    double foreseen;  // The deviation without caution, going by a sample. All attempts agree on it.
    double deviation;
  };
  // Each layer that has asked for an allowance does this once.
  void spend(Entry entry);

  enum class Verdict : std::uint8_t { holds, try_again, unfold };

  // Judges the attempt that has just ended, by all that it has read. The tolerance grows with the
  // least magnitude among the outputs.
  Verdict settle(const std::function<double()>& least_output);

 private:
  void open(Caution caution);
  double share_spent(double Entry::* deviation) const;
  double most_deviation(Id contraction) const;
  double share_of(const Entry& entry, double deviation) const;
  Entry entry_for(const Accounts::Fold& fold) const;

  const ir::Graph& graph_;
  const Accounts& accounts_;
  budget::Readings readings_;
  std::optional<budget::Gains> gains_;
  std::vector<Entry> entries_;
  Caution caution_ = 0;
  Caution best_guess_ = 0;
  bool is_guess_;
  double share_left_ = 1;  // Of the variance.
};

}  // namespace tailfuse::cpu
