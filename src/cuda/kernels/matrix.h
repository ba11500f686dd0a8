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
// Neighbouring lanes of the loader share a row of a chunk, so that together they read whole lines.
// Each loads four elements, or a whole packet where operands are native.
//
// If `kPacked`, an earlier launch has put the stages' very bytes into slot `kSlot`, as
// [block of rows][chunk], and if they are scaled, a scale for each row after them. Otherwise the
// loader converts the matrix as it goes.
template <Pipeline kPipe, View kView, int kSlot, bool kPacked, int kRows, int kOctets>
class Matrix {
  static constexpr int kHeld = kPipe.is_native() ? kOctet : 4;  // Of a row, by one lane.
  static constexpr int kAcross = lanes_across(kPipe, kOctets);
  static constexpr int kThreads = kPipe.team_warps * kWarp;
  static constexpr int kRowsAtOnce = kThreads / kAcross;
  static constexpr Format kFormat = kView.format;
  template <int kCount>
  using Piece = Fetched<kFormat, kCount, kView.loaded_at_once(kCount)>;

 public:
  static constexpr Long kRowCount = kView.extent.n * kView.extent.c;
  static constexpr int kBlocks = blocks_of(kRowCount, kRows);
  static constexpr int kPitch = octet_pitch(kRows, kOctets, kPacked);
  static constexpr int kPartPackets = kOctets * kPitch;
  static constexpr int kChunkBytes = kPipe.parts() * kPartPackets * kPacketBytes;

  static TAILFUSE_INLINE const auto* locate(const Arguments& args, Long row, Long k) {
    if constexpr (kView.extent.n == 1) return address<kView>(args, 0, row, 0, 0, k);
    return address<kView>(args, row / kView.extent.c, row % kView.extent.c, 0, 0, k);
  }
  static TAILFUSE_INLINE float* scales(const Arguments& args) {
    return reinterpret_cast<float*>(packed(args, kBlocks, 0));
  }

