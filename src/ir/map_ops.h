// The pointwise rows of the op table. Each has a formula of the same name in src/math and a line
// in src/reference/pointwise.cpp.
//
// Columns: name, operands, cost in vector instructions, steepest slope in the first operand, and
// flags. A slope that depends on values is kVaries, and has its rule in src/budget/slopes.cpp.
// The flags are:
//   kRising    never falls as its first operand grows, and turns no number into NaN, whatever
//              finite values the other operands have
//   kGate      like a ReLU, has a slope of about 1 where it is positive, and about 0 elsewhere
//   kSoftGate  a gate whose typical slope is that of a swish
//   kJumps     has steps, between which it may be flat
//   kIntegers  also takes integers, with a formula in src/math/integers.h; likewise kBools
//   kCompares  gives a bool
//   kFormat3   came with that version of the graph format
//   kInternal  made by rewrites only, and no part of the graph format
//   kPrivate   no part of it either, but a front end may apply it
#pragma once

#define TAILFUSE_MAP_OPS(X)                                \
  X(copy, 1, 0, 1, kRising | kAnyType)                     \
  X(neg, 1, 1, 1, kIntegers)                               \
  X(abs, 1, 1, 1, kIntegers)                               \
  X(sqrt, 1, 12, kVaries, 0)                               \
  X(rsqrt, 1, 20, kVaries, 0)                              \
  X(exp, 1, 16, kVaries, kRising)                          \
  X(log, 1, 28, kVaries, 0)                                \
  X(relu, 1, 1, 1, kRising | kGate | kIntegers)            \
  X(sigmoid, 1, 20, 0.25, kRising)                         \
  X(tanh, 1, 20, 1, kRising)                               \
  X(silu, 1, 20, 1.1, kSoftGate)                           \
  X(mish, 1, 24, 1.13, kGate)                              \
  X(gelu, 1, 28, 1.13, kGate)                              \
  X(gelu_tanh, 1, 24, 1.13, kGate)                         \
  X(hardsigmoid, 1, 4, 1.0 / 6, kRising)                   \
  X(hardswish, 1, 5, 1.5, kSoftGate)                       \
  X(add, 2, 1, 1, kRising | kIntegers)                     \
  X(sub, 2, 1, 1, kRising | kIntegers)                     \
  X(mul, 2, 1, kVaries, kIntegers)                         \
  X(div, 2, 8, kVaries, 0)                                 \
  X(minimum, 2, 3, 1, kRising | kAnyType)                  \
  X(maximum, 2, 3, 1, kRising | kAnyType)                  \
  X(leaky_relu, 2, 3, kVaries, 0)                          \
  X(elu, 2, 18, kVaries, 0)                                \
  X(hardshrink, 2, 3, 1, 0)                                \
  X(threshold, 3, 3, 1, 0)                                 \
  X(clamp, 3, 6, 1, kRising | kIntegers)                   \
  X(softplus, 3, 44, 1, 0)                                 \
  X(sin, 1, 30, 1, kFormat3)                               \
  X(cos, 1, 30, 1, kFormat3)                               \
  X(tan, 1, 68, kVaries, kFormat3)                         \
  X(atan, 1, 30, 1, kFormat3)                              \
  X(erf, 1, 36, 1.13, kFormat3)                            \
  X(log1p, 1, 44, kVaries, kFormat3)                       \
  X(expm1, 1, 32, kVaries, kFormat3)                       \
  X(floor, 1, 9, 1, kFormat3 | kJumps)                     \
  X(ceil, 1, 11, 1, kFormat3 | kJumps)                     \
  X(round, 1, 6, 1, kFormat3 | kJumps)                     \
  X(trunc, 1, 9, 1, kFormat3 | kJumps)                     \
  X(sign, 1, 4, 1, kFormat3 | kJumps | kIntegers)          \
  X(pow, 2, 90, kVaries, kFormat3 | kIntegers)             \
  X(floor_divide, 2, 60, 1, kFormat3 | kJumps | kIntegers) \
  X(trunc_divide, 2, 17, 1, kFormat3 | kJumps | kIntegers) \
  X(remainder, 2, 44, 1, kFormat3 | kJumps | kIntegers)    \
  X(fmod, 2, 40, 1, kFormat3 | kJumps | kIntegers)         \
  X(equal, 2, 2, 1, kComparison)                           \
  X(not_equal, 2, 2, 1, kComparison)                       \
  X(less, 2, 2, 1, kComparison)                            \
  X(less_equal, 2, 2, 1, kComparison)                      \
  X(greater, 2, 2, 1, kComparison)                         \
  X(greater_equal, 2, 2, 1, kComparison)                   \
  X(where, 3, 2, 1, kFormat3 | kAnyType)                   \
  X(to_bfloat16, 1, 7, 1, kRising | kInternal)             \
  X(to_float16, 1, 10, 1, kRising | kInternal)             \
  X(mul_add, 3, 1, kVaries, kPrivate)                      \
  X(sub_mul, 3, 2, kVaries, kPrivate)                      \
  X(pass_above, 3, 2, 1, kPrivate)                         \
  X(leak_below, 3, 3, 1, kPrivate)                         \
  X(gelu_slope, 1, 48, 0.8, kPrivate)
