// The emulator and the kernels could share a misreading of the PTX manual. CuTe, NVIDIA's own
// description of these layouts, is the independent judge.
#include <gtest/gtest.h>

#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>
#include <cute/atom/mma_traits_sm90_gmma.hpp>
#include <cute/tensor.hpp>

#include "cuda/emulator/layouts.h"
#include "cuda/kernels/cores.h"

namespace tailfuse::emulator {
namespace {

// CuTe maps a thread and a value to a column-major position.
template <class Layout>
void expect_layout(Layout layout, int rows, Element (*ours)(int, int)) {
  for (int thread = 0; thread < cute::size<0>(layout); ++thread) {
    for (int value = 0; value < cute::size<1>(layout); ++value) {
      const int position = layout(thread, value);
      ASSERT_EQ(ours(thread, value), (Element{position % rows, position / rows}))
          << "thread " << thread << ", value " << value;
    }
  }
}

TEST(Cute, AgreesOnTheFragmentsOfMma) {
  using Traits = cute::MMA_Traits<cute::SM80_16x8x16_F32F16F16F32_TN>;
  expect_layout(Traits::ALayout{}, 16, left_element);
  expect_layout(Traits::BLayout{}, 8, right_element);
  expect_layout(Traits::CLayout{}, 16, accumulator_element);
}

TEST(Cute, AgreesOnTheAccumulatorsOfWgmma) {
  expect_layout(cute::GMMA::CLayout_64xN<8>{}, 64, accumulator_element);
  expect_layout(cute::GMMA::CLayout_64xN<88>{}, 64, accumulator_element);
  expect_layout(cute::GMMA::CLayout_64xN<256>{}, 64, accumulator_element);
}

// Its layouts count bits.
TEST(Cute, AgreesOnLdmatrix) {
  using Traits = cute::Copy_Traits<cute::SM75_U32x4_LDSM_N>;
  for (int lane = 0; lane < 32; ++lane) {
    for (int block = 0; block < 4; ++block) {
      const Element from = loaded_word(lane, block);
      EXPECT_EQ(Traits::DstLayout{}(lane, 32 * block),
                Traits::SrcLayout{}(from.row, 32 * from.column));
    }
  }
}

// Rows of two packets that lie `kGap` packets apart, as a tap reads them from a patch.
template <int kRows, int kGap>
void expect_descriptor(unsigned address) {
  using cute::_1;
  using cute::_2;
  using cute::_8;
  using cute::Int;
  const cute::Layout<cute::Shape<Int<kRows>, cute::Shape<_8, _2>>,
                     cute::Stride<_8, cute::Stride<_1, Int<8 * kGap>>>>
      layout;
  cute::half_t* const nowhere = nullptr;
  cute::GmmaDescriptor theirs = cute::GMMA::make_gmma_desc<cute::GMMA::Major::K>(
      cute::make_tensor(cute::make_smem_ptr(nowhere), layout));
  theirs.bitfield.start_address_ = address >> 4;  // On the host, CuTe has no way to know it.

  const auto ours = static_cast<std::uint64_t>(
      cuda::TensorCore<cuda::Core::wgmma>::descriptor({address / cuda::kPacketBytes, kGap}));
  EXPECT_EQ(ours, theirs.desc_);
  for (int row = 0; row < kRows; ++row) {
    for (int k = 0; k < 16; ++k)
      ASSERT_EQ(descriptor_address(ours, {row, k}), address + 2 * layout(row, k));
  }
}

TEST(Cute, AgreesOnDescriptors) {
  expect_descriptor<64, 64>(1024);        // Packed weights.
  expect_descriptor<88, 90>(4096 + 48);   // Two octets of a shifted tap.
  expect_descriptor<64, 1>(200000);       // Two neighbouring taps.
  expect_descriptor<256, 256>(16 * 999);  // A linear layer's features.
}

}  // namespace
}  // namespace tailfuse::emulator
