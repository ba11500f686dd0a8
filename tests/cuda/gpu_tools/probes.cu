// One small kernel for each group of wrappers in ptx.h. Slot 0 is the input and slot 1 the output,
// and a GPU must give what the emulator gives. probes.py defines TAILFUSE_PROBE_WGMMA.
#include "cuda/kernels/cores.h"

namespace tailfuse::cuda {

inline constexpr int kPoolPackets = 1024;

class Probe {
 public:
  TAILFUSE_INLINE explicit Probe(const Arguments& args) : args_(args) {}

  TAILFUSE_INLINE const float* input() const { return slot(args_, 0); }
  TAILFUSE_INLINE float number(int i) const {
    return ptx::load_constant(input() + i * kWarpgroup + ptx::thread_index());
  }
  TAILFUSE_INLINE void put(unsigned bits) {
    ptx::store(slot<unsigned>(args_, 1) + count_++ * kWarpgroup + ptx::thread_index(), bits);
  }
  TAILFUSE_INLINE void put(float x) { put(ptx::to_bits(x)); }

  // Fills shared memory with the input, in 16 bits.
  template <bool kBfloat>
  TAILFUSE_INLINE void fill_pool() const {
    ptx::sync_block();
    for (int i = ptx::thread_index(); i < kPoolPackets; i += kWarpgroup) {
      float x[kOctet];
      ptx::load_constant_four(input() + kOctet * i, x);
      ptx::load_constant_four(input() + kOctet * i + 4, x + 4);
      Packet packet;
      TAILFUSE_UNROLL
      for (int k = 0; k < 4; ++k) {
        packet.pairs[k] = kBfloat ? ptx::to_bfloat_pair(x[2 * k], x[2 * k + 1])
                                  : ptx::to_half_pair(x[2 * k], x[2 * k + 1]);
      }
      ptx::store_shared(ptx::shared_base() + i * kPacketBytes, packet);
    }
#if TAILFUSE_PROBE_WGMMA
    ptx::fence_async_proxy();
#endif
    ptx::sync_block();
  }

