// The rows of the op table that are not pointwise.
//
// Columns: name, kind, fewest and most operands, attributes, and optionally cost and flags.
// Three internal ops have no namesake in PyTorch:
//   centred_variance  mean((x - centre)^2), where the second operand is the mean of the first
//   centred_sum_exp   sum(exp(x - centre)), where the second operand is the max of the first
//   span_sum          along its one axis, element j is the sum of window[j] elements, `stride`
//                     apart, from padding[j]
#pragma once

#define TAILFUSE_TENSOR_OPS(X)                                                          \
  X(input, source, 0, 0, "shape", 0, kInternal)                                         \
  X(param, source, 0, 0, "shape", 0, kInternal)                                         \
  X(constant, constant, 0, 0, "", 0, kInternal)                                         \
  X(reshape, view, 1, 1, "shape")                                                       \
  X(permute, view, 1, 1, "axes")                                                        \
  X(broadcast, view, 1, 1, "shape")                                                     \
  X(slice, view, 1, 1, "start shape stride")                                            \
  X(concat, join, 1, 1024, "axes")                                                      \
  X(pad, gather, 1, 1, "before after fill")                                             \
  X(reflect_pad, gather, 1, 1, "before after")                                          \
  X(replicate_pad, gather, 1, 1, "before after")                                        \
  X(circular_pad, gather, 1, 1, "before after")                                         \
  X(upsample, gather, 1, 1, "shape")                                                    \
  X(linear, contraction, 2, 3, "")                                                      \
  X(conv, contraction, 2, 3, "stride padding dilation groups")                          \
  X(conv_transpose, contraction, 2, 3, "stride padding output_padding dilation groups") \
  X(sum, reduce, 1, 1, "axes keepdim", 2)                                               \
  X(mean, reduce, 1, 1, "axes keepdim", 2)                                              \
  X(max, reduce, 1, 1, "axes keepdim", 3)                                               \
  X(min, reduce, 1, 1, "axes keepdim", 3)                                               \
  X(centred_variance, reduce, 2, 2, "axes keepdim", 4, kInternal)                       \
  X(centred_sum_exp, reduce, 2, 2, "axes keepdim", 18, kInternal)                       \
  X(max_pool, window, 1, 1, "window stride padding dilation ceil_mode", 3)              \
  X(min_pool, window, 1, 1, "window stride padding dilation ceil_mode", 3, kInternal)   \
  X(avg_pool, window, 1, 1, "window stride padding ceil_mode count_include_pad")        \
  X(adaptive_avg_pool, window, 1, 1, "shape")                                           \
  X(adaptive_max_pool, window, 1, 1, "shape", 3)                                        \
  X(span_sum, window, 1, 1, "axes window padding stride", 2, kInternal)                 \
  X(variance, composite, 1, 1, "axes keepdim")                                          \
  X(logsumexp, composite, 1, 1, "axes keepdim")                                         \
  X(softmax, composite, 1, 1, "axes")                                                   \
  X(log_softmax, composite, 1, 1, "axes")                                               \
  X(layer_norm, composite, 1, 3, "axes eps")                                            \
  X(group_norm, composite, 1, 3, "groups eps")                                          \
  X(instance_norm, composite, 1, 3, "eps")                                              \
  X(batch_norm, composite, 1, 3, "eps")
