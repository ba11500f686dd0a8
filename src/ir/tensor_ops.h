// The rows of the op table that have no formula for floats.
//
// Columns: name, kind, fewest and most operands, attributes, and optionally cost and flags.
// These internal ops have no namesake in PyTorch:
//   centred_variance  mean((x - centre)^2), where the second operand is the mean of the first
//   centred_sum_exp   sum(exp(x - centre)), where the second operand is the max of the first
//   span_sum          along its one axis, element j is the sum of window[j] elements, `stride`
//                     apart, from padding[j]
//   interpolate       upsample_linear or upsample_cubic along one axis, with `window` taps
//   attend            softmax(scoring(scale * q k^T)) v, as one stage; see ir/scoring.h
//   rotate            x * cos + swapped(x) * sin, for each head along the last axis. A head is as
//                     long as both tables, and `swapped` exchanges its halves
//   safe_softmax      a softmax that gives zeros for a row of nothing but -Inf
//   group_mean        a group norm's mean, as [samples, channels, 1, ...], or with one channel if
//                     there is one group. group_variance is its variance
//   weight_gradient   of a convolution with the kernel `window`, from its input and the gradient of
//                     its result
//   max_pool_gradient that of a pool's input, likewise. A window's first maximum takes it all
#pragma once

#define TAILFUSE_TENSOR_OPS(X)                                                            \
  X(input, source, 0, 0, "shape dtype", 0, kInternal)                                     \
  X(param, source, 0, 0, "shape dtype", 0, kInternal)                                     \
  X(constant, constant, 0, 0, "", 0, kInternal)                                           \
  X(reshape, view, 1, 1, "shape", 1, kAnyType)                                            \
  X(permute, view, 1, 1, "axes", 1, kAnyType)                                             \
  X(broadcast, view, 1, 1, "shape", 1, kAnyType)                                          \
  X(slice, view, 1, 1, "start shape stride", 1, kAnyType)                                 \
  X(concat, join, 1, 1024, "axes", 1, kAnyType)                                           \
  X(pad, gather, 1, 1, "before after fill")                                               \
  X(reflect_pad, gather, 1, 1, "before after")                                            \
  X(replicate_pad, gather, 1, 1, "before after")                                          \
  X(circular_pad, gather, 1, 1, "before after")                                           \
  X(upsample, gather, 1, 1, "shape")                                                      \
  X(linear, contraction, 2, 3, "")                                                        \
  X(conv, contraction, 2, 3, "stride padding dilation groups")                            \
  X(conv_transpose, contraction, 2, 3, "stride padding output_padding dilation groups")   \
  X(sum, reduce, 1, 1, "axes keepdim", 2, kIntegers)                                      \
  X(mean, reduce, 1, 1, "axes keepdim", 2)                                                \
  X(max, reduce, 1, 1, "axes keepdim", 3, kAnyType)                                       \
  X(min, reduce, 1, 1, "axes keepdim", 3, kAnyType)                                       \
  X(centred_variance, reduce, 2, 2, "axes keepdim", 4, kInternal)                         \
  X(centred_sum_exp, reduce, 2, 2, "axes keepdim", 18, kInternal)                         \
  X(max_pool, window, 1, 1, "window stride padding dilation ceil_mode", 3)                \
  X(min_pool, window, 1, 1, "window stride padding dilation ceil_mode", 3, kInternal)     \
  X(avg_pool, window, 1, 1, "window stride padding ceil_mode count_include_pad")          \
  X(adaptive_avg_pool, window, 1, 1, "shape")                                             \
  X(adaptive_max_pool, window, 1, 1, "shape", 3)                                          \
  X(span_sum, window, 1, 1, "axes window padding stride", 2, kInternal)                   \
  X(variance, composite, 1, 1, "axes keepdim")                                            \
  X(logsumexp, composite, 1, 1, "axes keepdim")                                           \
  X(softmax, composite, 1, 1, "axes")                                                     \
  X(log_softmax, composite, 1, 1, "axes")                                                 \
  X(layer_norm, composite, 1, 3, "axes eps")                                              \
  X(group_norm, composite, 1, 3, "groups eps")                                            \
  X(instance_norm, composite, 1, 3, "eps")                                                \
  X(batch_norm, composite, 1, 3, "eps")                                                   \
  X(bitwise_and, map, 2, 2, "", 1, kBitwise | kBools)                                     \
  X(bitwise_or, map, 2, 2, "", 1, kBitwise | kBools)                                      \
  X(bitwise_xor, map, 2, 2, "", 1, kBitwise | kBools)                                     \
  X(bitwise_not, map, 1, 1, "", 1, kBitwise | kBools)                                     \
  X(shift_left, map, 2, 2, "", 1, kBitwise)                                               \
  X(shift_right, map, 2, 2, "", 1, kBitwise)                                              \
  X(matmul, contraction, 2, 2, "", 1, kFormat3)                                           \
  X(cast, routine, 1, 1, "dtype", 1, kFormat3 | kAnyType)                                 \
  X(arange, routine, 0, 0, "start shape stride", 1, kFormat3)                             \
  X(full, routine, 0, 0, "fill shape dtype", 1, kFormat3)                                 \
  X(embedding, routine, 2, 2, "", 1, kFormat3 | kAnyType)                                 \
  X(index_select, routine, 2, 2, "axes", 1, kFormat3 | kAnyType)                          \
  X(gather, routine, 2, 2, "axes", 1, kFormat3 | kAnyType)                                \
  X(index, routine, 2, 9, "axes", 1, kFormat3 | kAnyType)                                 \
  X(index_put, routine, 3, 10, "axes accumulate", 1, kFormat3 | kAnyType)                 \
  X(prod, routine, 1, 1, "axes keepdim", 1, kFormat3 | kIntegers)                         \
  X(argmax, routine, 1, 1, "axes keepdim", 1, kFormat3 | kAnyType)                        \
  X(argmin, routine, 1, 1, "axes keepdim", 1, kFormat3 | kAnyType)                        \
  X(cumsum, routine, 1, 1, "axes", 1, kFormat3 | kIntegers)                               \
  X(cumprod, routine, 1, 1, "axes", 1, kFormat3 | kIntegers)                              \
  X(interpolate, routine, 1, 1, "axes window shape align_corners scale", 1, kInternal)    \
  X(rotate, rotation, 3, 3, "", 3, kInternal)                                             \
  X(attend, routine, 3, 64, "scale", 1, kInternal)                                        \
  X(triu, composite, 1, 1, "diagonal", 1, kFormat3 | kAnyType)                            \
  X(tril, composite, 1, 1, "diagonal", 1, kFormat3 | kAnyType)                            \
  X(flip, composite, 1, 1, "axes", 1, kFormat3 | kAnyType)                                \
  X(roll, composite, 1, 1, "axes shift", 1, kFormat3 | kAnyType)                          \
  X(upsample_linear, composite, 1, 1, "shape align_corners scale", 1, kFormat3)           \
  X(upsample_cubic, composite, 1, 1, "shape align_corners scale", 1, kFormat3)            \
  X(attention, composite, 3, 4, "causal diagonal scale", 1, kFormat3)                     \
  X(safe_softmax, composite, 1, 1, "axes", 1, kInternal)                                  \
  X(group_mean, composite, 1, 1, "groups", 1, kPrivate)                                   \
  X(group_variance, composite, 1, 1, "groups", 1, kPrivate)                               \
  X(weight_gradient, routine, 2, 2, "window stride padding dilation groups", 1, kPrivate) \
  X(max_pool_gradient, routine, 2, 2, "window stride padding dilation ceil_mode", 1, kPrivate)
