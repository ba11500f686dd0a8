#include "cuda/codegen/sources.h"

#include "cuda/codegen/tail_source.h"

namespace tailfuse::cuda {
namespace {

constexpr Index kWordBytes = 4;
constexpr Index kWarpsPerBlock = kPlainBlock / kWarp;

// Each of these declares `Layer`, adds the launches that pack its operands, and returns what the
// packed weights depend on.

std::string write_convolution(ModuleWriter& writer, const Tiling& tiling, const Node& node) {
  const Pipeline& pipe = tiling.pipe;
  const Convolution conv = writer.convolution(node);
  const std::string weights = literal(describe_convolution(writer.plan(), node).w);

  std::string phases;
  std::string halves;
  std::string layout;
  int steps = 0;
  for (int number = 0; number < length(tiling.phases); ++number) {
    const TilePhase& phase = tiling.phases[number];
    phases += concat(",\n  Phase<", literal(phase.patch), ", ", steps, ", ", phase.steps.size(),
                     ", ", tiling.work[number]);
    for (const TileProduct& p : phase.products)
      phases += concat(",\n    Product<", p.set, ", ", p.step, ", ", p.packet, ", ", p.gap, ", ",
                       std::boolalpha, p.first, ">");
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
                        tiles.n,
                        ceil_div(tiles.d, plane_phases),
                        ceil_div(tiles.h, row_phases),
                        tiles.w,
                        tiling.octets,
                        input_bytes(tiling)};
  writer.declare(concat("using Layer = ConvolutionLayer<kPipe, ", literal(conv),
                        ",\n  kLayout0, ConvolutionTiling{", join(fields), ", ", std::boolalpha,
                        tiling.draws, "}", phases, ">;"));
  writer.declare(concat("TAILFUSE_TABLE int kHalves[] = {", halves, "};"));

  const Index channels = round_up(conv.w.extent.n, kTileRows);
  writer.reserve(kPackedWeights,
                 channels / kTileRows * steps * pipe.chunks * pipe.parts() * kStepBytes +
                     channels * kWordBytes);
  writer.add_kernel({.entry = "pack_weights",
                     .blocks = channels,
                     .shared_bytes = kWarpsPerBlock * kWordBytes,
                     .packs_weights = true},
                    "  Layer::Filters::pack(args, kHalves);\n");
  if (tiling.draws) {
    const Index counters = tiling.channel_blocks * length(tiling.phases);
    writer.reserve(kTickets, counters * kWordBytes);
    writer.add_kernel(
        {.entry = "clear_tickets", .blocks = blocks_for(counters)},
        concat("  if (grid_thread() < ", counters,
               ") ptx::store(slot<unsigned>(args, kTickets) + grid_thread(), 0U);\n"));
  }
  return concat(weights, layout, halves);
}

std::string write_linear(ModuleWriter& writer, const Tiling& tiling, const Node& node) {
  const Pipeline& pipe = tiling.pipe;
  const auto matrix = [&](Id id) { return writer.bound(as_matrix(writer.plan(), id).value(), id); };
  const View x = matrix(node.operands[0]);
  const View w = matrix(node.operands[1]);
  writer.declare(concat("using Layer = LinearLayer<kPipe, ", literal(x), ",\n  ", literal(w),
                        ", kLayout0, ", tiling.octets, ", ", std::boolalpha, tiling.packs_input,
                        ", ", tiling.packs_weights, ">;"));

  const auto pack = [&](Scratch slot, Index rows) {
    const bool is_weights = slot == kPackedWeights;
    const Index packets = rows * pipe.chunks * tiling.octets;
    writer.reserve(slot, packets * pipe.parts() * kPacketBytes + rows * kWordBytes);
    writer.add_kernel({.entry = is_weights ? "pack_weights" : "pack_input",
                       .blocks = rows / kWarpsPerBlock,
                       .wants_all_registers = true,
                       .packs_weights = is_weights},
                      concat("  Layer::", is_weights ? "Weights" : "Input", "::pack(args);\n"));
  };
  if (tiling.packs_weights) pack(kPackedWeights, round_up(w.extent.c, pipe.columns));
  if (tiling.packs_input)
    pack(kPackedInput, round_up(x.extent.n * x.extent.c, Index{pipe.consumers} * kTileRows));
  return concat(literal(w.extent), literal(w.stride), literal(w.format), pipe.columns);
}

}  // namespace

Module tile_module(const plan::Plan& plan, const Tiling& tiling, const Policy& policy) {
  const Node& node = plan.graph[tiling.tail.stage.seed];
  const Pipeline& pipe = tiling.pipe;
  const bool is_linear = node.op == Op::linear;
  const std::string name = is_linear ? "linear" : "convolution";
  ModuleWriter writer(plan, policy, {name + ".h", "reduction.h", "store.h"});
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
  tail.add_merges();
  return std::move(writer).finish(concat(packing, " ", literal(pipe.rounding), tiling.octets));
}

}  // namespace tailfuse::cuda
