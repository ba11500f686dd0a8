// The model of rounding errors behind the screens. They measure operands by energy, the sum of
// fourth powers: by Cauchy and Schwarz, the variance of a dot product of terms with random signs is
// at most the root of the product of the two energies, however few terms carry it.
#pragma once

#include <atomic>
#include <bit>
#include <cmath>
#include <cstdint>

#include <algorithm>
#include "cpu/tile/nest.h"

namespace tailfuse::cpu {

// Operands that an algorithm mixes may differ by a factor of 16, and so their energies by this.
inline constexpr float kMostEnergyRatio = 65536;

// Below this, fourth powers of the values that it may be mixed with underflow.
inline constexpr float kLeastEnergy = 1e-30f;

// What the screen of a fast contraction may let pass in one call, and what it has let pass. A size
// is the fourth root of a product of energies. Where the packed weights have gains, it leaves out
// theirs.
class SizeLimit {
 public:
  void set(double most) { most_ = most; }
  double most() const { return most_; }
  // Only the norm of the errors counts, so values of any sizes may be mixed if they are finite.
  void lift() { std::tie(most_, is_lifted_) = std::pair(INFINITY, true); }
  bool is_lifted() const { return is_lifted_; }

  void record(double size) {
    for (double seen = largest_; size > seen && !largest_.compare_exchange_weak(seen, size);) {
    }
  }
  double largest() const { return largest_; }

 private:
  double most_ = 0;
  bool is_lifted_ = false;
  std::atomic<double> largest_ = 0;
};

inline double size_of(double energy) { return std::sqrt(std::sqrt(energy)); }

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
  bool is_faint() const { return most() > 0 && most() < kLeastEnergy; }

 private:
  std::array<std::int32_t, 2> bits_ = {INT32_MAX, 0};
};

inline float energy_of(const Kernels& kernels, Address values, Index count) {
  if (values.holds_floats()) return kernels.energy(values.floats(), count);
  std::array<float, 256> some;
  float energy = 0;
  for (Index first = 0; first < count; first += length(some)) {
    const Index size = std::min<Index>(length(some), count - first);
    copy_row(kernels, some.data(), values + first, size);
    energy += kernels.energy(some.data(), size);
  }
  return energy;
}

}  // namespace tailfuse::cpu
