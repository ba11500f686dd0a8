// A convolution whose every output channel reads one input channel. It is bound by memory, so it
// uses no tensor cores, and is exact float32 as PyTorch's is.
#pragma once

#include "cuda/kernels/generic.h"

namespace tailfuse::cuda {

// A thread makes `kStrip` outputs below one another. It loads each of its weights and inputs once,
// and neighbouring threads take neighbouring columns, or channels if those lie side by side.
// Calls finish(point, sum).
template <Convolution kConv, int kRank, int kStrip, bool kChannelsLast, class Finish>
TAILFUSE_INLINE void convolve_depthwise(const Arguments& args, Finish finish) {
  constexpr Long kChannels = kConv.x.extent.c * kConv.w.extent.n;
  constexpr Long kStrips = blocks_of(kConv.h.output, kStrip);
  constexpr int kTall = kConv.h.kernel, kWide = kConv.width.kernel;
  constexpr int kReach = (kStrip - 1) * kConv.h.stride + (kTall - 1) * kConv.h.dilation + 1;
  using Threads = Box<kConv.x.extent.n, kChannelsLast ? 1 : kChannels, kConv.d.output, kStrips,
                      kConv.width.output, kChannelsLast ? kChannels : 1>;
  for_each_point<Threads>([&](const Point<6>& own) {
    const auto channel = static_cast<unsigned>(own.at[kChannelsLast ? 5 : 1]);
    const unsigned group = channel / static_cast<unsigned>(kConv.w.extent.n);
    const int top = static_cast<int>(own.at[3] * kStrip * kConv.h.stride - kConv.h.padding);
    const int left = static_cast<int>(own.at[4] * kConv.width.stride - kConv.width.padding);
    float sums[kStrip] = {};
    TAILFUSE_ROLLED
    for (int i = 0; i < kConv.d.kernel; ++i) {
      const Long z = source<kConv.d>(own.at[2], i);
      if (z < 0) continue;
      const auto* const x = ptx::opaque(address<kConv.x>(args, own.at[0], group, z, top, left));
      const auto* const w =
          ptx::opaque(address<kConv.w>(args, channel - group * kConv.w.extent.n, 0, i, 0, 0) +
                      group * kConv.w_group_stride);
      TAILFUSE_UNROLL
      for (int k = 0; k < kWide; ++k) {
        const int across = k * static_cast<int>(kConv.width.dilation);
        const bool has_column = static_cast<unsigned>(left + across) < kConv.width.input;
        float weights[kTall];
        TAILFUSE_UNROLL
        for (int j = 0; j < kTall; ++j)
          weights[j] = read_constant(w + j * kConv.w.stride.h + k * kConv.w.stride.w);
        TAILFUSE_UNROLL
        for (int y = 0; y < kReach; ++y) {
          if (!has_column || static_cast<unsigned>(top + y) >= kConv.h.input) continue;
          const float value = read_constant(x + y * kConv.x.stride.h + across * kConv.x.stride.w);
          TAILFUSE_UNROLL
          for (int j = 0; j < kTall; ++j) {
            const Long moved = y - j * kConv.h.dilation;
            if (moved >= 0 && moved % kConv.h.stride == 0 && moved / kConv.h.stride < kStrip)
              sums[moved / kConv.h.stride] += weights[j] * value;
          }
        }
      }
    }
    TAILFUSE_UNROLL
    for (int y = 0; y < kStrip; ++y) {
      const Long row = own.at[3] * kStrip + y;
      if (kConv.h.output % kStrip != 0 && row >= kConv.h.output) break;
      Point<kRank> at = moved_to(Point<kRank>{}, own.at[2], row, own.at[4]);
      at.at[0] = own.at[0];
      at.at[1] = channel;
      finish(at, Real(sums[y]));
    }
  });
}

}  // namespace tailfuse::cuda
