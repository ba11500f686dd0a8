// Turns a convolution's taps into the products of one tile. See kernels/convolution.h.
#pragma once

#include <vector>

#include "base/sizes.h"
#include "cuda/kernels/types.h"

namespace tailfuse::cuda {

// Half of a step of packed weights: eight input channels of one tap, or zeros if `tap` is -1.
struct Half {
  int tap = -1;
  int octet = 0;

  auto operator<=>(const Half&) const = default;
};

struct TileProduct {
  int set = 0;
  int step = 0;
  int packet = 0;
  int gap = 0;
  bool first = false;  // Of its set.
};

struct TilePhase {
  Patch patch{};
  std::vector<std::pair<Half, Half>> steps{};
  std::vector<TileProduct> products{};
  int longest_sum = 0;  // The most products that go to one set.
};

// How many kinds of tile there are along an axis, if each has `size` outputs.
int phase_count(const Slide& slide, int size);

// The least pitch of a Wrap, in columns of a product, at which no tap sees the next band. The zeros
// after one row also serve as those before the next.
int wrap_pitch(const Convolution& conv);

// In row-major order of their plane and row phase. A chunk has `octets` octets of input channels.
// Where no label tells of an Inf, zero weights must not meet one, and so get `blanks` to multiply.
std::vector<TilePhase> tile_phases(const Convolution& conv, const Layout& layout, int octets,
                                   bool blanks);

}  // namespace tailfuse::cuda
