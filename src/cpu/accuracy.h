// The model of rounding errors behind the guards. They measure operands by energy, the sum of
// fourth powers: by Cauchy and Schwarz, the variance of a dot product of terms with random signs is
// at most the root of the product of the two energies, however few terms carry it.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "cpu/kernels/kernels.h"
#include "plan/plan.h"

namespace tailfuse::cpu {

using plan::kPassDepth;

// Operands that an algorithm mixes may differ by a factor of 16, and so their energies by this.
inline constexpr float kMostEnergyRatio = 65536;

// The tolerance binds outputs. A hidden layer has no scale of its own, and the next contraction
// averages its errors and adds as much itself, so its values may be this many times larger. Those
// of trained networks commonly are ten times larger.
inline constexpr double kHiddenHeadroom = 32;

// The largest product of energies at which six standard deviations of the error are within 1e-4,
// for sums of `depth` products whose error an algorithm multiplies by `growth`.
inline double most_energy_product(Index depth, double growth) {
  const double relative = 1.9e-8 * std::sqrt(static_cast<double>(std::min(depth, kPassDepth) + 8));
  return std::pow(1e-4 / (6 * relative * growth), 4);
}

// The least and the largest of some energies. Their bits are in the same order, with NaN last.
class EnergyRange {
 public:
  void add(float energy) {
    const auto bits = std::bit_cast<std::int32_t>(energy) & INT32_MAX;
    bits_ = {std::min(bits_[0], bits), std::max(bits_[1], bits)};
  }
  void add(const Kernels& kernels, const Plane& energies) {
    kernels.widen_bit_range(bits_.data(), energies);
  }
  float least() const { return std::bit_cast<float>(bits_[0]); }
  float most() const { return std::bit_cast<float>(bits_[1]); }
  float floor() const { return most() / kMostEnergyRatio; }

 private:
  std::array<std::int32_t, 2> bits_ = {INT32_MAX, 0};
};

}  // namespace tailfuse::cpu
