// Integer expressions of a graph's dimensions, and conditions on them.
#pragma once

#include <compare>
#include <memory>
#include <string>

#include "base/sizes.h"

namespace tailfuse::ir {

// A sum of products of dimensions and of quotients, which round down. It is kept in a normal form,
// so most formulas of equal meaning compare equal. Arithmetic throws Error on overflow.
class Formula {
 public:
  static constexpr int kMostWeight = 256;

  Formula(Index constant = 0) : constant_(constant) {}
  static Formula dimension(int index);

  bool is_constant() const { return !terms_; }
  Index constant() const { return constant_; }  // The term without a factor.
  int as_dimension() const;                     // Or -1.
  int weight() const;                           // The factors that its text has.
  void mark_dimensions(std::vector<bool>& used) const;

  // T is Index, or another type with its arithmetic.
  template <class T>
  T evaluate(std::span<const T> sizes) const;

  struct Bounds {
    double least;
    double most;
  };
  Bounds bounds() const;  // Where no dimension is 0.

  std::string text(std::span<const std::string> names) const;

  friend Formula operator+(const Formula& a, const Formula& b);
  friend Formula operator-(const Formula& a, const Formula& b);
  friend Formula operator*(const Formula& a, const Formula& b);
  friend Formula quotient(const Formula& a, const Formula& b);
  friend std::strong_ordering operator<=>(const Formula& a, const Formula& b);
  friend bool operator==(const Formula& a, const Formula& b) { return (a <=> b) == 0; }

 private:
  friend class Requirement;
  struct Factor;
  struct Term;
  struct Terms;

  Formula(std::vector<Term> terms, Index constant);
  std::span<const Term> terms() const;
  Index common_divisor() const;  // Of the terms with factors.
  Formula divided_by(Index divisor) const;
  std::optional<Formula> exactly_divided_by(const Formula& divisor) const;

  Index constant_;
  std::shared_ptr<const Terms> terms_;
};

struct Formula::Factor {
  int dimension = -1;  // With -1, it is the quotient of these two.
  Formula above{};
  Formula below{};
  auto operator<=>(const Factor&) const = default;
};

struct Formula::Term {
  Index coefficient;
  std::vector<Factor> factors;  // Sorted.
};

struct Formula::Terms {
  std::vector<Term> all;  // The one with the most factors comes first.
  int weight;
};

// Index arithmetic as a formula means it.
Index sum(Index a, Index b);
Index product(Index a, Index b);
Index quotient(Index a, Index b);

template <class T>
T Formula::evaluate(std::span<const T> sizes) const {
  T total = constant_;
  for (const Term& term : terms()) {
    T value = term.coefficient;
    for (const Factor& factor : term.factors) {
      value = product(value, factor.dimension >= 0 ? sizes[factor.dimension]
                                                   : quotient(factor.above.evaluate(sizes),
                                                              factor.below.evaluate(sizes)));
    }
    total = sum(total, value);
  }
  return total;
}

// What the dimensions must meet: a formula's relation to 0.
class Requirement {
 public:
  enum class Relation : std::uint8_t { equal, unequal, at_least };

  Requirement(const Formula& formula, Relation relation);

  const Formula& formula() const { return formula_; }
  bool holds(const Shape& sizes) const;
  bool is_certain() const;  // Where no dimension is 0.
  // The other's formula must differ only in its constant.
  bool implies(const Requirement& other) const;
  std::string text(std::span<const std::string> names) const;
  auto operator<=>(const Requirement&) const = default;

 private:
  Formula formula_;
  Relation relation_;
};

}  // namespace tailfuse::ir