 private:
  const Arguments& args_;
  int count_ = 0;
};

TAILFUSE_KERNEL(exact_arithmetic, kWarpgroup) {
  Probe probe(args);
  for (int i = 0; i < 32; ++i) {
    const float x = probe.number(2 * i);
    const float y = probe.number(2 * i + 1);
    probe.put(ptx::max_or_nan(ptx::absolute(x), y));
    probe.put(ptx::min_or_nan(x, y));
    probe.put(ptx::max_or_nan(ptx::multiply(x, y) + x, y));  // This makes all NaNs alike.
    probe.put(ptx::max_or_nan(ptx::multiply_add(x, y, x), y));
    probe.put(ptx::to_half_pair(x, y));
    probe.put(ptx::to_bfloat_pair(x, y));
    probe.put(
        ptx::max_or_nan(ptx::from_half(static_cast<unsigned short>(ptx::to_half_pair(x, y))), y));
    probe.put(ptx::join_halves(ptx::to_bits(x), ptx::to_bits(y), i % 2 == 0));
    probe.put(ptx::widen_range<false>(0x14003C00, ptx::to_half_pair(x, y)));
    probe.put(ptx::widen_range<true>(0x3F800000, ptx::to_bfloat_pair(x, y)));
  }
}

// Each thread's four floats leave in both types, together and alone.
TAILFUSE_KERNEL(narrow_arithmetic, kWarpgroup) {
  Probe probe(args);
  probe.put(unsigned{ptx::load_constant(slot<unsigned short>(args, 0) + ptx::thread_index())});
  const unsigned own = ptx::shared_base() + 16 * ptx::thread_index();
  for (int i = 0; i < 16; ++i) {
    const float x[4] = {probe.number(4 * i), probe.number(4 * i + 1), probe.number(4 * i + 2),
                        probe.number(4 * i + 3)};
    ptx::store_shared(own, x);
    unsigned short* const to =
        slot<unsigned short>(args, 1) + 12 * ((i + 1) * kWarpgroup + ptx::thread_index());
    ptx::round_out<4, true>(x[0] > 0, to, own);
    ptx::round_out<4, false>(x[1] > 0, to + 4, own);
    ptx::round_out<1, true>(x[2] > 0, to + 8, own + 4);
    ptx::round_out<1, false>(x[3] > 0, to + 9, own + 8);
  }
}

TAILFUSE_KERNEL(approximate_arithmetic, kWarpgroup) {
  Probe probe(args);
  for (int i = 0; i < 32; ++i) {
    probe.put(ptx::divide(probe.number(2 * i), probe.number(2 * i + 1)));
    probe.put(ptx::square_root(probe.number(2 * i)));
    probe.put(ptx::inverse_root(probe.number(2 * i)));
    probe.put(ptx::quick_reciprocal(probe.number(2 * i)));
    // The bound on their error does not cover subnormal results.
    const float exponent = ptx::max_or_nan(probe.number(2 * i), -120);
    probe.put(ptx::power_of_two(exponent));
    probe.put(ptx::quick_power_of_two(exponent));
  }
}

TAILFUSE_KERNEL(warps, kWarpgroup) {
  Probe probe(args);
  const float x = probe.number(0);
  probe.put(ptx::ballot(x > 0));
  probe.put(ptx::any(x > 7) ? 1U : 0U);
  ptx::rarely<Rare::scaled>();
  probe.put(ptx::warp_max(ptx::to_bits(x)));
  probe.put(ptx::shuffle(x, lane_index() / 4 * 4));
  probe.put(static_cast<float>(ptx::shuffle_xor(double{x}, 5)));

  const unsigned own = ptx::shared_base() + 32 * ptx::thread_index();
  ptx::store_shared<4>(own, {x, x + 1, x + 2, x + 3});
  ptx::store_shared<2>(own + 16, {x + 4, x + 5});
  ptx::store_shared<1>(own + 24, {x + 6});
  ptx::sync_warp();
  for (int i = 0; i < 7; ++i) probe.put(ptx::load_shared((own ^ 32) + 4 * i));

  float wide[6];
  ptx::prefetch(probe.input() + ptx::thread_index());
  ptx::stream_four(ptx::opaque(probe.input() + 4 * ptx::thread_index()), wide);
  ptx::load_constant_two(probe.input() + 2 * ptx::thread_index(), wide[4], wide[5]);
  for (const float each : wide) probe.put(each);
  float* const later = slot(args, 1) + 32 * kWarpgroup + 8 * ptx::thread_index();
  ptx::copy_out<4>(x > 0, later, ptx::opaque(own ^ 32));
  ptx::copy_out<1>(x < 0, later + 5, (own ^ 32) + 20);

  unsigned* const counter = slot<unsigned>(args, 1) + 48 * kWarpgroup + ptx::thread_index();
  ptx::store(counter, ptx::to_bits(x));
  probe.put(ptx::count_up(counter));
}

// Three phases of one barrier, each with a copy that only the barrier waits for.
template <class Copy>
TAILFUSE_INLINE void probe_copies(const Arguments& args, Copy copy) {
  Probe probe(args);
  const unsigned barrier = ptx::shared_base();
  const unsigned data = barrier + kBarrierBytes;
  if (ptx::thread_index() == 0) ptx::barrier_init(barrier, 4);
#if TAILFUSE_PROBE_WGMMA
  ptx::fence_async_proxy();
#endif
  ptx::sync_block();
  ptx::barrier_wait(barrier, 1);
  for (int phase = 0; phase < 3; ++phase) {
    ptx::sync_block();
    copy(data, probe.input() + 4 * kWarpgroup * phase, barrier);
    ptx::sync_warp();
    if (lane_index() == 0) ptx::barrier_arrive(barrier);
    ptx::barrier_wait(barrier, phase % 2);
    for (int i = 0; i < 4; ++i)
      probe.put(ptx::load_shared(data + 4 * (i * kWarpgroup + ptx::thread_index())));
  }
}

TAILFUSE_KERNEL(packet_copies, kWarpgroup) {
  probe_copies(args, [](unsigned to, const float* from, unsigned barrier) {
    ptx::copy_packet_async(to + kPacketBytes * ptx::thread_index(), from + 4 * ptx::thread_index());
    ptx::barrier_track_copies(barrier);
  });
}

template <bool kBfloat>
TAILFUSE_INLINE void probe_mma(Probe& probe) {
  probe.fill_pool<kBfloat>();
  unsigned left[4];
  unsigned right[2];
  ptx::load_blocks(ptx::shared_base() + 3 * ptx::thread_index() * kPacketBytes, left);
  ptx::load_blocks(ptx::shared_base() + (500 + ptx::thread_index()) * kPacketBytes, right);
  float sums[4] = {1, 2, 3, 4};
  ptx::mma<kBfloat>(sums, left, right);
  for (const unsigned pair : left) probe.put(pair);
  for (const unsigned pair : right) probe.put(pair);
  for (const float sum : sums) probe.put(sum);
}

TAILFUSE_KERNEL(mma, kWarpgroup) {
  Probe probe(args);
  probe_mma<false>(probe);
  probe_mma<true>(probe);
}

#if TAILFUSE_PROBE_WGMMA

TAILFUSE_KERNEL(bulk_copies, kWarpgroup) {
  probe_copies(args, [](unsigned to, const float* from, unsigned barrier) {
    if (ptx::thread_index() == 0)
      ptx::copy_bulk_async(to, from, kPacketBytes * kWarpgroup, barrier);
  });
}

// The columns start at packets that are not aligned to 128 bytes, as taps do. Their two halves lie
// far apart, next to each other, and in the same place.
template <bool kBfloat, int kColumns>
TAILFUSE_INLINE void probe_wgmma(Probe& probe) {
  const auto descriptor = [](Long packet, Long gap) {
    return (Long{8} << 32) | (gap << 16) | (packet_at(ptx::shared_base()) + packet);
  };
  float sums[kColumns / 2];
  TAILFUSE_UNROLL
  for (float& sum : sums) ptx::pin(sum = 1);
  ptx::wgmma_fence();
  ptx::wgmma<kBfloat>(sums, descriptor(0, 64), descriptor(131, 301), kColumns % 16);
  ptx::wgmma_commit();
  ptx::wgmma<kBfloat>(sums, descriptor(128, 64), descriptor(405, 1));
  ptx::wgmma<kBfloat>(sums, descriptor(256, 128), descriptor(702, 0));
  ptx::wgmma_commit();
  ptx::wgmma_wait<1>();
  ptx::wgmma_wait<0>();
  TAILFUSE_UNROLL
  for (float& sum : sums) ptx::pin(sum), probe.put(sum);
  if constexpr (kColumns < 256) probe_wgmma<kBfloat, kColumns == 128 ? 256 : kColumns + 8>(probe);
}

TAILFUSE_KERNEL(wgmma, kWarpgroup) {
  Probe probe(args);
  probe.fill_pool<false>();
  probe_wgmma<false, 8>(probe);
  probe.fill_pool<true>();
  probe_wgmma<true, 8>(probe);
}

TAILFUSE_WIDE_KERNEL(moved_registers, 3 * kWarpgroup) {
  Probe probe(args);
  if (warp_index() >= 8) {
    ptx::shrink_registers<40>();
  } else {
    ptx::grow_registers<232>();
    probe.put(probe.number(0));
  }
}

#endif

}  // namespace tailfuse::cuda
