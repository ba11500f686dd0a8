// x / c == x * (1 / c) within 1.5 ulp, where c and 1 / c are normal float32 numbers.
#include <cmath>

#include "rewrite/rules.h"

namespace tailfuse::rewrite {

std::optional<Id> multiply_by_reciprocal(Editor& editor, const Node& node) {
  if (node.op != Op::div) return std::nullopt;
  const Node& divisor = editor[node.operands[1]];
  const auto c = static_cast<float>(divisor.value);
  if (divisor.op != Op::constant || !std::isnormal(c) || !std::isnormal(1 / c)) return std::nullopt;
  editor.note(concat("a division by ", divisor.value, " becomes a product"));
  return editor.add(Op::mul, {node.operands[0], editor.constant(1 / divisor.value)});
}

}  // namespace tailfuse::rewrite
