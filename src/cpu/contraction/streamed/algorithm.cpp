// Linear layers whose weights stream from where they lie, with up to three levels of Strassen's
// algorithm. Each level reads the weights three times as often, so memory limits the depth.
#include <cmath>

#include "cpu/contraction/streamed/contractor.h"
#include "cpu/contraction/streamed/in_pairs.h"
#include "cpu/contraction/streamed/products.h"
#include "cpu/schedule/schedule.h"

namespace tailfuse::cpu::streamed {
namespace {

constexpr double kBlockBytes = 56 << 20;
constexpr double kBlockBytesEach = 25 << 20;
// Each level multiplies the variance of the error by six, at worst.
constexpr double kGrowthPerLevel = 2.45;

// For one product of so many slabs of x's rows, with the scaling of both operands.
double paired_cycles(const Machine& machine, Index slabs, double columns, double depth) {
  const double passes = std::ceil(depth / real(kPassDepth));
  const auto step = static_cast<Index>(depth / passes);
  const double stripes = std::ceil(columns / real(kStripeRows));
  const double calls = real(ceil_div(slabs, paired::slabs_at_once(machine.vector_width))) * stripes;
  const double x_lines = real(slabs) * depth;
  return passes * (calls * paired::cell_cycles(machine, columns / stripes, step) +
                   paired::equalising_cycles(machine, columns, step)) +
         x_lines * (machine.vectors_per_cell() * machine.costs->inner_pairs.column +
                    stripes * machine.costs->blocks.x_streamed *
                        spilled(x_lines * kCellBytes, real(machine.l2_bytes) / 2));
}

class Streamed final : public Method {
 public:
  Streamed(const Contraction& layer, int levels, bool pairs) : levels_(levels), pairs_(pairs) {
    if (levels > 0)
      error = sum_error(std::min(layer.depth, kPassDepth)) * std::pow(kGrowthPerLevel, levels);
    if (pairs) error *= paired::kErrorGrowth;
    if (levels == 1 && !pairs) error_before_norm = 0;
    if (levels > 1 && pairs) error_before_norm = error / paired::kErrorGrowth;
    has_blocks = rounds_by_tile = true;
    reads_in_place = false;
  }

  std::string describe(const Stage& stage) const override {
    Axes block = stage.domain;
    for (int a = 0; a < stage.rank(); ++a)
      block[a] = std::min(block[a], stage.tile[a] * stage.task[a]);
    if (levels_ == 0) return concat("streamed weights, in blocks of ", block);
    return concat("strassen, ", levels_, levels_ == 1 ? " level" : " levels",
                  pairs_ ? ", paired" : "", ", in blocks of ", block);
  }

