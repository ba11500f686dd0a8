// A program of its own, as it replaces operator new in order to make each allocation fail in turn.
#include <gtest/gtest.h>

#include <atomic>
#include <cstdlib>
#include <new>
#include <numeric>

#include "base/pool.h"
#include "base/text.h"
#include "tailfuse/tailfuse.h"

namespace {

std::atomic<long> allocations_until_failure{-1};

}  // namespace

[[gnu::noinline]] void* operator new(std::size_t bytes) {
  void* const data = allocations_until_failure-- == 0 ? nullptr : std::malloc(bytes + (bytes == 0));
  if (data == nullptr) throw std::bad_alloc();
  return data;
}
void* operator new(std::size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(bytes);
}
[[gnu::noinline]] void operator delete(void* data) noexcept { std::free(data); }
[[gnu::noinline]] void operator delete(void* data, std::size_t /*bytes*/) noexcept {
  std::free(data);
}

namespace tailfuse {
namespace {

constexpr std::string_view kText =
    "x = input f32[2, 3, 8, 8]\nw = param f32[4, 3, 3, 3]\nc = conv(x, w)\nn = batch_norm(c)\n"
    "y = max_pool(n, window=[2, 2])\nreturn y";

// Returns false if `action` makes too few allocations to reach that one.
template <class Action>
bool fails_cleanly_at(long allocation, const Action& action) {
  std::string message = "no error";
  allocations_until_failure = allocation;
  try {
    action();
  } catch (const OutOfMemory& error) {
    message = error.what();
  }
  if (allocations_until_failure.exchange(-1) >= 0) return false;
  EXPECT_TRUE(message.starts_with("out of memory") && message.find(" bytes") != std::string::npos)
      << "allocation " << allocation << ": " << message;
  return true;
}

// Every allocation among the first few hundred, and ever fewer of the later ones.
long next_to_fail(long allocation) { return allocation + 1 + allocation / 200; }

TEST(AllocationFailure, ParsingPrintingAndCompilingReportIt) {
  const Graph graph = Graph::parse(kText);
  const Options options;
  const std::vector<std::function<void()>> actions = {
      [] { Graph::parse(kText); }, [&] { graph.text(); }, [&] { compile(graph, options); }};
  for (const auto& action : actions) {
    long at = 0;
    while (fails_cleanly_at(at, action)) at = next_to_fail(at);
    EXPECT_GT(at, 10);
  }
}

TEST(AllocationFailure, AProgramReportsItAndStillWorks) {
  std::vector<float> values(384);
  std::iota(values.begin(), values.end(), -100.0f);
  std::vector<float> result(72);
  const std::vector<Input> inputs = {{values.data(), {2, 3, 8, 8}}, {values.data(), {4, 3, 3, 3}}};
  const std::vector<Output> outputs = {{result.data(), {2, 4, 3, 3}}};
  const Graph fixed = Graph::parse(kText);
  const Graph open = Graph::parse(
      concat("tfg 2\ndim k = 5\nx = input f32[2, 3, 8, k]", kText.substr(kText.find('\n'))));

  for (const auto& each : {std::pair(fixed, false), {fixed, true}, {open, false}}) {
    const Graph& graph = each.first;
    const Options options{.rewrites = {{"winograd", each.second}}, .freeze = true};
    compile(graph, options).run(inputs, outputs);
    const std::vector<float> expected = result;
    // First calls plan and pack. Later ones only allocate what a run needs.
    for (const bool first_call : {true, false}) {
      long at = 0;
      for (bool failed = true; failed; at = next_to_fail(at)) {
        const Program program = compile(graph, options);
        const auto run = [&] { program.run(inputs, outputs, {.threads = 2}); };
        if (!first_call) run();
        failed = fails_cleanly_at(at, run);
        std::ranges::fill(result, 0.0f);
        run();
        ASSERT_EQ(result, expected) << "after allocation " << at;
      }
      EXPECT_GT(at, 10);
    }
  }
  EXPECT_EQ(pool_usage().in_use, 0);
}

// Those of the arguments do not depend on the graph's stages.
TEST(WarmCall, AllocatesNothingForItsStages) {
  const std::vector<float> values(1 << 16, 0.01f);
  std::vector<float> result(1 << 16);
  const Shape shape = {1, 48, 20, 20};
  const std::vector<Input> inputs = {
      {values.data(), shape}, {values.data(), {48, 48, 1, 1}}, {values.data(), {48, 1, 3, 3}}};
  const std::vector<Output> outputs = {{result.data(), shape}};
  const auto allocations = [&](int blocks, bool carries) {
    std::string text =
        "y0 = input f32[1, 48, 20, 20]\nw = param f32[48, 48, 1, 1]\nd = param f32[48, 1, 3, 3]\n";
    for (int i = 0; i < blocks; ++i) {
      text += concat("a", i, " = conv(y", i, ", w)\nb", i, " = avg_pool(a", i,
                     ", window=[3, 3], stride=[1, 1], padding=[1, 1])\nc", i, " = conv(b", i,
                     ", d, padding=1, groups=48)\n", "m", i, " = mean(c", i,
                     ", axes=[2, 3], keepdim=true)\ns", i, " = conv(m", i, ", w)\ny", i + 1,
                     " = mul(c", i, ", s", i, ")\n");
    }
    const Program program = compile(Graph::parse(concat(text, "return y", blocks)),
                                    {.rewrites = {{"carry_rows", carries}}, .freeze = true});
    for (int call = 0; call < 2; ++call) program.run(inputs, outputs, {.threads = 1});
    const long before = allocations_until_failure;
    program.run(inputs, outputs, {.threads = 1});
    return before - allocations_until_failure;
  };
  for (const bool carries : {false, true})
    EXPECT_EQ(allocations(6, carries), allocations(2, carries));
}

}  // namespace
}  // namespace tailfuse
