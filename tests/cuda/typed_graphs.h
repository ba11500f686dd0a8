// Between them, these need every kernel that came with format 3. The emulator runs them, and NVRTC
// compiles them.
#pragma once

#include <array>

namespace tailfuse::testing {

inline constexpr const char* kTypedMaps = R"(
  i = input i64[7, 9]
  u = input u8[7, 9]
  x = input f32[7, 9]
  b = input bool[7, 9]
  j = input i32[1, 9]
  a = mul(i, -3)
  q = floor_divide(a, -7)
  r = remainder(a, 10)
  p = pow(a, r)
  s = shift_right(p, r)
  low = cast(s, dtype=i32)
  both = sub(low, j)
  byte = cast(both, dtype=u8)
  sum = add(byte, u)
  small = less(sum, 100)
  other = bitwise_not(small)
  odd = bitwise_xor(other, b)
  chosen = where(odd, i, 9007199254740992)
  f = cast(sum, dtype=f32)
  g = mul(x, f)
  whole = cast(g, dtype=i32)
  truth = cast(g, dtype=bool)
  above = greater_equal(g, 0.5)
  return q, both, odd, chosen, whole, truth, above)";

inline constexpr const char* kIndexOps = R"(
  ids = input i64[2, 3] ~ uniform(0, 4)
  back = input i32[3] ~ uniform(-5, 5)
  one = input i32[] ~ uniform(-3, 3)
  table = param f32[4, 5]
  bytes = input u8[2, 4, 5]
  rows = embedding(table, ids)
  bent = tanh(rows)
  picked = index(bytes, ids, back, axes=1)
  steps = arange(shape=[3], start=[3], stride=[-1])
  flat = reshape(picked, shape=[2, 6])
  taken = gather(flat, ids, axes=1)
  single = index(steps, one, axes=0)
  added = index_put(table, bent, ids, axes=0, accumulate=true)
  seven = full(shape=[2, 1], fill=7, dtype=u8)
  joined = concat(seven, taken, axes=1)
  return added, single, joined)";

inline constexpr const char* kLines = R"(
  x = input f32[4, 70]
  i = input i32[3, 40]
  b = input bool[3, 5]
  first = argmax(x, axes=1)
  sums = cumsum(x, axes=0)
  least = argmin(sums, axes=0)
  running = cumprod(i, axes=1)
  total = sum(running, axes=1)
  all = min(b, axes=1)
  return first, sums, least, total, all)";

inline constexpr const char* kBlends = R"(
  q = input f32[2, 2, 5, 4]
  k = input f32[2, 1, 6, 4]
  y = attention(q, k, k, causal=true, diagonal=-1)
  wide = upsample_cubic(y, shape=[5, 7], scale=[1, 1.8])
  out = upsample_linear(wide, shape=[3, 7], align_corners=true)
  return out)";

inline constexpr const char* kFusedMaps = R"(
  x = input f32[5, 16]
  w = param f32[24, 16]
  z = input f32[6, 24]
  y = linear(x, w)
  s = sin(y)
  e = erf(s)
  big = greater(y, 0.5)
  out = where(big, e, -2)
  c = cos(z)
  size = abs(c)
  p = pow(size, 1.5)
  r = fmod(c, 0.75)
  low = less(r, 0.125)
  hidden = where(low, -inf, p)
  weights = softmax(hidden)
  return out, weights)";

inline constexpr std::array kTypedGraphs = {kTypedMaps, kIndexOps, kLines, kBlends, kFusedMaps};

}  // namespace tailfuse::testing
