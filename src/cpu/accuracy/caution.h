// How far a whole attempt steps down, where gains that show only afterwards put it over budget.
#pragma once

#include <atomic>
#include <cmath>

namespace tailfuse::cpu {

// Each step halves the error of every fast layer, and the last leaves no fast method.
using Caution = int;
inline constexpr Caution kMostCaution = 3;

inline double share_of_error(Caution caution) {
  return caution < kMostCaution ? std::ldexp(1, -caution) : 0;
}

// What a model's calls have lately needed. It changes only after two calls alike, since calls that
// alternate would otherwise all be guessed wrong.
class CautionGuess {
 public:
  Caution get() const { return guess_; }
  void learn(Caution needed) {
    const Caution before = latest_;
    if (before != needed) latest_ = needed;
    if ((before == needed || before < 0) && guess_ != needed) guess_ = needed;
  }

 private:
  std::atomic<Caution> guess_ = 0;
  std::atomic<Caution> latest_ = -1;
};

}  // namespace tailfuse::cpu
