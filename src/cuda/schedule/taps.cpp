#include "cuda/schedule/taps.h"

#include <map>
#include <numeric>

namespace tailfuse::cuda {
namespace {

struct Tap {
  int index;  // In the kernel.
  int input;  // Counted from the least that the tile reads.
};

// The taps of `size` neighbouring outputs along one axis.
struct AxisTaps {
  // With `even`, the least input is an even one, whether it is read or not.
  AxisTaps(const Slide& slide, int first_output, int size, bool even = false) : of_output(size) {
    std::vector<int> inputs;
    for (int out = 0; out < size; ++out) {
      for (int k = 0; k < slide.kernel; ++k) {
        const Index shift = k * slide.dilation - slide.padding;
        const Index at = first_output + out;
        if (slide.transposed && (at - shift) % slide.stride != 0) continue;
        inputs.push_back(static_cast<int>(slide.transposed ? (at - shift) / slide.stride
                                                           : at * slide.stride + shift));
        of_output[out].push_back({k, inputs.back()});
      }
    }
    if (inputs.empty()) return;
    first = std::ranges::min(inputs) & (even ? ~1 : ~0);
    count = std::ranges::max(inputs) - first + 1;
    for (std::vector<Tap>& taps : of_output) {
      for (Tap& tap : taps) tap.input -= first;
    }
  }

  std::vector<std::vector<Tap>> of_output;
  int first = 0;
  int count = 1;
};

class PhaseBuilder {
 public:
  PhaseBuilder(const Convolution& conv, const Layout& layout, int octets, int plane, int row,
               bool blanks)
      : conv_(conv),
        d_(conv.d, plane * layout.depth, layout.depth),
        h_(conv.h, row * layout.rows, layout.rows),
        w_(conv.width, 0, layout.run / 2, conv.has_column_pairs()),
        column_step_(conv.column_step()),
        blanks_(blanks ? 8 * layout.groups : 0) {
    phase_.patch = {.first_plane = d_.first,
                    .first_row = h_.first,
                    .first_column = w_.first,
                    .planes = d_.count,
                    .rows = h_.count,
                    .phases = std::min(column_step_, w_.count),
                    .octets = octets,
                    .pitch = 8 * layout.groups + (w_.count - 1) / column_step_,
                    .blanks = 0};
    if (conv.has_column_pairs()) phase_.patch.pitch += phase_.patch.pitch % 2;
  }

  TilePhase build() && {
    std::vector<std::vector<TileProduct>> sets;
    for (const auto& planes : d_.of_output) {
      for (const auto& rows : h_.of_output) {
        for (const auto& columns : w_.of_output) {
          sets.push_back(pair_up(length(sets), packets(planes, rows, columns)));
          phase_.longest_sum = std::max(phase_.longest_sum, length(sets.back()));
        }
      }
    }
    // Neighbouring products go to different sets, so that none waits for the one before.
    for (int i = 0; i < phase_.longest_sum; ++i) {
      for (const std::vector<TileProduct>& set : sets) {
        if (i < length(set)) phase_.products.push_back(set[i]);
      }
    }
    return std::move(phase_);
  }

 private:
  using Packets = std::map<int, Half>;  // By the first packet of the patch that each multiplies.

  Packets packets(const std::vector<Tap>& planes, const std::vector<Tap>& rows,
                  const std::vector<Tap>& columns) const {
    const Patch& patch = phase_.patch;
    Packets result;
    for (const Tap& z : planes) {
      for (const Tap& y : rows) {
        for (const Tap& x : columns) {
          const int line = (z.input * patch.rows + y.input) * patch.phases + x.input % column_step_;
          const Index tap = (z.index * conv_.h.kernel + y.index) * conv_.width.kernel + x.index;
          for (int octet = 0; octet < patch.octets; ++octet) {
            result[(line * patch.octets + octet) * patch.pitch + x.input / column_step_] = {
                static_cast<int>(tap), octet};
          }
        }
      }
    }
    return result;
  }

  // An odd packet out is paired with itself or with blanks, and zero weights.
  std::vector<TileProduct> pair_up(int set, const Packets& packets) {
    std::vector<TileProduct> products;
    for (auto next = packets.begin(); next != packets.end();) {
      const auto [packet, first] = *next++;
      const Packets::value_type none{blanks_ > 0 ? phase_.patch.packets() : packet, {}};
      if (next == packets.end()) phase_.patch.blanks = blanks_;
      const auto [partner, second] = next != packets.end() ? *next++ : none;
      const auto [step, is_new] = steps_.try_emplace({first, second}, length(phase_.steps));
      if (is_new) phase_.steps.push_back(step->first);
      products.push_back({set, step->second, packet, partner - packet, products.empty()});
    }
    return products;
  }

  const Convolution& conv_;
  AxisTaps d_, h_, w_;
  int column_step_;
  int blanks_;
  std::map<std::pair<Half, Half>, int> steps_;
  TilePhase phase_;
};

}  // namespace

int phase_count(const Slide& slide, int size) {
  return slide.transposed ? static_cast<int>(slide.stride / std::gcd(slide.stride, size)) : 1;
}

int wrap_pitch(const Convolution& conv) {
  const int phases = phase_count(conv.width, 1);
  const AxisTaps taps(conv.width, 0, phases, conv.has_column_pairs());
  const Index step = conv.column_step();
  Index pitch = ceil_div(conv.width.output, phases);
  const Index last = pitch - 1 + (taps.count - 1) / step;  // The last packet that is read.
  while (pitch <= last && (pitch * step + taps.first < conv.width.input ||
                           (last - pitch + 1) * step + taps.first > 0))
    ++pitch;
  return static_cast<int>(round_up(pitch, 2));
}

std::vector<TilePhase> tile_phases(const Convolution& conv, const Layout& layout, int octets,
                                   bool blanks) {
  std::vector<TilePhase> phases;
  for (int plane = 0; plane < phase_count(conv.d, layout.depth); ++plane) {
    for (int row = 0; row < phase_count(conv.h, layout.rows); ++row)
      phases.push_back(PhaseBuilder(conv, layout, octets, plane, row, blanks).build());
  }
  return phases;
}

}  // namespace tailfuse::cuda
