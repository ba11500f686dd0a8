#include "ir/size.h"

#include <map>

namespace tailfuse::ir {

Index Size::fixed() const {
  if (trace_ != nullptr) trace_->requirements_.emplace(formula_ - value_, Relation::equal);
  return value_;
}

Size Size::derive(const Size& a, const Size& b, Index value, Formula formula) {
  if (formula.weight() > Formula::kMostWeight) {
    a.fixed();
    b.fixed();
    return value;
  }
  Size result = value;
  if (formula.is_constant()) return result;
  result.formula_ = std::move(formula);
  result.trace_ = a.trace_ != nullptr ? a.trace_ : b.trace_;
  return result;
}

void Size::note(const Size& a, const Size& b, Relation relation) {
  Trace* const trace = a.trace_ != nullptr ? a.trace_ : b.trace_;
  if (trace == nullptr || a.formula_ == b.formula_) return;
  trace->latest_ = {a.formula_, b.formula_};
  if (trace->is_paused_ || !trace->compared_.emplace(a.formula_, b.formula_, relation).second)
    return;
  if (Requirement made(a.formula_ - b.formula_, relation); !made.is_certain())
    trace->requirements_.insert(std::move(made));
}

Shape fixed(const Sizes& sizes) {
  Shape shape;
  for (const Size& size : sizes) shape.push_back(size.fixed());
  return shape;
}

Formula Trace::take_latest() {
  const auto [a, b] = std::exchange(latest_, {});
  return a - b;
}

// Of those that differ only in their constants, it keeps the strictest.
std::vector<Requirement> Trace::requirements() const {
  std::map<Formula, std::vector<const Requirement*>> alike;
  for (const Requirement& each : requirements_)
    alike[each.formula() - each.formula().constant()].push_back(&each);
  std::vector<Requirement> needed;
  for (const auto& [terms, group] : alike) {
    for (const Requirement* each : group) {
      const auto implies = [&](const Requirement* other) {
        return other != each && other->implies(*each);
      };
      if (std::ranges::none_of(group, implies)) needed.push_back(*each);
    }
  }
  return needed;
}

Size Trace::add_dimension(std::string name, Index value) {
  require(value >= 0, "dimension ", name, " cannot be ", value);
  Size size = value;
  size.formula_ = Formula::dimension(length(names_));
  size.trace_ = this;
  names_.push_back(std::move(name));
  values_.push_back(value);
  if (value == 0) return size.fixed();
  requirements_.emplace(size.formula_ - 1, Requirement::Relation::at_least);
  return size;
}

}  // namespace tailfuse::ir
