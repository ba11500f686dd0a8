#include "ir/op.h"

#include <algorithm>
#include <array>

namespace tailfuse::ir {
namespace {

#define TAILFUSE_MAP_ROW(name, operands, cost, slope, flags) \
  {Op::name, #name, Kind::map, operands, operands, "", cost, flags, slope},
#define TAILFUSE_TENSOR_ROW(name, kind, ...) {Op::name, #name, Kind::kind, __VA_ARGS__},

// In the order of the enum.
constexpr std::array kOps = std::to_array<OpInfo>(
    {TAILFUSE_MAP_OPS(TAILFUSE_MAP_ROW) TAILFUSE_TENSOR_OPS(TAILFUSE_TENSOR_ROW)});

}  // namespace

bool OpInfo::takes(std::string_view attribute) const {
  for (std::string_view rest = attributes; !rest.empty();) {
    const std::string_view word = rest.substr(0, rest.find(' '));
    if (word == attribute) return true;
    rest.remove_prefix(std::min(word.size() + 1, rest.size()));
  }
  return false;
}

std::span<const OpInfo> all_ops() { return kOps; }

const OpInfo& info(Op op) { return kOps[static_cast<std::size_t>(op)]; }

std::optional<Op> find_op(std::string_view name) {
  for (const OpInfo& row : kOps) {
    if (row.name == name && (row.flags & kInternal) == 0) return row.op;
  }
  return std::nullopt;
}

std::optional<Op> find_op_for_front_end(std::string_view name) {
  const auto found = std::ranges::find(kOps, name, &OpInfo::name);
  return found != kOps.end() && found->has(kPrivate) ? found->op : find_op(name);
}

}  // namespace tailfuse::ir
