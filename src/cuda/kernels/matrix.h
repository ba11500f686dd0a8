// An operand of a linear layer, on its way into the packets of a stage.
#pragma once

#include "cuda/kernels/operands.h"
#include "cuda/kernels/ring.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

// Its rows lie along axes n and c, and the contracted axis along w. A stage holds `kRows` rows as
// [part][octet][row] packets.
//
// Four lanes share 16 elements of a row, and each loads four neighbours. A sum may take its terms
// in any order, so a lane's first two go to the first packet and its others to the second. That way
// a warp writes 32 adjacent words at a time.
//
// If `kPacked`, an earlier launch has put the stages' very bytes into slot `kSlot`, as
// [block of rows][chunk], and unless they are split, a scale for each row after them. Otherwise the
// loader converts the matrix as it goes.
template <Pipeline kPipe, View kView, int kSlot, bool kPacked, int kRows, int kOctets>
class Matrix {
 public:
  static constexpr Long kRowCount = kView.extent.n * kView.extent.c;
  static constexpr int kBlocks = blocks_of(kRowCount, kRows);
  static constexpr int kPartPackets = kOctets * kRows;
  static constexpr int kChunkBytes = kPipe.parts() * kPartPackets * kPacketBytes;

  static TAILFUSE_INLINE const float* locate(const Arguments& args, Long row, Long k) {
    if constexpr (kView.extent.n == 1) return address<kView>(args, 0, row, 0, 0, k);
    return address<kView>(args, row / kView.extent.c, row % kView.extent.c, 0, 0, k);
  }
  static TAILFUSE_INLINE float* scales(const Arguments& args) {
    return reinterpret_cast<float*>(packed(args, kBlocks, 0));
  }

  // One warp for each row, which it reads twice if it needs a scale. Eight rows make a block of
  // threads, so together they write whole lines.
  static TAILFUSE_INLINE void pack(const Arguments& args) {
    const Long row = grid_thread() / kWarp;
    constexpr Long kDepth = Long{kPipe.chunks} * kOctets * kOctet;
    float four[4];
    float factor = 1;
    if constexpr (!kPipe.split) {
      unsigned largest = 0;
      for (Long k = 4 * lane_index(); k < kDepth; k += 4 * kWarp) {
        fetch(locate(args, row, k), row, k, four);
        TAILFUSE_UNROLL
        for (const float x : four) largest = most(largest, magnitude(x));
      }
      const float scale = row_scale<false>(ptx::warp_max(largest));
      if (lane_index() == 0) ptx::store(scales(args) + row, scale);
      factor = inverse_scale(scale);
    }
    for (Long k = 4 * lane_index(); k < kDepth; k += 4 * kWarp) {
      fetch(locate(args, row, k), row, k, four);
      TAILFUSE_UNROLL
      for (float& x : four) x *= factor;
      char* const chunk = packed(args, row / kRows, k / (kOctets * kOctet));
      spread(four, row % kRows, k % (kOctets * kOctet), [&](int offset, unsigned word) {
        ptx::store(reinterpret_cast<unsigned*>(chunk + offset), word);
      });
    }
  }

  // A thread's share of one chunk. Making it starts its loads.
  class Share {
   public:
    TAILFUSE_INLINE Share(const Arguments& args, int block, const Delivery& job)
        : args_(args), block_(block), job_(job) {
      if constexpr (!kPacked) {
        const int row = block * kRows + job.member / 4;
        const int k = job.chunk * kOctets * kOctet + job.member % 4 * 4;
        const float* const first = locate(args, row, k);
        TAILFUSE_UNROLL
        for (int i = 0; i < kRounds * kSteps; ++i) {
          const int down = i / kSteps * kRowsAtOnce;
          const int along = i % kSteps * 16;
          fetch(kView.extent.n == 1 ? first + (down * kView.stride.c + along * kView.stride.w)
                                    : locate(args, row + down, k + along),
                row + down, k + along, values_[i]);
        }
      }
    }

    TAILFUSE_INLINE void deliver(unsigned to) const {
      if constexpr (kPacked) {
        TensorCore<kPipe.core>::copy(to, packed(args_, block_, job_.chunk), kChunkBytes,
                                     job_.barrier, job_.member, kThreads);
      } else {
        const auto put = [&](int row, int step, const float (&four)[4]) {
          spread(four, row + job_.member / 4, step * 16 + job_.member % 4 * 4,
                 [&](int offset, unsigned word) {
                   if (kRows % kRowsAtOnce == 0 || row + job_.member / 4 < kRows)
                     ptx::store_shared<1>(to + offset, {ptx::from_bits(word)});
                 });
        };
        TAILFUSE_UNROLL
        for (int i = 0; i < kRounds * kSteps; ++i)
          put(i / kSteps * kRowsAtOnce, i % kSteps, values_[i]);
        // Rows that the matrix lacks stay 0 for good.
        if (kRounds * kRowsAtOnce < kRows && job_.first_lap) {
          ptx::rarely<Rare::first_lap>();
          TAILFUSE_ROLLED
          for (int i = kRounds * kSteps; i < blocks_of(kRows, kRowsAtOnce) * kSteps; ++i)
            put(i / kSteps * kRowsAtOnce, i % kSteps, {0, 0, 0, 0});
        }
      }
    }

   private:
    static constexpr int kThreads = kPipe.team_warps * kWarp;
    static constexpr int kRowsAtOnce = kThreads / 4;
    static constexpr int kSteps = kOctets / 2;
    static constexpr int kRounds = blocks_of(least<Long>(kRows, kRowCount), kRowsAtOnce);

    const Arguments& args_;
    int block_;
    const Delivery& job_;
    float values_[kPacked ? 1 : kRounds * kSteps][4];
  };

 private:
  static TAILFUSE_INLINE char* packed(const Arguments& args, Long block, Long chunk) {
    return slot<char>(args, kSlot) + (block * kPipe.chunks + chunk) * kChunkBytes;
  }

  // Elements k to k + 3 of a row, which start at `from`.
  template <class Integer>
  static TAILFUSE_INLINE void fetch(const float* from, Integer row, Integer k, float (&four)[4]) {
    constexpr bool kWide = kView.aligned && kView.has_rows_apart(4) && kView.extent.w % 4 == 0;
    constexpr bool kWholeChunks = kView.extent.w % (kOctets * kOctet) == 0;
    constexpr bool kWholeBlocks = kRowCount % kRows == 0 && kRows % (8 * kPipe.team_warps) == 0;
    TAILFUSE_UNROLL
    for (float& x : four) x = 0;
    TAILFUSE_UNROLL
    for (int i = 0; i < 4; i += kWide ? 4 : 1) {
      if ((!kWholeBlocks && row >= kRowCount) || (!kWholeChunks && k + i >= kView.extent.w))
        continue;
      if constexpr (kWide) {
        ptx::stream_four(from, four);
      } else {
        four[i] = ptx::load_constant(from + i * kView.stride.w);
      }
    }
  }

  // Calls write(byte in the chunk, word) for the words that elements k to k + 3 of a row become.
  template <class Write>
  static TAILFUSE_INLINE void spread(const float (&four)[4], unsigned row, unsigned k,
                                     Write write) {
    TAILFUSE_UNROLL
    for (int half = 0; half < 2; ++half) {
      unsigned parts[2];
      convert_pair<kPipe>(four[2 * half], four[2 * half + 1], parts);
      const unsigned first = ((k / 16 * 2 + half) * kRows + row) * kPacketBytes + k % 16;
      write(first, parts[0]);
      if constexpr (kPipe.split) write(first + kPartPackets * kPacketBytes, parts[1]);
    }
  }
};

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
