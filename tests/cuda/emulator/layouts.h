// Where tensor cores keep the elements of their matrices. cute_test.cpp holds these against CuTe.
#pragma once

#include <cstdint>

namespace tailfuse::emulator {

struct Element {
  int row = 0;
  int column = 0;

  bool operator==(const Element&) const = default;
};

// For mma.sync, and for wgmma with the threads of a warpgroup.
constexpr Element accumulator_element(int thread, int number) {
  return {thread / 32 * 16 + thread % 32 / 4 + number / 2 % 2 * 8,
          number / 4 * 8 + thread % 4 * 2 + number % 2};
}

// The operands of mma.sync, by a lane's 16-bit values. Columns are along the contracted axis.
constexpr Element left_element(int lane, int value) {
  return {lane / 4 + value / 2 % 2 * 8, value / 4 * 8 + lane % 4 * 2 + value % 2};
}

constexpr Element right_element(int lane, int value) {
  return {lane / 4, value / 2 * 8 + lane % 4 * 2 + value % 2};
}

// For a register that ldmatrix fills: the lane that gave the address, and which word from there.
constexpr Element loaded_word(int lane, int block) { return {8 * block + lane / 4, lane % 4}; }

// The bits of a descriptor that an unswizzled operand may set.
inline constexpr std::uint64_t kDescriptorFields = 0x00003FFF3FFF3FFF;

// The address of one 16-bit element of a K-major, unswizzled operand of wgmma.
constexpr unsigned descriptor_address(std::uint64_t descriptor, Element element) {
  const auto field = [&](int shift) {
    return static_cast<unsigned>(descriptor >> shift & 0x3FFF) << 4;
  };
  return field(0) + element.row / 8 * field(32) + element.column / 8 * field(16) +
         element.row % 8 * 16 + element.column % 8 * 2;
}

}  // namespace tailfuse::emulator
