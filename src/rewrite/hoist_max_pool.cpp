// max_pool(f(x)) == f(max_pool(x)) where f never falls, and f(min_pool(x)) where it never rises,
// so f runs on the pooled values only. f must be the same across a window and make no NaN.
#include <cmath>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {
namespace {

enum class Slope : std::uint8_t { unknown, rising, falling };

Slope slope_of_scaling(Editor& editor, Id factor) {
  if (editor.ensure(factor, Condition::positive_and_finite)) return Slope::rising;
  const Node& number = editor[factor];
  return number.op == Op::constant && static_cast<float>(number.value) < 0 &&
                 editor.ensure(factor, Condition::finite)
             ? Slope::falling
             : Slope::unknown;
}

// Whether no value is infinite, whatever the graph's inputs are.
bool is_bounded(const Editor& editor, Id id, double factor = 1) {
  const Node& node = editor[id];
  if (node.op == Op::tanh || node.op == Op::sigmoid || node.op == Op::hardsigmoid)
    return std::abs(factor) < 1e30;
  if (node.op != Op::mul) return false;
  const Node& scale = editor[node.operands[1]];
  return scale.op == Op::constant &&
         is_bounded(editor, node.operands[0], factor * std::max(std::abs(scale.value), 1.0));
}

// How `f` follows its operand at `position`.
Slope slope(Editor& editor, const Node& f, int position) {
  switch (f.op) {
    case Op::neg:
      return Slope::falling;
    case Op::minimum:
    case Op::maximum:
      return Slope::rising;
    case Op::add:
    case Op::sub:  // An infinite addend would turn the opposite infinity into NaN.
      if (!is_bounded(editor, f.operands[position]) &&
          !editor.ensure(f.operands[1 - position], Condition::finite))
        return Slope::unknown;
      return f.op == Op::sub && position == 1 ? Slope::falling : Slope::rising;
    case Op::mul:
      return slope_of_scaling(editor, f.operands[1 - position]);
    case Op::mul_add:
    case Op::sub_mul: {
      const int factor = f.op == Op::mul_add ? 1 : 2;
      if (position != 0 || !editor.ensure(f.operands[3 - factor], Condition::finite))
        return Slope::unknown;
      return slope_of_scaling(editor, f.operands[factor]);
    }
    case Op::div:
      return position == 0 ? slope_of_scaling(editor, f.operands[1]) : Slope::unknown;
    case Op::leaky_relu:
    case Op::elu:
      return position == 0 && editor.ensure(f.operands[1], Condition::positive_and_finite)
                 ? Slope::rising
                 : Slope::unknown;
    default:
      return position == 0 && (ir::info(f.op).flags & ir::kRising) != 0 ? Slope::rising
                                                                        : Slope::unknown;
  }
}

// The one operand of `f` that changes within a window, or -1.
int pooled_operand(const Editor& editor, const Node& f, const Shape& axes) {
  int found = -1;
  for (int i = 0; i < length(f.operands); ++i) {
    const Node& operand = editor[f.operands[i]];
    if (!varies_along(operand, f.rank(), axes)) continue;
    if (found >= 0 || operand.shape != f.shape) return -1;
    found = i;
  }
  return found;
}

}  // namespace

std::optional<Id> hoist_max_pool(Editor& editor, const Node& node) {
  if (node.op != Op::max_pool) return std::nullopt;
  const Attributes& at = node.attributes;
  for (int i = 0; i < length(at.window); ++i) {
    // Such a window can miss the input altogether, and must then give -Inf, not f(-Inf).
    if (at.dilation[i] > 1 && at.padding[i] > 0) return std::nullopt;
  }
  const Shape axes = axis_range(node.rank() - length(at.window), node.rank());

  std::vector<std::pair<Node, int>> passed;
  Id x = node.operands[0];
  bool flipped = false;
  while (editor[x].kind() == Kind::map && editor.has_one_user(x)) {
    const Node& f = editor[x];
    const int position = pooled_operand(editor, f, axes);
    const Slope direction = position < 0 ? Slope::unknown : slope(editor, f, position);
    if (direction == Slope::unknown) break;
    flipped = flipped != (direction == Slope::falling);
    passed.emplace_back(f, position);
    x = f.operands[position];
  }
  if (passed.empty()) return std::nullopt;

  Id result = editor.add(flipped ? Op::min_pool : Op::max_pool, {x}, at);
  std::vector<std::string_view> names;
  for (; !passed.empty(); passed.pop_back()) {
    auto& [f, position] = passed.back();
    f.operands[position] = result;
    result = editor.add(f.op, f.operands);
    names.push_back(ir::info(f.op).name);
  }
  editor.note(concat("the pool runs before ", join(names)));
  return result;
}

}  // namespace tailfuse::rewrite