  Cost cost(const Stage& stage, const Piece& block) const override {
    const Machine& machine = block.machine;
    const auto& k = machine.costs->blocks;
    const Index whole_depth = stage.layer().depth;
    const Index columns = block.box[stage.lane_axis].size();
    Index rows = 1;
    for (int a = 0; a < stage.lane_axis; ++a) rows *= block.box[a].size();
    const Index parts = Index{1} << levels_;
    const Index slabs = ceil_div(rows, parts * kCell);
    const double row_slabs = real(slabs);
    const double part_columns = real(round_up(ceil_div(columns, parts), kCell));
    const double depth = real(round_up(ceil_div(whole_depth, parts), kCell));
    const double y_lines = row_slabs * part_columns;
    const double x_lines = row_slabs * depth;
    if ((y_lines * real(parts * parts) + (pairs_ ? x_lines : y_lines)) * kCellBytes >
        std::min(kBlockBytesEach, kBlockBytes / machine.threads))
      return {.per_piece = INFINITY};

    const double vectors = machine.vectors_per_cell();
    const double terms = std::pow(12.0 / 7, levels_);  // The parts in a sum, on average.
    const double w_lines = part_columns * depth / kCell;
    const double calls = std::ceil(row_slabs / machine.panel_slabs) * std::ceil(depth / kPassDepth);
    // A panel of one vector has too few sums to hide their latency.
    const double row_vectors =
        rows < kCell ? real(ceil_div(rows, machine.vector_width)) : row_slabs * vectors;
    const double narrow =
        std::fmod(row_vectors, machine.panel_slabs * vectors) == 1 ? k.lone_vector : 0;
    const double l2 = real(machine.l2_bytes);
    const double x_spill = spilled(row_slabs * kPassDepth * kCellBytes, k.l2_reach * l2);
    const bool takes_dots = rows <= kMostDotRows;
    const double per_term =
        takes_dots ? real(rows + 1) * vectors / kCell : (row_vectors + narrow) / 2;
    const double products =
        pairs_ ? paired_cycles(machine, slabs, part_columns, depth)
               : (part_columns + k.extra_columns) *
                     (depth * per_term * (k.slowdown + k.x_past_l2 * x_spill) + calls * k.call);
    // Memory works while the products are made, as far as they last.
    const double distant =
        spilled(real((takes_dots ? stage.domain.back() : columns) * whole_depth) * sizeof(float),
                kSharedCacheBytes);
    const bool widens = has_16_bits(stage.layer().weights);
    const double memory = w_lines * terms * (k.weight + k.weight_distant * distant);
    const double y_spill = spilled(y_lines * kCellBytes * real(parts * parts), l2);
    const double split = whole_depth % kCell == 0 ? 1 : k.split_loads;
    const double sums =
        (widens ? w_lines * (levels_ > 0 ? terms + 1 : 1) * k.w_widened : 0) +
        (levels_ > 0 ? w_lines * (k.w_line + terms * (k.w_term + vectors) * split) : w_lines) +
        x_lines * (takes_dots ? k.dot_line : terms * k.x_term + k.x_line + k.x_vector * vectors) +
        y_lines *
            (terms * (k.y_term + k.y_term_past_l2 * y_spill) + k.y_line + k.y_vector * vectors);
    const double fixed =
        levels_ > 0 ? real(rows * whole_depth) / kCell * k.screened_line + k.screened : k.plain;
    // A sweep has as many input channels as let the block's packed rows stay in L2. They are whole
    // passes, so the rounding does not depend on them.
    const Index fits = machine.l2_bytes / 2 / (slabs * kCell * Index{sizeof(float)});
    const double unhidden = pairs_ ? k.unhidden * memory : 0;
    return {.per_piece =
                std::pow(7, levels_) * (std::hypot(products, memory) + unhidden + sums) + fixed,
            .loops = {.depth = std::max<Index>(fits / kPassDepth, 1) * kPassDepth}};
  }

  double rough_cycles(const Stage& stage, const Machine& machine) const override {
    const double products = real(element_count(stage.domain)) * real(stage.layer().depth);
    return levels_ > 0 ? 0 : products / machine.vector_width / 2;
  }

  bool packs(const Stage&) const override { return false; }

  std::unique_ptr<Contractor> contractor(const TileLayout& layout, const Stage& stage,
                                         const ContractionOperands& operands) const override {
    return std::make_unique<BlockContractor>(layout, stage, operands, levels_, pairs_);
  }

 private:
  int levels_;
  bool pairs_;
};

// A block's rows are read where they lie, and its tiles may not overlap.
Methods offer_levels(const Schedule& plan, const Stage& stage, int least, int most) {
  const Node& node = plan.graph[stage.steps[0].node];
  const auto has_contiguous_rows = [&](int operand) {
    return plan.placements[node.operands[operand]].strides.back() == 1;
  };
  const bool applies = node.op == Op::linear && has_contiguous_rows(0) && has_contiguous_rows(1) &&
                       std::ranges::count(stage.steps, Action::window, &Step::action) == 0;
  Methods methods;
  const Index rows = element_count(stage.domain) / std::max<Index>(stage.domain.back(), 1);
  // No level pays on smaller parts, which take long to find out.
  constexpr Index kLeastRows = 32;
  constexpr Index kLeastChannels = 128;
  if (plan.policy.hurries && plan.policy.use("strassen") != Use::wherever_possible) {
    const Index channels = std::min(stage.layer().depth, stage.domain.back());
    while (most > 0 && (rows < kLeastRows << most || channels < kLeastChannels << most)) --most;
  }
  for (const bool pairs : paired::variants(plan, least > 0 && rows > kMostDotRows)) {
    for (int levels = least; applies && levels <= most; ++levels)
      methods.push_back(std::make_shared<Streamed>(stage.layer(), levels, pairs));
  }
  return methods;
}

}  // namespace

Methods offer(const Schedule& plan, const Stage& stage) { return offer_levels(plan, stage, 0, 0); }

Methods offer_strassen(const Schedule& plan, const Stage& stage) {
  return offer_levels(plan, stage, 1, kMostStrassenLevels);
}

}  // namespace tailfuse::cpu::streamed
