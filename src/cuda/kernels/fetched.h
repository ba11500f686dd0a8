// Operands in a loader's registers. They stay as memory gave them until their stage is free, so
// that nothing waits for a load before that.
#pragma once

#include "cuda/kernels/operands.h"

namespace tailfuse::cuda {

// `kCount` elements along the contracted axis, for each of `kWidth` columns. One load brings
// `kAtOnce` neighbours along that axis, or else one element of each column.
template <Format kFormat, int kCount, int kAtOnce, int kWidth = 1>
class Fetched {
 public:
  TAILFUSE_INLINE void clear() {
    TAILFUSE_UNROLL
    for (float& word : words_) word = 0;
  }

  // Element `i` lies at `from`. It `kStreams` if what follows in memory is wanted soon.
  template <bool kStreams>
  TAILFUSE_INLINE void load(int i, const Stored<kFormat>* from) {
    constexpr int kBytes = kAtOnce * kWidth * bytes_of(kFormat);
    const float* const floats = reinterpret_cast<const float*>(from);
    float* const to = words_ + word_of(0, i);
    if constexpr (kBytes == 16 && kStreams) {
      ptx::stream_four(floats, to);
    } else if constexpr (kBytes == 16) {
      ptx::load_constant_four(floats, to);
    } else if constexpr (kBytes == 8) {
      ptx::load_constant_two(floats, to[0], to[kWidth == 2 ? kCount : 1]);
    } else if constexpr (kBytes == 4) {
      *to = ptx::load_constant(floats);
    } else {
      *to = ptx::from_bits(ptx::load_constant(&from->raw));
    }
  }

  TAILFUSE_INLINE float at(int column, int i) const {
    if constexpr (kNarrow) {
      const int half = kAtOnce > 1 ? i % 2 : column;
      return Stored<kFormat>{static_cast<unsigned short>(bits(i) >> 16 * half)}.value();
    } else {
      return Stored<kFormat>{words_[word_of(column, i)]}.value();
    }
  }

  // Calls write(part, packet) for a column's octet times `factor`, which is 1 unless it is scaled.
  template <Pipeline kPipe, class Write>
  TAILFUSE_INLINE void deliver(int column, float factor, Write write) const {
    constexpr bool kFits = kPipe.is_native() && kFormat != Format::float32 &&
                           kPipe.takes_bfloat() ==
                               (kFormat == Format::bfloat16 || kFormat == Format::cast_to_bfloat16);
    if constexpr (kFits && kNarrow) {
      Packet packet;
      TAILFUSE_UNROLL
      for (int i = 0; i < kOctet; i += 2) {
        packet.pairs[i / 2] =
            kAtOnce > 1 ? bits(i) : ptx::join_halves(bits(i), bits(i + 1), column == 1);
      }
      write(0, packet);
    } else {
      float values[kOctet];
      TAILFUSE_UNROLL
      for (int i = 0; i < kOctet; ++i)
        values[i] = kFits ? words_[word_of(column, i)] : at(column, i) * factor;
      convert<kPipe>(values, write);
    }
  }

 private:
  static constexpr bool kNarrow = bytes_of(kFormat) == 2;

  static TAILFUSE_INLINE constexpr int word_of(int column, int i) {
    return !kNarrow ? column * kCount + i : kAtOnce > 1 ? i / 2 : i;
  }
  TAILFUSE_INLINE unsigned bits(int i) const { return ptx::to_bits(words_[word_of(0, i)]); }

  float words_[!kNarrow ? kWidth * kCount : kAtOnce > 1 ? kCount / 2 : kCount];
};

}  // namespace tailfuse::cuda
