// One thread's two products: queries with keys, and weights with values.
#pragma once

#include "cpu/routine/attention/block.h"

namespace tailfuse::cpu::attention {

class Products {
 public:
  // For the job's shapes and strides. It looks for huge values only if asked to.
  static std::unique_ptr<Products> make(const Job& job, bool checks_sizes);
  virtual ~Products() = default;

  virtual void forget_operands() {}
  // Returns whether it knows that all operands are so small that no score or sum is Inf or NaN.
  virtual bool start(const Queries& queries) = 0;
  virtual void score(Range keys, float* block) = 0;
  // The sums so far are rescaled first.
  virtual void add(Range keys, const float* block, const Running* running) = 0;
  // Stores each query's sums, times its factor.
  virtual void finish(const float* factors, float* out) = 0;
};

}  // namespace tailfuse::cpu::attention
