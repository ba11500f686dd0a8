// The micro-kernels on one core, with their data in cache. TAILFUSE_ISA picks the kernels.
#include <benchmark/benchmark.h>

#include <random>

#include "base/pool.h"
#include "cpu/dispatch.h"
#include "ir/op.h"

namespace tailfuse::cpu {
namespace {

Buffer random_floats(Index count) {
  std::minstd_rand engine(1);
  std::uniform_real_distribution<float> draw(-1, 1);
  Buffer buffer = allocate(count);
  std::generate_n(buffer.get(), count, [&] { return draw(engine); });
  return buffer;
}

void report_rate(benchmark::State& state, const char* unit, double each) {
  state.counters[unit] = benchmark::Counter(each, benchmark::Counter::kIsIterationInvariantRate);
}

void peak(benchmark::State& state) {
  double flops = 0;
  while (state.KeepRunning()) flops = best_kernels().saturate(100'000);
  report_rate(state, "FLOP", flops);
}
BENCHMARK(peak);

void multiply(benchmark::State& state) {
  const Kernels& kernels = best_kernels();
  const Index row_count = state.range(0);
  const Index depth = state.range(1);
  const Index taps = state.range(2);
  std::vector<Row> rows(row_count);
  for (Index i = 0; i < row_count; ++i) rows[i] = {i * depth, i * kCell};
  std::vector<TapRun> runs(taps);
  for (Index i = 0; i < taps; ++i) runs[i] = {i * depth, i * depth * kCell};
  const Index channels = Index{kernels.panel_slabs} * kCell;
  const Buffer input = random_floats((row_count + taps) * depth);
  const Buffer weights = random_floats(taps * depth * channels);
  const Buffer out = random_floats(row_count * channels);
  const Product product{.input = input.get(),
                        .weights = weights.get(),
                        .bias = weights.get(),
                        .out = out.get(),
                        .rows = rows.data(),
                        .row_count = row_count,
                        .runs = runs.data(),
                        .run_count = taps,
                        .depth = depth,
                        .channels = static_cast<int>(channels),
                        .weights_per_slab = taps * depth * kCell,
                        .out_per_slab = row_count * kCell};
  while (state.KeepRunning()) kernels.multiply(product);
  report_rate(state, "FLOP", static_cast<double>(2 * row_count * depth * taps * channels));
}
BENCHMARK(multiply)
    ->ArgNames({"rows", "depth", "taps"})
    ->Args({240, 256, 1})
    ->Args({512, 64, 4})
    ->Args({256, 32, 1})
    ->Args({256, 32, 4})
    ->Args({1008, 24, 3})
    ->Args({240, 64, 9});

void map(benchmark::State& state) {
  constexpr Index kCells = 128;
  const auto op = static_cast<ir::Op>(state.range(0));
  const Buffer in = random_floats(kCells * kCell);
  const Buffer out = random_floats(kCells * kCell);
  const Plane plane{
      .out = out.get(), .in = {in.get(), in.get(), in.get()}, .inner = {kCells, {kCell, kCell}}};
  const auto kernel = best_kernels().map[state.range(0)];
  while (state.KeepRunning()) kernel(plane);
  state.SetLabel(std::string(ir::info(op).name));
  report_rate(state, "floats", kCells * kCell);
}
BENCHMARK(map)->DenseRange(0, kMapOpCount - 1);

}  // namespace
}  // namespace tailfuse::cpu
