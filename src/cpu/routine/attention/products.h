// One thread's two products: queries with keys, and weights with values.
#pragma once

#include "cpu/routine/attention/block.h"

namespace tailfuse::cpu::attention {

class Products {
 public:
  static std::unique_ptr<Products> make(const Job& job);  // For its shapes and strides.
  virtual ~Products() = default;

  virtual void forget_operands() {}
  virtual void start(const Queries& queries) = 0;
  // Whether it knows that all operands are so small that no score or sum is Inf or NaN.
  virtual bool are_modest() { return false; }
  virtual void score(Range keys, float* block) = 0;
  // The sums so far are rescaled first.
  virtual void add(Range keys, const float* block, const Running* running) = 0;
  // Stores each query's sums, times its factor.
  virtual void finish(const float* factors, float* out) = 0;
};

}  // namespace tailfuse::cpu::attention
