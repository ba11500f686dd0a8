// Bytes that are equal for nodes that do the same work. They are no stored format.
#pragma once

#include "ir/graph.h"

namespace tailfuse::ir {

template <class T>
void append_bytes(std::string& text, const std::vector<T>& values) {
  text += std::to_string(values.size()) + ':';
  if (!values.empty())
    text.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T));
}

// All that makes the node what it is, but for its operands and its names.
std::string signature(const Node& node);

}  // namespace tailfuse::ir
