// One thread's two products: queries with keys, and weights with values.
#pragma once

#include "cpu/routine/attention/block.h"

namespace tailfuse::cpu::attention {

class Products {
 public:
  static std::unique_ptr<Products> make(const Job& job, bool pairs);  // For its shapes and strides.
  virtual ~Products() = default;

  virtual void forget_operands() {}
  // Returns those that make the task's products: these, or others that they hand it to.
  virtual Products& start(const Queries& queries) = 0;
  // Whether it knows that all operands are so small that no score or sum is Inf or NaN.
  virtual bool are_modest() { return false; }
  virtual void score(Range keys, float* block) = 0;
  virtual bool are_paired() const { return false; }  // Then `add` needs OwnKernels::weigh_pairs.
  // The sums so far are rescaled first.
  virtual void add(Range keys, const float* block, const Running* running) = 0;
  // Stores each query's sums, times its factor.
  virtual void finish(const float* factors, float* out) = 0;
};

// They hand to `plain` what fails their screen.
std::unique_ptr<Products> make_pairs(const Job& job, std::unique_ptr<Products> plain);

}  // namespace tailfuse::cpu::attention
