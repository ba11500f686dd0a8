#include "cpu/accuracy/meter.h"

#include <cmath>
#include <numeric>

#include "base/parallel.h"
#include "cpu/tile/nest.h"

namespace tailfuse::cpu {
namespace {

constexpr Index kMeterSamples = 64;
constexpr Index kFloatsPerPiece = 1 << 16;

template <class Read>
budget::Sizes read_pieces(Index count, int threads, Read read) {
  std::vector<budget::Sizes> sizes(count > 1 ? threads : 1);
  parallel_for(count, length(sizes), [&](Index piece, int worker) { read(piece, sizes[worker]); });
  for (int worker = 1; worker < length(sizes); ++worker) merge(sizes[0], sizes[worker]);
  return std::move(sizes[0]);
}

}  // namespace

Strides scattered_index(const Shape& shape, Index i) {
  // The fractions of the roots of the first primes.
  constexpr std::array<double, kMaxRank> kSteps = {0.4142135624, 0.7320508076, 0.2360679775,
                                                   0.6457513111, 0.3166247904, 0.6055512755,
                                                   0.1231056256, 0.3588989435};
  Strides index{};
  for (int axis = 0; axis < length(shape); ++axis) {
    const double turns = 0.5 + static_cast<double>(i) * kSteps[axis];
    index[axis] =
        static_cast<Index>((turns - std::floor(turns)) * static_cast<double>(shape[axis]));
  }
  return index;
}

void merge(budget::Sizes& sizes, const budget::Sizes& more) {
  if (sizes.empty()) sizes = more;
  for (int c = 0; c < more.channels(); ++c) {
    sizes.bounds[c] = std::min(sizes.least(c), more.least(c));
    sizes.bounds[more.channels() + c] = std::max(sizes.most(c), more.most(c));
  }
  for (int i = 0; i < length(more.samples); ++i)
    sizes.samples[i].size = std::max(sizes.samples[i].size, more.samples[i].size);
}

OpenMeter::OpenMeter(const Shape& shape, int channel_axis)
    : count_(std::min(shape[channel_axis], kMostChannels)), axis_(channel_axis) {
  Shape firsts = shape;
  firsts[channel_axis] -= count_ - 1;
  for (int i = 0; i < length(starts_); ++i) starts_[i] = scattered_index(firsts, i);
}

// values_from(index) returns where the channels from there on start, and their stride.
template <class Values>
float OpenMeter::share(Values values_from) const {
  Index open = 0;
  for (const Strides& start : starts_) {
    const auto [values, step] = values_from(start);
    Index here = 0;
    for (Index c = 0; c < count_; ++c) here += values[c * step] > 0 ? 1 : 0;
    open += here > 0 ? here : count_ / 2;  // A blank place says nothing of the others.
  }
  return static_cast<float>(open) / static_cast<float>(count_ * length(starts_));
}

float OpenMeter::read(Tensor tensor) const {
  const Shape& strides = *tensor.strides;
  return share([&](const Strides& index) {
    const Index offset =
        std::inner_product(strides.begin(), strides.end(), index.begin(), Index{0});
    return std::pair(tensor.data.floats() + offset, strides[axis_]);
  });
}

float OpenMeter::read(const TileLayout& layout, const IntakeOperands& intake) const {
  Reader reader(layout, intake);
  std::array<float, kMostChannels> values{};
  return share([&](const Strides& index) {
    Box box{};
    for (int axis = 0; axis < layout.rank(); ++axis)
      box[axis] = {index[axis], index[axis] + (axis == axis_ ? count_ : 1)};
    reader.read(box, values.data(), layout.packed_positions(box, count_).first);
    return std::pair(values.data(), Index{1});
  });
}

Meter::Meter(const Kernels& kernels, const Shape& shape, int axis)
    : kernels_(&kernels), shape_(shape), axis_(axis) {
  if (element_count(shape) <= (axis < 0 ? 1 : shape[axis])) return;
  for (Index i = 0; i < kMeterSamples; ++i) samples_.push_back(scattered_index(shape, i));
}

Box Meter::whole() const {
  Box box{};
  for (int axis = 0; axis < length(shape_); ++axis) box[axis] = {0, shape_[axis]};
  return box;
}

void Meter::read_box(const float* data, const Strides& strides, const Box& box,
                     budget::Sizes& sizes) const {
  const Index channels = axis_ < 0 ? 1 : shape_[axis_];
  if (sizes.empty()) {
    sizes.bounds.assign(2 * channels, 0);
    std::fill_n(sizes.bounds.begin(), channels, INFINITY);
    sizes.samples.reserve(samples_.size());
    for (const Strides& index : samples_) sizes.samples.push_back({axis_ < 0 ? 0 : index[axis_]});
  }
  Nest nest;
  for (int axis = 0; axis < length(shape_); ++axis)
    nest.push({box[axis].size(), {axis == axis_ ? 1 : 0, strides[axis]}});
  nest.in_order_of(1).run(sizes.bounds.data() + (axis_ < 0 ? 0 : box[axis_].begin), {data},
                          [&](const Plane& plane) { kernels_->widen_sizes(plane, channels); });

  for (int i = 0; i < length(samples_); ++i) {
    Index offset = 0;
    int axis = 0;
    for (; axis < length(shape_); ++axis) {
      const Index index = samples_[i][axis];
      if (index < box[axis].begin || index >= box[axis].end) break;
      offset += (index - box[axis].begin) * strides[axis];
    }
    if (axis == length(shape_) && !std::isnan(data[offset]))
      sizes.samples[i].size = std::abs(data[offset]);
  }
}

void Meter::read(const TileLayout& layout, const Tile& tile, budget::Sizes& sizes) const {
  const int lane = layout.lane_axis();
  Strides strides = tile.stride;
  strides[lane] = 1;
  Box slab = tile.box;
  for (int axis = 0; axis < length(shape_); ++axis)
    slab[axis] = shape_[axis] == 1 ? Range{0, 1} : slab[axis];
  const Range lanes = slab[lane];
  const Index at_once = tile.stride[lane] == kCell ? lanes.size() : kCell;
  for (Index first = lanes.begin; first < lanes.end; first += at_once) {
    slab[lane] = {first, std::min(first + at_once, lanes.end)};
    read_box(tile.data + (first - lanes.begin) / kCell * tile.stride[lane], strides, slab, sizes);
  }
}

budget::Sizes Meter::read_all(Tensor tensor, int threads) const {
  Strides strides{};
  std::ranges::copy(*tensor.strides, strides.begin());
  const auto span = [&](int axis) { return shape_[axis] > 1 ? std::abs(strides[axis]) : 0; };
  int outermost = 0;
  for (int axis = 1; axis < length(shape_); ++axis)
    outermost = span(axis) > span(outermost) ? axis : outermost;
  const Index extent = shape_.empty() ? 1 : shape_[outermost];
  const Index count = std::min(extent, ceil_div(element_count(shape_), kFloatsPerPiece));
  return read_pieces(count, threads, [&](Index piece, budget::Sizes& sizes) {
    Box box = whole();
    box[outermost] = {extent * piece / count, extent * (piece + 1) / count};
    const Address data = tensor.data + box[outermost].begin * strides[outermost];
    if (data.holds_floats()) return read_box(data.floats(), strides, box, sizes);
    Strides dense{};
    Index floats = 1;
    Nest nest;
    for (int axis = length(shape_) - 1; axis >= 0; floats *= box[axis--].size()) {
      dense[axis] = floats;
      nest.push({box[axis].size(), {floats, strides[axis]}});
    }
    const Buffer values = allocate(floats);
    nest.copy(*kernels_, values.get(), data);
    read_box(values.get(), dense, box, sizes);
  });
}

budget::Sizes Meter::read_all(const TileLayout& layout, const IntakeOperands& intake,
                              int threads) const {
  const Index rows =
      std::max<Index>(1, kFloatsPerPiece / (element_count(shape_) / shape_[0] / shape_[2] + kCell));
  const Index each = ceil_div(shape_[2], rows);
  return read_pieces(shape_[0] * each, threads, [&](Index piece, budget::Sizes& sizes) {
    Box box = whole();
    box[0] = {piece / each, piece / each + 1};
    box[2] = {piece % each * rows, std::min((piece % each + 1) * rows, shape_[2])};
    auto [strides, floats] = layout.packed_positions(box, shape_[1]);
    const Buffer values = allocate(floats);
    Reader(layout, intake).read(box, values.get(), strides);
    strides[1] = 1;
    read_box(values.get(), strides, box, sizes);
  });
}

}  // namespace tailfuse::cpu
