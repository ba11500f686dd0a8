// The op table: every op's name, kind, operands and attributes.
#pragma once

#include <cstdint>
#include <limits>
#include <optional>
#include <span>
#include <string_view>

#include "ir/map_ops.h"
#include "ir/tensor_ops.h"
#include "tailfuse/types.h"

namespace tailfuse::ir {

enum class Op : std::uint8_t {
#define TAILFUSE_NAME(name, ...) name,
  TAILFUSE_MAP_OPS(TAILFUSE_NAME)  // First, so that a map op indexes the table of map kernels.
  TAILFUSE_TENSOR_OPS(TAILFUSE_NAME)
#undef TAILFUSE_NAME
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
  rotation,  // Like a map, but it pairs elements along the last axis.
  routine,   // It works on whole tensors in memory, and so has no tail.
  composite
};

enum Flag : std::uint16_t {
  kRising = 1,
  kInternal = 2,
  kGate = 4,
  kSoftGate = 8,
  kJumps = 16,
  kIntegers = 32,
  kBools = 64,
  kNoFloats = 128,
  kCompares = 256,
  kFormat3 = 512,
  kForFrontEnds = 1024,
  kPrivate = kInternal | kForFrontEnds,
  kAnyType = kIntegers | kBools,
  kComparison = kFormat3 | kJumps | kAnyType | kCompares,
  kBitwise = kFormat3 | kIntegers | kNoFloats
};

inline constexpr double kVaries = std::numeric_limits<double>::infinity();

struct OpInfo {
  Op op;
  std::string_view name;
  Kind kind;
  int min_operands;
  int max_operands;
  std::string_view attributes;  // Their names, separated by spaces.
  int cost = 1;
  unsigned flags = 0;
  double slope = 1;

  bool takes(std::string_view attribute) const;
  bool has(Flag flag) const { return (flags & flag) == flag; }
  // Whether users may apply it to floats alone, and get a float for each element.
  bool maps_floats() const {
    return kind == Kind::map && (flags & (kInternal | kNoFloats | kCompares)) == 0 &&
           op != Op::where;
  }
};

std::span<const OpInfo> all_ops();
const OpInfo& info(Op op);

inline bool is_adaptive(Op op) {
  return op == Op::adaptive_avg_pool || op == Op::adaptive_max_pool;
}

// The map that rounds a float to this type. What it gives is stored in that type.
inline Op conversion_to(Dtype dtype) {
  return dtype == Dtype::bfloat16  ? Op::to_bfloat16
         : dtype == Dtype::float16 ? Op::to_float16
                                   : Op::copy;
}

inline bool rounds_to_16_bits(Op op) { return op == Op::to_bfloat16 || op == Op::to_float16; }

// On integers, a second operand of 0 is then an error.
inline bool divides(Op op) {
  return op == Op::floor_divide || op == Op::trunc_divide || op == Op::remainder || op == Op::fmod;
}

// The position of its first operand that holds indices, or 0 if it has none.
inline int first_indices(Op op) {
  if (op == Op::index_put) return 2;
  const bool reads =
      op == Op::embedding || op == Op::index_select || op == Op::gather || op == Op::index;
  return reads ? 1 : 0;
}

// Whether it takes the input of a layer, and the gradient of that layer's result.
inline bool is_gradient(Op op) { return op == Op::weight_gradient || op == Op::max_pool_gradient; }

// Finds an op that users may apply: no source, constant or internal op.
std::optional<Op> find_op(std::string_view name);
// The same, or one that only front ends may.
std::optional<Op> find_op_for_front_end(std::string_view name);

}  // namespace tailfuse::ir
