#include "cuda/emulator/tensor_cores.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>

#include "cuda/emulator/fiber.h"
#include "cuda/emulator/layouts.h"

namespace tailfuse::emulator {
namespace {

constexpr int kDepth = 16;
constexpr int kRows = 16;  // Of one warp.
constexpr int kMostColumns = 256;
constexpr unsigned kInFlight = 0x7FC0DEAD;

double decode(unsigned bits, bool bfloat) {
  return bfloat ? std::bit_cast<float>(bits << 16) : from_half(bits);
}

struct Operands {
  std::array<std::array<double, kDepth>, kRows> left;
  std::array<std::array<double, kMostColumns>, kDepth> right;

  // `sums` is [row][column].
  void add_product(float* sums, int columns) const {
    constexpr std::uint64_t kFloatBits = ~std::uint64_t{0} << 29;
    for (int row = 0; row < kRows; ++row) {
      for (int first = 0; first < columns; first += 8, sums += 8) {
        std::array<double, 8> exact{};
        for (int k = 0; k < kDepth; ++k) {
          for (int i = 0; i < 8; ++i) exact[i] += left[row][k] * right[k][first + i];
        }
        for (int i = 0; i < 8; ++i) {
          const auto bits = std::bit_cast<std::uint64_t>(exact[i] + sums[i]);
          sums[i] = static_cast<float>(std::bit_cast<double>(bits & kFloatBits));
        }
      }
    }
  }
};

// Calls visit(register, element of the [row][column] matrix).
template <class Visit>
void for_each_sum(const std::array<float*, 32>& registers, float* matrix, int columns,
                  Visit visit) {
  for (int lane = 0; lane < 32; ++lane) {
    for (int i = 0; i < columns / 2; ++i) {
      const Element at = accumulator_element(lane, i);
      visit(registers[lane][i], matrix[at.row * columns + at.column]);
    }
  }
}

std::array<float*, 32> results_of(const Requests& lanes) {
  std::array<float*, 32> registers{};
  for (int lane = 0; lane < 32; ++lane) registers[lane] = static_cast<float*>(lanes[lane].result);
  return registers;
}

// Calls visit(address, is_left, first element) for each packet that the warp's share of it reads.
template <class Visit>
void for_each_packet(const Request& wgmma, int warp, Visit visit) {
  for (const int k : {0, 8}) {
    for (int row = 0; row < kRows; ++row)
      visit(kSharedWindow + descriptor_address(wgmma.a, {warp % 4 * kRows + row, k}), true,
            Element{row, k});
    for (int row = 0; row < wgmma.count; ++row)
      visit(kSharedWindow + descriptor_address(wgmma.b, {row, k}), false, Element{row, k});
  }
}

}  // namespace

float power_of_two(float x) { return static_cast<float>(std::exp2(double{x})); }

float from_half(unsigned bits) {
  const unsigned sign = bits >> 15 << 31;
  const unsigned rest = (bits & 0x7FFF) << 13;
  if (rest >= 0x1F << 23) return std::bit_cast<float>(sign | 0x7F800000 | rest);
  if (rest >= 1 << 23) return std::bit_cast<float>(sign | (rest + (112 << 23)));
  return (sign != 0 ? -0x1p-24f : 0x1p-24f) * static_cast<float>(bits & 0x3FF);
}

unsigned to_half(float x) {
  const unsigned sign = std::bit_cast<unsigned>(x) >> 31 << 15;
  if (std::isnan(x)) return 0x7FFF;
  if (std::abs(x) >= 65520) return sign | 0x7C00;
  // The sum's last bit has the weight of the result's, so the addition does the rounding.
  const unsigned exponent = std::max(std::bit_cast<unsigned>(std::abs(x)) >> 23, 113U);
  const auto pad = std::bit_cast<float>((exponent + 13) << 23);
  const unsigned units = std::bit_cast<unsigned>(std::abs(x) + pad) - std::bit_cast<unsigned>(pad);
  return sign | (((exponent - 113) << 10) + units);
}

unsigned to_bfloat(float x) {
  const auto bits = std::bit_cast<unsigned>(x);
  return std::isnan(x) ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
}

void load_blocks(SharedMemory& memory, const Actor& warp, const Requests& lanes) {
  const int blocks = lanes[0].count;
  std::array<const unsigned*, 32> rows{};
  for (int row = 0; row < 8 * blocks; ++row)
    rows[row] = static_cast<const unsigned*>(memory.read(warp, lanes[row].a, 16));
  for (int lane = 0; lane < 32; ++lane) {
    for (int block = 0; block < blocks; ++block) {
      const Element from = loaded_word(lane, block);
      static_cast<unsigned*>(lanes[lane].result)[block] = rows[from.row][from.column];
    }
  }
}

void mma(const Requests& lanes) {
  static Operands operands;
  for (int lane = 0; lane < 32; ++lane) {
    const auto value = [&](const unsigned* pairs, int i) {
      return decode(pairs[i / 2] >> i % 2 * 16 & 0xFFFF, lanes[0].bfloat);
    };
    for (int i = 0; i < 8; ++i) {
      const Element at = left_element(lane, i);
      operands.left[at.row][at.column] = value(lanes[lane].left, i);
    }
    for (int i = 0; i < 4; ++i) {
      const Element at = right_element(lane, i);
      operands.right[at.column][at.row] = value(lanes[lane].right, i);
    }
  }
  std::array<float, 128> sums{};
  const std::array<float*, 32> registers = results_of(lanes);
  for_each_sum(registers, sums.data(), 8, [](float& held, float& sum) { sum = held; });
  operands.add_product(sums.data(), 8);
  for_each_sum(registers, sums.data(), 8, [](float& held, float& sum) { held = sum; });
}

void WgmmaQueue::issue(SharedMemory& memory, const Actor& warp, const Requests& lanes) {
  const Request& wgmma = lanes[0];
  for (const Request& lane : lanes) {
    if (lane.a != wgmma.a || lane.b != wgmma.b || ((lane.a | lane.b) & ~kDescriptorFields) != 0)
      raise_fault("wgmma has a bad descriptor");
  }
  Sums& sums = sums_[wgmma.result];
  if (sums.pending++ == 0) {
    if (!fenced_) raise_fault("wgmma takes over registers without a wgmma fence");
    sums.registers = results_of(lanes);
    sums.columns = wgmma.count;
    sums.values.resize(std::size_t{kRows} * wgmma.count);
    for_each_sum(sums.registers, sums.values.data(), sums.columns, [](float& held, float& sum) {
      sum = std::exchange(held, std::bit_cast<float>(kInFlight));
    });
  }
  for_each_packet(wgmma, warp.warp, [&](unsigned address, bool /*is_left*/, Element /*first*/) {
    memory.begin_async_read(warp, address, 16);
  });
  uncommitted_.push_back(wgmma);
}

void WgmmaQueue::commit() { groups_.push_back(std::exchange(uncommitted_, {})); }

void WgmmaQueue::wait(SharedMemory& memory, const Actor& warp, int still_running) {
  static Operands operands;
  for (; std::ssize(groups_) > still_running; groups_.pop_front()) {
    for (const Request& wgmma : groups_.front()) {
      for_each_packet(wgmma, warp.warp, [&](unsigned address, bool is_left, Element first) {
        std::array<std::uint16_t, 8> packet{};
        std::memcpy(packet.data(), memory.end_async_read(warp, address, 16), 16);
        for (int i = 0, k = first.column; i < 8; ++i, ++k) {
          (is_left ? operands.left[first.row][k] : operands.right[k][first.row]) =
              decode(packet[i], wgmma.bfloat);
        }
      });
      Sums& sums = sums_.at(wgmma.result);
      if (!wgmma.adds) std::ranges::fill(sums.values, 0.0f);
      operands.add_product(sums.values.data(), sums.columns);
      if (--sums.pending > 0) continue;
      for_each_sum(sums.registers, sums.values.data(), sums.columns, [](float& held, float& sum) {
        if (std::bit_cast<unsigned>(std::exchange(held, sum)) != kInFlight)
          raise_fault("an accumulator was written while its wgmma was running");
      });
      sums_.erase(wgmma.result);
      fenced_ = false;
    }
  }
}

}  // namespace tailfuse::emulator
