#include "ir/formula.h"

#include <cmath>
#include <limits>
#include <numeric>

namespace tailfuse::ir {
namespace {

// An order that multiplication keeps, as long division needs.
std::strong_ordering by_factors(const auto& a, const auto& b) {
  if (a.factors.size() != b.factors.size()) return b.factors.size() <=> a.factors.size();
  return a.factors <=> b.factors;
}

Formula::Bounds times(Formula::Bounds a, Formula::Bounds b) {
  const auto each = [](double x, double y) { return x == 0 || y == 0 ? 0 : x * y; };
  const auto [least, most] = std::minmax(
      {each(a.least, b.least), each(a.least, b.most), each(a.most, b.least), each(a.most, b.most)});
  return {least, most};
}

constexpr Index kLowest = std::numeric_limits<Index>::min();  // It has no negation.

}  // namespace

Index sum(Index a, Index b) {
  Index result = 0;
  if (__builtin_add_overflow(a, b, &result) || result == kLowest)
    fail(a, " + ", b, " exceeds the range of a size");
  return result;
}

Index product(Index a, Index b) {
  Index result = 0;
  if (__builtin_mul_overflow(a, b, &result) || result == kLowest)
    fail(a, " x ", b, " exceeds the range of a size");
  return result;
}

Index quotient(Index a, Index b) {
  require(b != 0, "a size is divided by 0");
  return b > 0 ? floor_div(a, b) : floor_div(product(a, -1), product(b, -1));
}

Formula::Formula(std::vector<Term> terms, Index constant) : constant_(constant) {
  std::ranges::sort(terms, [](const Term& a, const Term& b) { return by_factors(a, b) < 0; });
  Terms made{.all = {}, .weight = 0};
  for (Term& term : terms) {
    if (term.factors.empty()) {
      constant_ = sum(constant_, term.coefficient);
    } else if (!made.all.empty() && by_factors(made.all.back(), term) == 0) {
      made.all.back().coefficient = sum(made.all.back().coefficient, term.coefficient);
    } else {
      made.all.push_back(std::move(term));
    }
  }
  std::erase_if(made.all, [](const Term& term) { return term.coefficient == 0; });
  for (const Term& term : made.all) {
    for (const Factor& factor : term.factors)
      made.weight += 1 + factor.above.weight() + factor.below.weight();
  }
  if (!made.all.empty()) terms_ = std::make_shared<Terms>(std::move(made));
}

Formula Formula::dimension(int index) { return {{Term{1, {Factor{index}}}}, 0}; }

std::span<const Formula::Term> Formula::terms() const {
  return terms_ ? std::span(terms_->all) : std::span<const Term>();
}

int Formula::weight() const { return terms_ ? terms_->weight : 0; }

int Formula::as_dimension() const {
  const bool is_plain = weight() == 1 && constant_ == 0 && terms()[0].coefficient == 1;
  return is_plain ? terms()[0].factors[0].dimension : -1;
}

void Formula::mark_dimensions(std::vector<bool>& used) const {
  for (const Term& term : terms()) {
    for (const Factor& factor : term.factors) {
      if (factor.dimension >= 0) used[factor.dimension] = true;
      factor.above.mark_dimensions(used);
      factor.below.mark_dimensions(used);
    }
  }
}

std::strong_ordering operator<=>(const Formula& a, const Formula& b) {
  if (a.constant_ != b.constant_ || a.terms_ == b.terms_) return a.constant_ <=> b.constant_;
  return std::lexicographical_compare_three_way(
      a.terms().begin(), a.terms().end(), b.terms().begin(), b.terms().end(),
      [](const Formula::Term& x, const Formula::Term& y) {
        return x.coefficient != y.coefficient ? x.coefficient <=> y.coefficient : by_factors(x, y);
      });
}

Formula operator+(const Formula& a, const Formula& b) {
  if (a.is_constant() || b.is_constant()) {
    Formula result = a.is_constant() ? b : a;
    result.constant_ = sum(a.constant_, b.constant_);
    return result;
  }
  std::vector<Formula::Term> terms = a.terms_->all;
  std::ranges::copy(b.terms(), std::back_inserter(terms));
  return {std::move(terms), sum(a.constant_, b.constant_)};
}

Formula operator-(const Formula& a, const Formula& b) {
  if (a.terms_ == b.terms_) return sum(a.constant_, product(b.constant_, -1));
  return a + b * -1;
}

Formula operator*(const Formula& a, const Formula& b) {
  if (a == 1 || b == 1) return a == 1 ? b : a;
  std::vector<Formula::Term> terms;
  for (const Formula::Term& x : a.terms()) {
    if (b.constant_ != 0) terms.push_back({product(x.coefficient, b.constant_), x.factors});
    for (const Formula::Term& y : b.terms()) {
      terms.push_back({product(x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(terms.back().factors));
    }
  }
  for (const Formula::Term& y : b.terms()) {
    if (a.constant_ != 0) terms.push_back({product(a.constant_, y.coefficient), y.factors});
  }
  return {std::move(terms), product(a.constant_, b.constant_)};
}

Index Formula::common_divisor() const {
  Index divisor = 0;
  for (const Term& term : terms()) divisor = std::gcd(divisor, term.coefficient);
  return divisor;
}

// Whole multiples of the divisor leave the quotient, and a quotient of a quotient is one.
Formula Formula::divided_by(Index divisor) const {
  if (divisor < 0) return (*this * -1).divided_by(product(divisor, -1));
  std::vector<Term> whole;
  std::vector<Term> rest;
  Index common = divisor;
  for (const Term& term : terms()) {
    if (term.coefficient % divisor == 0) {
      whole.push_back({term.coefficient / divisor, term.factors});
    } else {
      rest.push_back(term);
      common = std::gcd(common, term.coefficient);
    }
  }
  const Index multiples = floor_div(constant_, divisor);
  Formula outside(std::move(whole), multiples);
  if (rest.empty()) return outside;
  for (Term& term : rest) term.coefficient /= common;
  const Formula above(std::move(rest), sum(constant_, product(multiples, -divisor)) / common);
  const Index below = divisor / common;
  const Term& first = above.terms()[0];
  if (const Factor& inner = first.factors[0]; above.terms().size() == 1 &&
                                              first.factors.size() == 1 && first.coefficient == 1 &&
                                              inner.dimension < 0 && inner.below.is_constant()) {
    return outside + quotient(inner.above + inner.below * above.constant_, inner.below * below);
  }
  return outside + Formula({Term{1, {Factor{-1, above, below}}}}, 0);
}

std::optional<Formula> Formula::exactly_divided_by(const Formula& divisor) const {
  const Term& lead = divisor.terms()[0];
  Formula result;
  Formula rest = *this;
  while (!rest.is_constant() && result.weight() + rest.weight() <= 2 * kMostWeight) {
    const Term& own = rest.terms()[0];
    if (own.coefficient % lead.coefficient != 0 ||
        !std::ranges::includes(own.factors, lead.factors))
      return std::nullopt;
    Term next{own.coefficient / lead.coefficient, {}};
    std::ranges::set_difference(own.factors, lead.factors, std::back_inserter(next.factors));
    const Formula part({std::move(next)}, 0);
    result = result + part;
    rest = rest - part * divisor;
  }
  return rest == 0 ? std::optional(result) : std::nullopt;
}

Formula quotient(const Formula& a, const Formula& b) {
  require(b != 0, "a size is divided by 0");
  if (b.is_constant()) return a.divided_by(b.constant_);
  // What is left of the divisor after its whole factor may still divide exactly.
  const Index common = std::gcd(b.common_divisor(), b.constant_);
  if (const auto exact = a.exactly_divided_by(b.divided_by(common)))
    return exact->divided_by(common);
  return {{Formula::Term{1, {Formula::Factor{-1, a, b}}}}, 0};
}

Formula::Bounds Formula::bounds() const {
  constexpr double kNone = std::numeric_limits<double>::infinity();
  const auto of_factor = [&](const Factor& factor) -> Bounds {
    if (factor.dimension >= 0) return {1, kNone};
    const Bounds above = factor.above.bounds();
    const Bounds below = factor.below.bounds();
    if (above.least < 0 || below.least < 1) return {-kNone, kNone};
    return {below.most == kNone ? 0 : std::floor(above.least / below.most), kNone};
  };
  const auto exactly = [](Index value) {
    return Bounds{static_cast<double>(value), static_cast<double>(value)};
  };
  Bounds total = exactly(constant_);
  for (const Term& term : terms()) {
    Bounds own = exactly(term.coefficient);
    for (const Factor& factor : term.factors) own = times(own, of_factor(factor));
    total = {total.least + own.least, total.most + own.most};
  }
  return total;
}

std::string Formula::text(std::span<const std::string> names) const {
  const auto operand = [&](const Formula& part) {
    const bool is_word = part.as_dimension() >= 0 || (part.is_constant() && part.constant_ >= 0);
    return is_word ? part.text(names) : concat("(", part.text(names), ")");
  };
  std::string text;
  const auto add = [&](Index sign, const std::string& part) {
    text += (text.empty() ? (sign < 0 ? "-" : "") : (sign < 0 ? " - " : " + ")) + part;
  };
  for (const Term& term : terms()) {
    std::vector<std::string> parts;
    if (std::abs(term.coefficient) != 1) parts.push_back(concat(std::abs(term.coefficient)));
    const bool stands_alone =
        parts.empty() && term.factors.size() == 1 && (term.coefficient > 0 || !text.empty());
    for (const Factor& factor : term.factors) {
      const std::string own = factor.dimension >= 0
                                  ? names[factor.dimension]
                                  : concat(operand(factor.above), " // ", operand(factor.below));
      parts.push_back(factor.dimension >= 0 || stands_alone ? own : concat("(", own, ")"));
    }
    add(term.coefficient, join(parts, " * "));
  }
  if (constant_ != 0 || text.empty()) add(constant_, concat(std::abs(constant_)));
  return text;
}

Requirement::Requirement(const Formula& formula, Relation relation)
    : formula_(formula), relation_(relation) {
  if (formula.is_constant()) return;
  Index divisor = formula.common_divisor();
  if (relation != Relation::at_least) {
    divisor = std::gcd(divisor, formula.constant_);
    if (formula.terms()[0].coefficient < 0) divisor = -divisor;
  }
  formula_ = formula.divided_by(divisor);
}

// A divisor may be 0 at sizes that another requirement rules out.
bool Requirement::holds(const Shape& sizes) const try {
  const auto value = formula_.evaluate<Index>(sizes);
  return relation_ == Relation::at_least ? value >= 0
                                         : (value == 0) == (relation_ == Relation::equal);
} catch (const Error&) {
  return false;
}

bool Requirement::is_certain() const {
  const auto [least, most] = formula_.bounds();
  if (relation_ == Relation::at_least) return least >= 0;
  if (relation_ == Relation::equal) return formula_ == 0;
  return least > 0 || most < 0 || formula_.common_divisor() > 1;
}

bool Requirement::implies(const Requirement& other) const {
  // The other's value where this one's is 0.
  const Index value = other.formula_.constant_ - formula_.constant_;
  if (relation_ == Relation::unequal || other.relation_ == Relation::equal) return false;
  if (other.relation_ == Relation::at_least) return value >= 0;
  return relation_ == Relation::equal ? value != 0 : value > 0;
}

std::string Requirement::text(std::span<const std::string> names) const {
  std::vector<Formula::Term> added;
  for (const Formula::Term& term : formula_.terms()) {
    if (term.coefficient > 0) added.push_back(term);
  }
  const Formula left(std::move(added), std::max<Index>(formula_.constant_, 0));
  const Formula right = left - formula_;
  if (relation_ == Relation::at_least && left.is_constant())
    return concat(right.text(names), " <= ", left.text(names));
  const char* const sign = relation_ == Relation::at_least ? " >= "
                           : relation_ == Relation::equal  ? " == "
                                                           : " != ";
  return concat(left.text(names), sign, right.text(names));
}

}  // namespace tailfuse::ir
