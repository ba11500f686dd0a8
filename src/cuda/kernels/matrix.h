// An operand of a linear layer, on its way into the packets of a stage.
#pragma once

#include "cuda/kernels/fetched.h"
#include "cuda/kernels/ring.h"

// Offsets within a tile are 32-bit on purpose, for a GPU multiplies those faster.
// NOLINTBEGIN(bugprone-implicit-widening-of-multiplication-result)
namespace tailfuse::cuda {

// Its rows lie along axes n and c, and the contracted axis along w. A stage holds `kRows` rows as
// [part][octet][row] packets.
//
// Four lanes share 16 elements of a row, and each loads four neighbours. A sum may take its terms
// in any order, so a lane's first two go to the first packet and its others to the second. That way
// a warp writes 32 adjacent words at a time. Where operands are native, a lane takes a whole
// packet instead, and eight lanes take those of neighbouring rows.
//
// If `kPacked`, an earlier launch has put the stages' very bytes into slot `kSlot`, as
// [block of rows][chunk], and if they are scaled, a scale for each row after them. Otherwise the
// loader converts the matrix as it goes.
template <Pipeline kPipe, View kView, int kSlot, bool kPacked, int kRows, int kOctets>
class Matrix {
  static constexpr int kHeld = kPipe.is_native() ? kOctet : 4;  // Of a row, by one lane.
  static constexpr int kWidest = least(kHeld, kView.widest_load());
  static constexpr int kAtOnce = kView.has_rows_of(kWidest) ? kWidest : 1;
  static constexpr int kAcross = lanes_across(kPipe, kOctets);
  static constexpr int kThreads = kPipe.team_warps * kWarp;
  static constexpr int kRowsAtOnce = kThreads / kAcross;
  static constexpr Format kFormat = kView.format;
  using Piece = Fetched<kFormat, kHeld, kAtOnce>;

 public:
  static constexpr Long kRowCount = kView.extent.n * kView.extent.c;
  static constexpr int kBlocks = blocks_of(kRowCount, kRows);
  static constexpr int kPartPackets = kOctets * kRows;
  static constexpr int kChunkBytes = kPipe.parts() * kPartPackets * kPacketBytes;

  static TAILFUSE_INLINE const auto* locate(const Arguments& args, Long row, Long k) {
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
    Piece piece;
    float factor = 1;
    if constexpr (kPipe.scales()) {
      unsigned largest = 0;
      for (Long k = kHeld * lane_index(); k < kDepth; k += kHeld * kWarp) {
        fetch(locate(args, row, k), row, k, piece);
        TAILFUSE_UNROLL
        for (int i = 0; i < kHeld; ++i) largest = most(largest, magnitude(piece.at(0, i)));
      }
      const float scale = row_scale<false>(ptx::warp_max(largest));
      if (lane_index() == 0) ptx::store(scales(args) + row, scale);
      factor = inverse_scale(scale);
    }
    for (Long k = kHeld * lane_index(); k < kDepth; k += kHeld * kWarp) {
      fetch(locate(args, row, k), row, k, piece);
      char* const chunk = packed(args, row / kRows, k / (kOctets * kOctet));
      spread(piece, factor, row % kRows, k % (kOctets * kOctet), [&](int offset, auto bits) {
        ptx::store(reinterpret_cast<decltype(bits)*>(chunk + offset), bits);
      });
    }
  }

  // A thread's share of one chunk. Making it starts its loads.
  class Share {
   public:
    TAILFUSE_INLINE Share(const Arguments& args, int block, const Delivery& job)
        : args_(args), block_(block), job_(job) {
      if constexpr (!kPacked) {
        const int row = block * kRows + own_row();
        const int k = job.chunk * kOctets * kOctet + own_element();
        const auto* const first = locate(args, row, k);
        TAILFUSE_UNROLL
        for (int i = 0; i < kRounds * kSteps; ++i) {
          const int down = i / kSteps * kRowsAtOnce;
          const int along = i % kSteps * kAcross * kHeld;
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
        const auto put = [&](int row, int step, const Piece& piece) {
          spread(piece, 1, row + own_row(), step * kAcross * kHeld + own_element(),
                 [&](int offset, auto bits) {
                   if (kRows % kRowsAtOnce != 0 && row + own_row() >= kRows) return;
                   if constexpr (sizeof bits == kPacketBytes) {
                     ptx::store_shared(to + offset, bits);
                   } else {
                     ptx::store_shared<1>(to + offset, {ptx::from_bits(bits)});
                   }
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
            put(i / kSteps * kRowsAtOnce, i % kSteps, Piece{});
        }
      }
    }

   private:
    static constexpr int kSteps = kOctets * kOctet / (kAcross * kHeld);
    static constexpr int kRounds = blocks_of(least<Long>(kRows, kRowCount), kRowsAtOnce);

    TAILFUSE_INLINE int own_row() const {
      return kPipe.is_native() ? job_.member / (8 * kAcross) * 8 + job_.member % 8
                               : job_.member / 4;
    }
    TAILFUSE_INLINE int own_element() const {
      return (kPipe.is_native() ? job_.member / 8 : job_.member) % kAcross * kHeld;
    }

    const Arguments& args_;
    int block_;
    const Delivery& job_;
    Piece values_[kPacked ? 1 : kRounds * kSteps];
  };

 private:
  static TAILFUSE_INLINE char* packed(const Arguments& args, Long block, Long chunk) {
    return slot<char>(args, kSlot) + (block * kPipe.chunks + chunk) * kChunkBytes;
  }

  // The elements of a row from k on, which start at `from`.
  template <class Integer>
  static TAILFUSE_INLINE void fetch(const Stored<kFormat>* from, Integer row, Integer k,
                                    Piece& piece) {
    constexpr bool kWholeChunks = kView.extent.w % (kOctets * kOctet) == 0;
    constexpr bool kWholeBlocks = kRowCount % kRows == 0 && kRows % kRowsAtOnce == 0;
    piece.clear();
    TAILFUSE_UNROLL
    for (int i = 0; i < kHeld; i += kAtOnce) {
      if ((kWholeBlocks || row < kRowCount) && (kWholeChunks || k + i < kView.extent.w))
        piece.template load<true>(i, from + i * kView.stride.w);
    }
  }

  // Calls write(byte in the chunk, bits) for the words or the packet that those elements become.
  template <class Write>
  static TAILFUSE_INLINE void spread(const Piece& piece, float factor, unsigned row, unsigned k,
                                     Write write) {
    if constexpr (kHeld == kOctet) {
      piece.template deliver<kPipe>(0, factor, [&](int /*part*/, const Packet& packet) {
        write((k / kOctet * kRows + row) * kPacketBytes, packet);
      });
    } else {
      TAILFUSE_UNROLL
      for (int half = 0; half < 2; ++half) {
        unsigned parts[2];
        convert_pair<kPipe>(piece.at(0, 2 * half) * factor, piece.at(0, 2 * half + 1) * factor,
                            parts);
        const unsigned first = ((k / 16 * 2 + half) * kRows + row) * kPacketBytes + k % 16;
        write(first, parts[0]);
        if constexpr (kPipe.split) write(first + kPartPackets * kPacketBytes, parts[1]);
      }
    }
  }
};

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
