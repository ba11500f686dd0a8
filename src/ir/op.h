// The op table: every op's name, kind, operands and attributes.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "ir/map_ops.h"

namespace tailfuse::ir {

enum class Op : std::uint8_t {
#define TAILFUSE_NAME(name, ...) name,
  TAILFUSE_MAP_OPS(TAILFUSE_NAME)  // First, so that a map op indexes the table of map kernels.
#undef TAILFUSE_NAME
  input,
  param,
  constant,
  reshape,
  permute,
  broadcast,
  slice,
  concat,
  pad,
  reflect_pad,
  replicate_pad,
  circular_pad,
  upsample,
  linear,
  conv,
  conv_transpose,
  sum,
  mean,
  max,
  min,
  centred_variance,  // mean((x - centre)^2), where the second operand is the mean of the first.
  centred_sum_exp,   // sum(exp(x - centre)), where the second operand is the max of the first.
  max_pool,
  min_pool,
  avg_pool,
  adaptive_avg_pool,
  adaptive_max_pool,
  // Along its one axis, element j is the sum of window[j] elements, `stride` apart, from
  // padding[j].
  span_sum,
  variance,
  logsumexp,
  softmax,
  log_softmax,
  layer_norm,
  group_norm,
  instance_norm,
  batch_norm,
};

// Lowering turns every composite into maps and reductions.
enum class Kind : std::uint8_t {
  source,
  constant,
  view,
  join,    // Its operands are written into its memory, so it has no work of its own.
  gather,  // Each index along an axis reads one index of the operand, or else a number.
  contraction,
  map,
  reduce,
  window,
  composite
};

enum Flag : std::uint8_t { kRising = 1, kInternal = 2 };

struct OpInfo {
  Op op;
  std::string_view name;
  Kind kind;
  int min_operands;
  int max_operands;
  std::string_view attributes;  // Their names, separated by spaces.
  int cost = 1;
  unsigned flags = 0;

  bool takes(std::string_view attribute) const;
};

std::span<const OpInfo> all_ops();
const OpInfo& info(Op op);

inline bool is_adaptive(Op op) {
  return op == Op::adaptive_avg_pool || op == Op::adaptive_max_pool;
}

// Finds an op that users may apply: no source, constant or internal op.
std::optional<Op> find_op(std::string_view name);

}  // namespace tailfuse::ir
