// Compiled once for each instruction set.
#include "cpu/kernels/combine.h"
#include "cpu/kernels/copy.h"
#include "cpu/kernels/energy.h"
#include "cpu/kernels/fold.h"
#include "cpu/kernels/map.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/multiply_cells.h"
#include "cpu/kernels/multiply_lanes.h"
#include "cpu/kernels/multiply_narrow.h"
#include "cpu/kernels/multiply_streamed.h"
#include "cpu/kernels/multiply_strips.h"
#include "cpu/kernels/sizes.h"
#include "cpu/kernels/stream.h"
#include "cpu/kernels/winograd.h"
#include "math/pointwise.h"

namespace tailfuse::cpu::TAILFUSE_ISA {
namespace {

#define TAILFUSE_FORMULA(name, ...)             \
  struct name##_formula {                       \
    template <class... V>                       \
    TAILFUSE_INLINE static auto apply(V... x) { \
      return math::ops::name(x...);             \
    }                                           \
  };
TAILFUSE_MAP_OPS(TAILFUSE_FORMULA)

}  // namespace

#define TAILFUSE_QUOTE(name) #name
#define TAILFUSE_NAME_OF(isa) TAILFUSE_QUOTE(isa)
#define TAILFUSE_MAP_KERNEL(name, operands, ...) map<name##_formula, operands>,

extern constinit const Kernels kKernels = {
    .name = TAILFUSE_NAME_OF(TAILFUSE_ISA),
    .vector_width = kWidth,
    .panel_blocks = kPanelBlocks,
    .accumulators = kAccumulators,
    .multiply = multiply_or_slide,
    .multiply_lanes = multiply_lanes,
    .multiply_narrow = multiply_narrow<>,
    .map = {TAILFUSE_MAP_OPS(TAILFUSE_MAP_KERNEL)},
    .move_rows = move_rows,
    .fold_cells = fold_cells,
    .fold_lanes = fold_lanes,
    .copy = copy,
    .copy_streaming = copy_streaming,
    .multiply_cells = multiply_cells<>,
    .most_cell_rows = most_cell_rows,
    .multiply_streamed = multiply_streamed<>,
    .dot_streamed = dot_streamed,
    .transform_input = transform_input,
    .transform_output = transform_output,
    .scatter_output = scatter_output,
    .add_energies = add_energies,
    .add_gains = add_gains,
    .widen_bit_range = widen_bit_range,
    .energy = energy,
    .raise_peaks = raise_peaks,
    .widen_sizes = widen_sizes,
    .combine = combine<>,
    .saturate = saturate,
};

}  // namespace tailfuse::cpu::TAILFUSE_ISA
