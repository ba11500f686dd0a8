// Compiled once for each instruction set.
#include "cpu/kernels/copy.h"
#include "cpu/kernels/energy.h"
#include "cpu/kernels/map.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/multiply_lanes.h"
#include "cpu/kernels/multiply_narrow.h"
#include "cpu/kernels/multiply_strips.h"
#include "cpu/kernels/normal_cdf.h"
#include "cpu/kernels/reduce.h"
#include "cpu/kernels/sizes.h"
#include "cpu/kernels/stream.h"
#include "cpu/kernels/wide_formulas.h"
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

template <class To, class From>
constexpr Moves<To, From> kMoves = {copy<To, From>, copy_streaming<To, From>, copy_row<To, From>,
                                    move_or_stream_rows<To, From>};

}  // namespace

#define TAILFUSE_QUOTE(name) #name
#define TAILFUSE_NAME_OF(isa) TAILFUSE_QUOTE(isa)
#define TAILFUSE_MAP_KERNEL(name, operands, ...) map<name##_formula, operands>,

extern constinit const Kernels kKernels = {
    .isa = Isa::TAILFUSE_ISA,
    .name = TAILFUSE_NAME_OF(TAILFUSE_ISA),
    .vector_width = kWidth,
    .panel_slabs = kPanelSlabs,
    .accumulators = kAccumulators,
    .multiply = multiply_or_slide<FloatTerms>,
    .multiply_lanes = multiply_lanes,
    .multiply_narrow = multiply_narrow<>,
    .map = {TAILFUSE_MAP_OPS(TAILFUSE_MAP_KERNEL)},
    .all_moves = {kMoves<float, float>, kMoves<float, Bfloat16>, kMoves<Bfloat16, float>,
                  kMoves<float, Float16>, kMoves<Float16, float>},
    .copy = copy<float, float>,
    .reduce_cells = reduce_cells,
    .reduce_lanes = reduce_lanes,
    .add_energies = add_energies,
    .add_gains = add_gains,
    .widen_bit_range = widen_bit_range,
    .energy = energy,
    .widen_sizes = widen_sizes,
    .saturate = saturate,
};

}  // namespace tailfuse::cpu::TAILFUSE_ISA
