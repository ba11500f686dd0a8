// Grows a random graph, op by op. It knows the ops of format 1.
#pragma once

#include "support/harness.h"

namespace tailfuse::testing {

class Generator {
 public:
  explicit Generator(Random& random, bool linear = false) : random_(random), linear_(linear) {}

  ir::Graph generate(bool with_contraction, Index ops) &&;

 protected:
  // Draws freely, and leaves it to shape inference to refuse what does not fit.
  template <class Draw>
  bool attempt(Draw draw) {
    const ir::Graph before = graph_;
    try {
      const Id id = draw();
      require(element_count(graph_[id].shape) <= most_elements_, "too large");
      values_.push_back(id);
      return true;
    } catch (const Error&) {
      graph_ = before;
      return false;
    }
  }

  Shape list(int count, Index low, Index high) {
    Shape entries(count);
    for (Index& entry : entries) entry = random_.between(low, high);
    return entries;
  }

  Index divisor_of(Index n) {
    Index divisor = random_.between(1, n);
    while (n % divisor != 0) --divisor;
    return divisor;
  }

  Shape some_axes(int rank) {
    Shape axes;
    for (int axis = 0; axis < rank; ++axis) {
      if (random_.one_in(2)) axes.push_back(axis);
    }
    return axes;
  }

  Id source(Op op, const Shape& shape) { return add(op, {}, {.shape = shape}); }

  Id add(Op op, std::vector<Id> operands, Attributes attributes = {}) {
    return graph_.add(
        {.op = op, .operands = std::move(operands), .attributes = std::move(attributes)});
  }

  Id number(double value) { return graph_.add({.op = Op::constant, .value = value}); }

  Id any_op(Id x);
  Id steep_map(Id x);
  Id piecewise_map(Id x);
  Id movement(Id x);
  Id gather(Id x, Index axes);
  Id slice(Id x);
  Id join(Id x);
  Id shuffle(Id x);
  Id convolution_with_intake(Id x);
  Id linear_op(Id x);
  Id contraction(Id x);
  Id pool(Id x);
  Id reduction(Id x);
  Id norm(Id x);
  Id view(Id x);
  Id partner(Id x);
  Id combination(Id x);

  Random& random_;
  bool linear_;
  Index most_elements_ = 12000;
  ir::Graph graph_;
  std::vector<Id> values_;
};

}  // namespace tailfuse::testing
