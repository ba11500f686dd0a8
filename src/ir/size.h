// Sizes that let code which is written for one shape serve many.
//
// A Size has a value, for the shape at hand, and a formula. Code computes with it as with an
// integer, and each decision that it takes is noted in a trace as a requirement. So what the code
// has made holds, by its formulas, for every shape that meets those requirements. And as the code
// would have decided the same there, it does not matter which of these shapes came first.
#pragma once

#include <ostream>
#include <set>
#include <tuple>
#include <utility>

#include "ir/formula.h"

namespace tailfuse::ir {

class Trace;

class Size {
 public:
  Size(Index value = 0) : value_(value), formula_(value) {}

  // Requires it to keep its value.
  Index fixed() const;
  // No decision may rest on this.
  Index example() const { return value_; }
  const Formula& formula() const { return formula_; }
  bool is_constant() const { return formula_.is_constant(); }

  friend Size operator+(const Size& a, const Size& b) {
    return combine(a, b, sum(a.value_, b.value_), std::plus{});
  }
  friend Size operator-(const Size& a, const Size& b) {
    return combine(a, b, sum(a.value_, product(b.value_, -1)), std::minus{});
  }
  friend Size operator*(const Size& a, const Size& b) {
    return combine(a, b, product(a.value_, b.value_), std::multiplies{});
  }
  // It rounds down.
  friend Size operator/(const Size& a, const Size& b) {
    return combine(a, b, quotient(a.value_, b.value_),
                   [](const Formula& x, const Formula& y) { return quotient(x, y); });
  }
  friend Size operator%(const Size& a, const Size& b) { return a - a / b * b; }
  Size& operator+=(const Size& other) { return *this = *this + other; }
  Size& operator*=(const Size& other) { return *this = *this * other; }

  friend bool operator==(const Size& a, const Size& b) {
    const bool same = a.value_ == b.value_;
    note(a, b, same ? Relation::equal : Relation::unequal);
    return same;
  }
  friend bool operator>=(const Size& a, const Size& b) {
    const bool holds = a.value_ >= b.value_;
    if (a.trace_ == nullptr && b.trace_ == nullptr) return holds;
    note(holds ? a : b - 1, holds ? b : a, Relation::at_least);
    return holds;
  }
  friend bool operator<=(const Size& a, const Size& b) { return b >= a; }
  friend bool operator<(const Size& a, const Size& b) { return !(a >= b); }
  friend bool operator>(const Size& a, const Size& b) { return !(b >= a); }

  // Whether they are equal at all sizes, as far as their formulas show. It requires nothing.
  friend bool alike(const Size& a, const Size& b) { return a.formula_ == b.formula_; }

  // Their namesakes take integers.
  friend Size sum(const Size& a, const Size& b) { return a + b; }
  friend Size product(const Size& a, const Size& b) { return a * b; }
  friend Size quotient(const Size& a, const Size& b) { return a / b; }
  friend Size floor_div(const Size& a, const Size& b) { return a / b; }
  friend Size ceil_div(const Size& a, const Size& b) { return (a + b - 1) / b; }
  friend Size checked_product(const Size& a, const Size& b) {
    checked_product(a.value_, b.value_);
    return a * b;
  }
  friend Size element_count(const std::vector<Size>& shape) {
    Size constants = 1;
    Size others = 1;
    for (const Size& extent : shape) (extent.is_constant() ? constants : others) *= extent;
    return others * constants;
  }
  friend std::ostream& operator<<(std::ostream& out, const Size& size) {
    return out << size.value_;
  }
  friend std::ostream& operator<<(std::ostream& out, const std::vector<Size>& shape) {
    return out << '[' << join(shape) << ']';
  }

 private:
  friend class Trace;
  using Relation = Requirement::Relation;

  template <class Operation>
  static Size combine(const Size& a, const Size& b, Index value, Operation operation) {
    if (a.trace_ == nullptr && b.trace_ == nullptr) return value;
    return derive(a, b, value, operation(a.formula_, b.formula_));
  }
  static Size derive(const Size& a, const Size& b, Index value, Formula formula);
  static void note(const Size& a, const Size& b, Relation relation);

  Index value_;
  Formula formula_;
  Trace* trace_ = nullptr;  // It is null for a constant.
};

using Sizes = std::vector<Size>;

inline Sizes constant_sizes(const Shape& shape) { return {shape.begin(), shape.end()}; }
Shape fixed(const Sizes& sizes);
inline Index example(Index extent) { return extent; }
inline Index example(const Size& size) { return size.example(); }

// It must outlive its sizes, and serves one thread.
class Trace {
 public:
  Trace() = default;
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

  // One that is 0 is fixed, and any other is required not to be.
  Size add_dimension(std::string name, Index value);

  const std::vector<std::string>& names() const { return names_; }
  const Shape& values() const { return values_; }
  std::vector<Requirement> requirements() const;
  // What was compared last, which says whose fault an error may be. It is then forgotten.
  Formula take_latest();

  // While it lives, nothing is required. It is for checks that are made again for each shape.
  class Pause {
   public:
    explicit Pause(Trace& trace) : trace_(trace), outer_(std::exchange(trace.is_paused_, true)) {}
    ~Pause() { trace_.is_paused_ = outer_; }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;

   private:
    Trace& trace_;
    bool outer_;
  };

 private:
  friend class Size;

  std::vector<std::string> names_;
  Shape values_;
  std::set<Requirement> requirements_;
  std::set<std::tuple<Formula, Formula, Requirement::Relation>> compared_;  // Most are, many times.
  std::pair<Formula, Formula> latest_;
  bool is_paused_ = false;
};

}  // namespace tailfuse::ir
