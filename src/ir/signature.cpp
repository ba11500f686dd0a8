#include "ir/signature.h"

#include <bit>

namespace tailfuse::ir {

std::string signature(const Node& node) {
  std::string text;
  Shape numbers = {static_cast<Index>(node.op),
                   length(node.operands),
                   std::bit_cast<Index>(node.value),
                   static_cast<Index>(node.dtype),
                   static_cast<Index>(node.scoring.zeroed),
                   static_cast<Index>(node.precision),
                   node.must_round ? 1 : 0};
  for (const auto& [op, arguments] : node.scoring.maps)
    numbers.insert(numbers.end(),
                   {static_cast<Index>(op), arguments[0], arguments[1], arguments[2]});
  for_each_attribute<Attributes>([&](const char*, auto field) {
    const auto& value = node.attributes.*field;
    if constexpr (requires { value.size(); }) {
      numbers.push_back(length(value));
      for (const auto entry : value) numbers.push_back(std::bit_cast<Index>(entry));
    } else {
      numbers.push_back(std::bit_cast<Index>(static_cast<double>(value)));
    }
  });
  append_bytes(text, numbers);
  return text;
}

}  // namespace tailfuse::ir
