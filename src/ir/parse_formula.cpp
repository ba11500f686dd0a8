#include <charconv>

#include "ir/text_form.h"

namespace tailfuse::ir {
namespace {

class FormulaReader {
 public:
  FormulaReader(std::string_view text, const FindDimension& find) : rest_(text), find_(find) {}

  Formula terms() {
    Formula total = factors();
    for (bool adds = accept("+"); adds || accept("-"); adds = accept("+"))
      total = modest(adds ? total + factors() : total - factors());
    return total;
  }

  bool accept(std::string_view sign) {
    skip_blanks();
    if (!rest_.starts_with(sign)) return false;
    rest_.remove_prefix(sign.size());
    return true;
  }

  void finish() {
    skip_blanks();
    if (!rest_.empty()) refuse("+, -, *, // or %");
  }

  [[noreturn]] void refuse(std::string_view expected) const {
    fail("expected ", expected, " but found ", rest_.empty() ? "nothing" : quote(rest_));
  }

 private:
  static constexpr int kDeepest = 64;

  static Formula modest(Formula formula) {
    require(formula.weight() <= Formula::kMostWeight, "a formula exceeds the limit of ",
            Formula::kMostWeight, " factors");
    return formula;
  }

  void skip_blanks() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t"), rest_.size()));
  }

  Formula factors() {
    for (Formula total = factor();; total = modest(total)) {
      if (accept("*")) {
        total = total * factor();
      } else if (accept("//")) {
        total = quotient(total, factor());
      } else if (accept("%")) {
        const Formula divisor = factor();
        total = total - quotient(total, divisor) * divisor;
      } else {
        return total;
      }
    }
  }

  Formula factor() {
    require(++depth_ <= kDeepest, "a formula exceeds the limit of ", kDeepest, " levels");
    Formula found = accept("-")   ? factor() * -1
                    : accept("+") ? factor()
                    : accept("(") ? bracketed()
                                  : word();
    --depth_;
    return found;
  }

  Formula bracketed() {
    Formula inner = terms();
    if (!accept(")")) refuse("')'");
    return inner;
  }

  Formula word() {
    const std::string_view word = rest_.substr(0, rest_.find_first_of(" \t+-*/%()=!<>"));
    Index value = 0;
    const char* const end = std::to_address(word.end());
    const auto [stop, error] = std::from_chars(std::to_address(word.begin()), end, value);
    const bool is_number = error == std::errc{} && stop == end;
    if (!is_number && !is_valid_name(word)) refuse("an integer or a dimension");
    rest_.remove_prefix(word.size());
    return is_number ? value : Formula::dimension(find_(word));
  }

  std::string_view rest_;
  const FindDimension& find_;
  int depth_ = 0;
};

}  // namespace

Formula parse_formula(std::string_view text, const FindDimension& find) {
  FormulaReader reader(text, find);
  Formula formula = reader.terms();
  reader.finish();
  return formula;
}

Requirement parse_requirement(std::string_view text, const FindDimension& find) {
  using enum Requirement::Relation;
  struct Sign {
    std::string_view text;
    Requirement::Relation relation;
    Index factor;  // Of the left side less the right one,
    Index least;   // which must then be this much.
  };
  constexpr Sign kSigns[] = {{"==", equal, 1, 0},    {"!=", unequal, 1, 0},
                             {">=", at_least, 1, 0}, {"<=", at_least, -1, 0},
                             {">", at_least, 1, 1},  {"<", at_least, -1, 1}};
  FormulaReader reader(text, find);
  const Formula left = reader.terms();
  for (const Sign& sign : kSigns) {
    if (!reader.accept(sign.text)) continue;
    const Formula right = reader.terms();
    reader.finish();
    return {(left - right) * sign.factor - sign.least, sign.relation};
  }
  reader.refuse("==, !=, <=, >=, < or >");
}

}  // namespace tailfuse::ir
