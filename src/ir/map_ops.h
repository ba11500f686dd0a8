// The pointwise rows of the op table. Each has a formula of the same name in src/math and a line
// in src/reference/pointwise.cpp.
//
// Columns: name, operands, cost in vector instructions, and flags:
//   kRising    never falls as its first operand grows, and turns no number into NaN, whatever
//              finite values the other operands have
//   kInternal  made by rewrites only, and no part of the graph format
#pragma once

#define TAILFUSE_MAP_OPS(X)     \
  X(copy, 1, 0, kRising)        \
  X(neg, 1, 1, 0)               \
  X(abs, 1, 1, 0)               \
  X(sqrt, 1, 12, 0)             \
  X(rsqrt, 1, 20, 0)            \
  X(exp, 1, 16, kRising)        \
  X(log, 1, 28, 0)              \
  X(relu, 1, 1, kRising)        \
  X(sigmoid, 1, 20, kRising)    \
  X(tanh, 1, 20, kRising)       \
  X(silu, 1, 20, 0)             \
  X(mish, 1, 24, 0)             \
  X(gelu, 1, 28, 0)             \
  X(gelu_tanh, 1, 24, 0)        \
  X(hardsigmoid, 1, 4, kRising) \
  X(hardswish, 1, 5, 0)         \
  X(add, 2, 1, kRising)         \
  X(sub, 2, 1, kRising)         \
  X(mul, 2, 1, 0)               \
  X(div, 2, 8, 0)               \
  X(minimum, 2, 3, kRising)     \
  X(maximum, 2, 3, kRising)     \
  X(leaky_relu, 2, 3, 0)        \
  X(elu, 2, 18, 0)              \
  X(hardshrink, 2, 3, 0)        \
  X(threshold, 3, 3, 0)         \
  X(clamp, 3, 6, kRising)       \
  X(softplus, 3, 44, 0)         \
  X(mul_add, 3, 1, kInternal)   \
  X(sub_mul, 3, 2, kInternal)