  // A block of threads takes eight rows, and a warp four octets of each at a time. So it both reads
  // and writes whole lines.
  static TAILFUSE_INLINE void pack(const Arguments& args) {
    const Long row = Long{ptx::block_index()} * 8 + lane_index() % 8;
    float factor = 1;
    if constexpr (kPipe.scales()) {
      find_scale(args, grid_thread() / kWarp);
      ptx::sync_block();
      factor = inverse_scale(ptx::load(scales(args) + row));
    }
    for_each_piece<kOctet, kPlainBlock / 8>(
        args, row, ptx::thread_index() / 8, [&](int octet, const Piece<kOctet>& piece) {
          Packet* const to = reinterpret_cast<Packet*>(packed(args, row / kRows, octet / kOctets)) +
                             octet % kOctets * kPitch + row % kRows;
          piece.template deliver<kPipe>(0, factor, [&](int part, const Packet& packet) {
            ptx::store(to + part * kPartPackets, packet);
          });
        });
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
        for (int i = 0; i < kRounds; ++i) {
          const int down = i * kRowsAtOnce;
          fetch<kHeld>(
              kView.extent.n == 1 ? first + down * kView.stride.c : locate(args, row + down, k),
              row + down, k, values_[i]);
        }
      }
    }

    // The start of each row of a later chunk.
    TAILFUSE_INLINE void prefetch() const {
      constexpr int kAhead = 2;
      if (kPacked || kView.stride.w != 1 || job_.chunk + kAhead >= kPipe.chunks) return;
      TAILFUSE_UNROLL
      for (int i = 0; i < kRows; i += kThreads) {
        const int row = block_ * kRows + i + job_.member;
        if ((kRows % kThreads == 0 || i + job_.member < kRows) && row < kRowCount)
          ptx::prefetch(locate(args_, row, (job_.chunk + kAhead) * kOctets * kOctet));
      }
    }

    TAILFUSE_INLINE void deliver(unsigned to) const {
      if constexpr (kPacked) {
        TensorCore<kPipe.core>::copy(to, packed(args_, block_, job_.chunk), kChunkBytes,
                                     job_.barrier, job_.member, kThreads);
      } else {
        TAILFUSE_UNROLL
        for (int i = 0; i < kRounds; ++i) put(to, i, values_[i]);
        // Rows that the matrix lacks stay 0 for good.
        if (kRounds * kRowsAtOnce < kRows && job_.first_lap) {
          ptx::rarely<Rare::first_lap>();
          TAILFUSE_ROLLED
          for (int i = kRounds; i < blocks_of(kRows, kRowsAtOnce); ++i) put(to, i, {});
        }
      }
    }

   private:
    static constexpr int kRounds = blocks_of(least<Long>(kRows, kRowCount), kRowsAtOnce);

    TAILFUSE_INLINE int own_row() const { return job_.member / kAcross; }
    TAILFUSE_INLINE int own_element() const { return job_.member % kAcross * kHeld; }

    TAILFUSE_INLINE void put(unsigned chunk, int round, const Piece<kHeld>& piece) const {
      const int row = round * kRowsAtOnce + own_row();
      if (kRows % kRowsAtOnce != 0 && row >= kRows) return;
      const unsigned k = own_element();
      const unsigned to = chunk + (k / kOctet * kPitch + row) * kPacketBytes + 2 * (k % kOctet);
      if constexpr (kHeld == kOctet) {
        piece.template deliver<kPipe>(
            0, 1, [&](int /*part*/, const Packet& packet) { ptx::store_shared(to, packet); });
      } else {
        unsigned low[2];
        unsigned high[2];
        convert_pair<kPipe>(piece.at(0, 0), piece.at(0, 1), low);
        convert_pair<kPipe>(piece.at(0, 2), piece.at(0, 3), high);
        TAILFUSE_UNROLL
        for (int part = 0; part < kPipe.parts(); ++part) {
          ptx::store_shared<2>(to + part * kPartPackets * kPacketBytes,
                               {ptx::from_bits(low[part]), ptx::from_bits(high[part])});
        }
      }
    }

    const Arguments& args_;
    int block_;
    const Delivery& job_;
    Piece<kHeld> values_[kPacked ? 1 : kRounds];
  };

 private:
  static TAILFUSE_INLINE char* packed(const Arguments& args, Long block, Long chunk) {
    return slot<char>(args, kSlot) + (block * kPipe.chunks + chunk) * kChunkBytes;
  }

  // The elements of a row from k on, which start at `from`.
  template <int kCount, class Integer>
  static TAILFUSE_INLINE void fetch(const Stored<kFormat>* from, Integer row, Integer k,
                                    Piece<kCount>& piece) {
    constexpr bool kWholeChunks = kView.extent.w % (kOctets * kOctet) == 0;
    constexpr bool kWholeBlocks = kRowCount % kRows == 0 && kRows % kRowsAtOnce == 0;
    constexpr int kAtOnce = kView.loaded_at_once(kCount);
    piece.clear();
    TAILFUSE_UNROLL
    for (int i = 0; i < kCount; i += kAtOnce) {
      if ((kWholeBlocks || row < kRowCount) && (kWholeChunks || k + i < kView.extent.w))
        piece.template load<true>(i, from + i * kView.stride.w);
    }
  }

  // Calls visit(number, piece) for every `kStep`-th piece of a row from `first` on, to the end of
  // its last chunk. Several are loaded before any is visited, which keeps the memory busy.
  template <int kCount, int kStep, class Visit>
  static TAILFUSE_INLINE void for_each_piece(const Arguments& args, Long row, int first,
                                             Visit visit) {
    constexpr int kPieces = kPipe.chunks * kOctets * (kOctet / kCount);
    constexpr int kBatch = least<int>(blocks_of(kPieces, kStep), 32 / kCount);
    TAILFUSE_ROLLED
    for (; first < kPieces; first += kBatch * kStep) {
      const auto exists = [&](int i) {
        return kPieces % (kBatch * kStep) == 0 || first + i * kStep < kPieces;
      };
      Piece<kCount> pieces[kBatch] = {};
      TAILFUSE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        const Long k = Long{first + i * kStep} * kCount;
        if (exists(i)) fetch<kCount>(locate(args, row, k), row, k, pieces[i]);
      }
      TAILFUSE_UNROLL
      for (int i = 0; i < kBatch; ++i) {
        if (exists(i)) visit(first + i * kStep, pieces[i]);
      }
    }
  }

  // By one warp.
  static TAILFUSE_INLINE void find_scale(const Arguments& args, Long row) {
    unsigned largest = 0;
    for_each_piece<4, kWarp>(args, row, lane_index(), [&](int /*number*/, const Piece<4>& piece) {
      TAILFUSE_UNROLL
      for (int i = 0; i < 4; ++i) largest = most(largest, magnitude(piece.at(0, i)));
    });
    const float scale = row_scale<false>(ptx::warp_max(largest));
    if (lane_index() == 0) ptx::store(scales(args) + row, scale);
  }
};

}  // namespace tailfuse::cuda
// NOLINTEND(bugprone-implicit-widening-of-multiplication-result)
