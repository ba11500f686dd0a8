// One call's error budget: what fast algorithms and folds add to the outputs must
// stay within the absolute tolerance. Independent errors add their variances.
#pragma once

#include <functional>
#include <optional>

#include "cpu/accuracy/accounts.h"

namespace tailfuse::cpu {

class Ledger {
 public:
  Ledger(const ir::Graph& graph, const Accounts& accounts);

  budget::Readings& readings() { return readings_; }

  // The deviation that a fast layer's error may have, if each channel's is that times the root of
  // its entry in `variances`. Each such layer asks once. The first attempt goes by what has been
  // read before the first of them, and the second by all that the first has read.
  double allowance(Id contraction, std::span<const double> variances);
  // The budget has proved tight, so the gates that are yet to be read get no benefit of the doubt.
  void expect_little();
  // Whether the attempt is so likely to fail, and so young, that it had better start over.
  bool is_lost() const { return is_lost_; }
  void spend(Id contraction, std::vector<double> variances, double deviation);

  enum class Verdict : std::uint8_t { holds, try_again, unfold };

  // Judges the attempt that has just ended, by all that it has read. The third holds, for it is
  // allowed nothing. The tolerance grows with the least magnitude among the outputs.
  Verdict settle(const std::function<double()>& least_output);
  // Instead of that, for an attempt that is lost.
  void start_over();

 private:
  struct Entry {
    Id contraction;
    std::vector<double> variances;
    double deviation;
  };

  void reopen(double share);
  double share_spent() const;
  double most_deviation(Id contraction) const;
  double share_of(const Entry& entry) const;
  Entry entry_for(const Accounts::Fold& fold) const;

  const ir::Graph& graph_;
  const Accounts& accounts_;
  budget::Readings readings_;
  std::optional<budget::Gains> gains_;
  std::vector<Entry> entries_;
  bool has_guessed_ = false;
  bool is_lost_ = false;
  int attempt_ = 0;
  int layers_left_;
  double share_left_ = 1;  // Of the variance.
};

}  // namespace tailfuse::cpu
