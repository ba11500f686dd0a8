#include "cuda/codegen/tile_source.h"

#include "cuda/codegen/tail_source.h"
#include "cuda/schedule/schedule.h"

namespace tailfuse::cuda {
namespace {

constexpr Index kWordBytes = 4;
constexpr Index kWarpsPerBlock = kPlainBlock / kWarp;

// Each of these declares `Layer`, adds the launches that pack its operands, and returns what the
// packed weights depend on.

std::string write_convolution(ModuleWriter& writer, const Tiling& tiling, const ir::Node& node) {
  const Pipeline& pipe = tiling.pipe;
  Convolution conv = describe_convolution(writer.plan(), node);
  const std::string weights = literal(conv.w);
  conv.x.slot = writer.slot_of(node.operands[0]);
  conv.w.slot = writer.slot_of(node.operands[1]);

  std::string phases;
  std::string halves;
  std::string layout;
  int steps = 0;
  for (const TilePhase& phase : tiling.phases) {
    phases += concat(",\n  Phase<", literal(phase.patch), ", ", steps, ", ", phase.steps.size());
    for (const TileProduct& p : phase.products)
      phases += concat(",\n    Product<", p.set, ", ", p.step, ", ", p.cell, ", ", p.gap, ">");
    phases += ">";
    for (const auto& [first, second] : phase.steps)
      halves += concat(first.tap, ",", first.octet, ", ", second.tap, ",", second.octet, ", ");
    steps += length(phase.steps);
    layout += concat(steps, " ");
  }
  const int plane_phases = phase_count(conv.d, tiling.layout.depth);
  const int row_phases = phase_count(conv.h, tiling.layout.rows);
  const Axes& tiles = tiling.tail.tiles;
  const Shape fields = {plane_phases,
                        row_phases,
                        ceil_div(tiles.d, plane_phases),
                        ceil_div(tiles.h, row_phases),
                        tiles.w,
                        tiling.octets,
                        input_bytes(tiling)};
  writer.declare(concat("using Layer = ConvolutionLayer<kPipe, ", literal(conv),
                        ",\n  kLayout0, ConvolutionTiling{", join(fields), "}", phases, ">;"));
  writer.declare(concat("TAILFUSE_TABLE int kHalves[] = {", halves, "};"));

  const Index channels = round_up(conv.w.extent.n, kTileRows);
  writer.reserve(kPackedWeights,
                 channels / kTileRows * steps * pipe.chunks * pipe.parts() * kStepBytes +
                     channels * kWordBytes);
  writer.reserve(kMarks, tiling.jobs * tiling.tiles * pipe.chunks * pipe.team_warps() * kWordBytes);
  writer.add_kernel(
      {.entry = "pack_weights", .blocks = channels / kWarpsPerBlock, .packs_weights = true},
      "  Layer::pack_weights(args, kHalves);\n");
  return concat(weights, layout, halves);
}

std::string write_linear(ModuleWriter& writer, const Tiling& tiling, const ir::Node& node) {
  const Pipeline& pipe = tiling.pipe;
  View x = as_matrix(writer.plan(), node.operands[0]).value();
  View w = as_matrix(writer.plan(), node.operands[1]).value();
  const std::string weights = literal(w);
  x.slot = writer.slot_of(node.operands[0]);
  w.slot = writer.slot_of(node.operands[1]);
  writer.declare(concat("using Layer = LinearLayer<kPipe, ", literal(x), ",\n  ", literal(w),
                        ", kLayout0, ", tiling.octets, ">;"));
  writer.reserve(kMarks, tiling.tiles * 4 * pipe.consumers * kWordBytes);

  const auto pack = [&](Scratch slot, Index rows) {
    const bool is_weights = slot == kPackedWeights;
    const char* const name = is_weights ? "weights" : "input";
    const char* const type = is_weights ? "  Layer::Weights" : "  Layer::Input";
    const Index cells = rows * pipe.chunks * tiling.octets;
    writer.reserve(slot, cells * pipe.parts() * kCellBytes + rows * kWordBytes);
    if (pipe.rounding != Rounding::none) {
      writer.add_kernel({.entry = concat("measure_", name),
                         .blocks = rows / kWarpsPerBlock,
                         .packs_weights = is_weights},
                        concat(type, "::measure(args);\n"));
    }
    writer.add_kernel(
        {.entry = concat("pack_", name), .blocks = blocks_for(cells), .packs_weights = is_weights},
        concat(type, "::pack(args);\n"));
  };
  pack(kPackedWeights, round_up(w.extent.c, pipe.columns));
  pack(kPackedInput, round_up(x.extent.n * x.extent.c, Index{pipe.consumers} * kTileRows));
  return concat(weights, pipe.columns);
}

}  // namespace

Module tile_module(const plan::Plan& plan, const Tiling& tiling) {
  const ir::Node& node = plan.graph[head(tiling.tail.stage)];
  const Pipeline& pipe = tiling.pipe;
  const bool is_linear = node.op == ir::Op::linear;
  const std::string name = is_linear ? "linear" : "convolution";
  ModuleWriter writer(plan, {name + ".h", "reduction.h", "store.h"});
  writer.declare(concat("constexpr Pipeline kPipe = ", literal(pipe), ";"));
  TailWriter tail(writer, tiling);
  const std::string packing =
      is_linear ? write_linear(writer, tiling, node) : write_convolution(writer, tiling, node);

  if (pipe.chunks > pipe.chunks_per_flush) {
    writer.reserve(kRunningSums, tiling.blocks * pipe.consumers * kTileRows * pipe.sets *
                                     pipe.columns * kWordBytes);
  }
  writer.add_kernel({.entry = name,
                     .blocks = tiling.blocks,
                     .threads = pipe.threads(),
                     .shared_bytes = pipe.shared_bytes(),
                     .wants_all_registers = true,
                     .least_registers = pipe.moves_registers() ? kEntryRegisters : 0},
                    "  run_pipeline<kPipe, Layer, Tail>(args);\n");

  // More blocks than the pipeline has, so that most of them read all their marks at once.
  constexpr Index kMostRedoBlocks = 512;
  const int warps = 4 * (pipe.alternate ? 1 : pipe.consumers);
  const Index per_job = std::clamp<Index>(kMostRedoBlocks / tiling.jobs, 1, tiling.tiles);
  writer.add_kernel({.entry = "redo",
                     .blocks = per_job * tiling.jobs,
                     .threads = warps * kWarp,
                     .shared_bytes = warps * kStagingBytes,
                     .wants_all_registers = true},
                    "  redo_tiles<kPipe, kLayout0, Layer, Tail>(args);\n");
  tail.add_merges();
  return std::move(writer).finish(concat(packing, " ", literal(pipe.rounding), tiling.octets));
}

}  // namespace tailfuse::cuda
