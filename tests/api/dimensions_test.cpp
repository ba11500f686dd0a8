#include <gtest/gtest.h>

#include <condition_variable>
#include <thread>

#include "api/access.h"
#include "base/pool.h"
#include "cpu/runner.h"
#include "ir/dimensions.h"
#include "ir/text_form.h"
#include "support/random_graph.h"

namespace tailfuse::testing {
namespace {

// With a dimension for most axes of its inputs. Those of one extent share it.
ir::Graph opened(const ir::Graph& fixed, Random& random) {
  ir::Graph graph;
  for (Id id = 0; id < fixed.size(); ++id) {
    Node node = fixed[id];
    for (int axis = 0; node.op == Op::input && axis < node.rank(); ++axis) {
      if (node.shape[axis] == 0 || random.one_in(axis == 1 ? 1 : 5)) continue;
      const std::string name = concat("d", axis, "_", node.shape[axis]);
      int index = ir::find_dimension(graph.dimensions, name);
      if (index < 0) index = ir::add_dimension(graph.dimensions, name, node.shape[axis]);
      node.formulas.push_back({&Attributes::shape, axis, ir::Formula::dimension(index)});
    }
    graph.add(std::move(node));
  }
  for (const Id output : fixed.outputs()) graph.add_output(output);
  return graph;
}

ir::Graph random_open_graph(Index seed, Random& random) {
  const std::array draws = {random_graph, random_linear_tail, random_typed_graph, random_attention};
  return opened(draws[seed % draws.size()](random), random);
}

Graph public_graph(const ir::Graph& graph) {
  Graph made;
  Access::ir(made) = graph;
  return made;
}

// Whether an index that suits the drawn graph may be out of range at these sizes.
bool reads_beyond(const ir::Graph& drawn, const ir::Graph& bound) {
  for (Id id = 0; id < drawn.size(); ++id) {
    if (ir::first_indices(drawn[id].op) == 0) continue;
    const Id x = drawn[id].operands[0];
    if (!std::ranges::equal(drawn[x].shape, bound[x].shape, std::less_equal{})) return true;
  }
  return false;
}

TEST(Dimensions, RandomGraphsMatchReferenceWhicheverShapesCameBefore) {
  Index others = 0;
  const Index count = from_environment("TAILFUSE_GRAPHS", 400);
  for (Index seed = 0; seed < count; ++seed) {
    Random random(seed);
    const ir::Graph graph = random_open_graph(seed, random);
    Options options{.rewrites = random_rewrites(random), .freeze = random.one_in(2)};
    if (random.one_in(3)) options.rewrites["split_batch"] = true;
    if (random.one_in(3)) options.rewrites["winograd"] = true;
    if (seed / 4 % 2 == 1) options.rewrites["segments"] = true;
    const Program shared = compile(Graph::parse(ir::print(graph)), options);
    Arrays inputs = random_inputs(graph, random);
    run(shared, public_graph(graph), inputs);
    for (int trial = 0; trial < 3; ++trial) {
      Shape sizes = graph.dimensions.sizes;
      for (Index& size : sizes)
        size = std::max<Index>(size + random.pick<Index>({0, 0, 1, 2, 4, -1, -2}), 1);
      ir::Graph bound;
      if (error_of([&] { bound = ir::checked_at(graph, sizes); }) != "no error") continue;
      SCOPED_TRACE(ir::print(bound));
      const Arrays drawn = random_inputs(bound, random);
      for (int i = 0; i < length(inputs); ++i) {
        if (bound[bound.sources()[i]].op == Op::input) inputs[i] = drawn[i];
      }
      if (reads_beyond(graph, bound)) continue;
      const auto expected = reference_outputs(bound, inputs);
      if (is_ill_conditioned(bound, inputs, expected, random)) continue;
      others += sizes != graph.dimensions.sizes ? 1 : 0;
      const Graph there = public_graph(bound);
      const Arrays got = run(shared, there, inputs, {.threads = 2});
      ASSERT_NO_FATAL_FAILURE(expect_close(got, expected));
      expect_same_bits(got, run(compile(there, options), there, inputs, {.threads = 1}));
    }
  }
  EXPECT_GT(others, count / 2);
}

TEST(Dimensions, ABinderShowsWhatACopyWouldBe) {
  Index shown = 0;
  const Index count = from_environment("TAILFUSE_GRAPHS", 400);
  for (Index seed = 0; seed < count; ++seed) {
    Random random(seed);
    const ir::Binder binder(random_open_graph(seed, random));
    for (int trial = 0; trial < 6; ++trial) {
      Shape sizes = binder.graph().dimensions.sizes;
      for (Index& size : sizes) size = random.pick<Index>({size, size, 0, 1, size + 1, 3 * size});
      ir::Graph copy;
      const std::string error = error_of([&] { copy = ir::checked_at(binder.graph(), sizes); });
      const auto compare = [&](const ir::Graph& graph) {
        ++shown;
        EXPECT_EQ(ir::print(graph), ir::print(copy));
        for (Id id = 0; id < graph.size(); ++id) EXPECT_EQ(graph[id].shape, copy[id].shape);
      };
      ASSERT_EQ(error_of([&] { binder.show(sizes, compare); }), error);
    }
  }
  EXPECT_GT(shown, count);
}

TEST(Dimensions, OneRewritingIsWhatEachOfItsShapesWouldGet) {
  Index served = 0;
  const Index count = from_environment("TAILFUSE_GRAPHS", 400);
  for (Index seed = 0; seed < count; ++seed) {
    Random random(seed);
    const ir::Graph graph = random_open_graph(seed, random);
    const auto forced = random.one_in(2) ? random_rewrites(random) : std::map<std::string, bool>();
    const auto rewritten = [&](const ir::Graph& from) {
      return rewrite::run(from, forced, true,
                          {.budgeted = true, .interprets = true, .has_winograd = true})
          .graph;
    };
    const ir::Graph first = rewritten(graph);
    Shape sizes = graph.dimensions.sizes;
    for (Index& size : sizes) size *= random.pick<Index>({1, 2, 3, 50});
    ir::Graph bound;
    if (error_of([&] { bound = ir::checked_at(graph, sizes); }) != "no error" ||
        first.dimensions.unmet_by(sizes) != nullptr)
      continue;
    served += sizes != graph.dimensions.sizes ? 1 : 0;
    ASSERT_EQ(ir::print(first.at(sizes)), ir::print(rewritten(bound))) << ir::print(bound);
  }
  EXPECT_GT(served, count / 10);
}

Graph convolution_of_any_picture(Index channels) {
  Graph graph;
  const Value x = graph.input("x", {1, channels, 8, 8}, {"batch", "", "height", "width"});
  const Value w = graph.param("w", {channels, channels, 3, 3});
  graph.output(graph.apply("relu", {graph.apply("conv", {x, w})}));
  return graph;
}

Arrays run_at(const Program& program, const Array& w, const Shape& shape, int threads = 1) {
  Array x(shape);
  for (Index i = 0; i < x.size(); ++i) x[i] = static_cast<float>(i * 7919 % 257) / 128 - 1;
  Arrays y = {Array(program.output_shapes({shape, w.input().shape})[0])};
  program.run({x.input(), w.input()}, {y[0].output()}, {.threads = threads});
  return y;
}

TEST(Dimensions, AWrongSizeNamesTheInputAndTheAxis) {
  const Graph graph = convolution_of_any_picture(2);
  EXPECT_EQ(graph.dimensions({3}),
            (std::vector<std::string>{"batch", "", "height - 2", "width - 2"}));
  const auto error_at = [](const Graph& own, const std::vector<Shape>& shapes) {
    return error_of([&] { compile(own).output_shapes(shapes); });
  };
  EXPECT_EQ(error_at(graph, {{5, 2, 9, 2}, {2, 2, 3, 3}}),
            "input x has 2 on axis 3 (width), which the graph cannot take: conv: the kernel spans "
            "3 on axis 3 but x has only 2 with padding");
  EXPECT_EQ(error_at(graph, {{5, 3, 9, 9}, {2, 2, 3, 3}}),
            "input x has shape [5, 3, 9, 9] but the graph expects [5, 2, 9, 9]: axis 1 must be 2");
  EXPECT_EQ(error_at(graph, {{5, 2}, {2, 2, 3, 3}}),
            "input x has shape [5, 2] but the graph expects 4 axes");
  const Graph pair = Graph::parse(
      "tfg 2\ndim n = 4\nrequire n % 4 == 0\nx = input f32[2, n]\ny = input f32[n]\nz = add(x, "
      "y)\nreturn z");
  EXPECT_EQ(error_at(pair, {{2, 6}, {6}}),
            "input x has 6 on axis 1 (n), but the graph requires 4 * (n // 4) == n");
  EXPECT_EQ(error_at(pair, {{2, 8}, {4}}),
            "input y has shape [4] but the graph expects [8]: axis 0 must be n, which is 8");
}

TEST(Dimensions, ALayerKeepsTwoPackedFormsOverManyShapes) {
  const Graph graph = convolution_of_any_picture(32);
  Random random(1);
  const Array w = random_inputs(Access::ir(graph), random)[1];
  const std::size_t before = pool_usage().in_use;
  const Program program = compile(graph, {.freeze = true});
  for (int call = 0; call < 60; ++call)
    run_at(program, w, {random.between(1, 2), 32, random.between(3, 30), random.between(3, 30)});
  // Winograd's largest form has 64 numbers for 9.
  const std::size_t largest = w.size() * sizeof(float) * 64 / 9;
  EXPECT_GT(pool_usage().in_use, before);
  EXPECT_LE(pool_usage().in_use - before, 2 * largest);
}

TEST(Dimensions, TwoPlansServeAllSizesOfABatch) {
  std::string text =
      "tfg 2\ndim n = 2\ny0 = input f32[n, 32, 24, 24]\nw = param f32[32, 32, 3, 3]\n";
  for (int i = 0; i < 3; ++i) text += concat("y", i + 1, " = conv(y", i, ", w, padding=1)\n");
  const ir::Graph graph = ir::parse(text + "return y3", "test");
  std::atomic<int> plans = 0;
  cpu::Tuning tuning;
  tuning.planner = [&](const auto&... given) {
    ++plans;
    return cpu::make_schedule(given...);
  };
  const cpu::Family family(graph, {.freeze = true}, tuning);
  const ForkSafe<cpu::FrozenStore> store;
  Random random(3);
  const Array w = random_inputs(graph, random)[1];
  for (const Index batch : {2, 4, 3, 7}) {
    const ir::Graph bound = graph.at({batch});
    const Arrays inputs = {random_inputs(bound, random)[0], w};
    const Shape shape = {batch, 32, 24, 24};
    std::vector<float> got(element_count(shape));
    cpu::Runner(family, {{batch}}, 2, true)
        .run({inputs[0].input(), w.input()}, {{got.data(), shape, dense_strides(shape)}}, 1,
             &store);
    const Graph whole = public_graph(bound);
    const Array expected = run(compile(whole), whole, inputs)[0];
    for (Index i = 0; i < length(got); ++i) ASSERT_LE(error_ratio(got[i], expected[i]), 1);
  }
  EXPECT_EQ(plans, 2);
}

TEST(Dimensions, EightThreadsGetTheBitsThatEachWouldAlone) {
  const Graph graph = convolution_of_any_picture(16);
  Random random(2);
  const Array w = random_inputs(Access::ir(graph), random)[1];
  const Program shared = compile(graph, {.freeze = true});
  std::array<std::jthread, 8> servers;
  for (Index server = 0; server < 8; ++server) {
    servers[server] = std::jthread([&, server] {
      for (Index call = 0; call < 12; ++call) {
        const Shape shape = {1 + call % 2, 16, 3 + 2 * server, 3 + call * call % 17};
        expect_same_bits(run_at(shared, w, shape),
                         run_at(compile(graph, {.freeze = true}), w, shape));
      }
    });
  }
}

TEST(Dimensions, NoCallWaitsForThePlanOfAnother) {
  std::mutex mutex;
  std::condition_variable changed;
  int planning = 0;
  bool all_at_once = true;
  cpu::Tuning tuning;
  tuning.planner = [&](const auto&... given) {
    std::unique_lock lock(mutex);
    ++planning;
    changed.notify_all();
    all_at_once = changed.wait_for(lock, std::chrono::seconds(20), [&] { return planning == 8; }) &&
                  all_at_once;
    return cpu::make_schedule(given...);
  };
  const Program program =
      Access::compile(convolution_of_any_picture(2), {.freeze = true}, {}, tuning);
  const Array w({2, 2, 3, 3});
  {
    std::array<std::jthread, 8> servers;
    for (Index server = 0; server < 8; ++server)
      servers[server] = std::jthread([&, server] { run_at(program, w, {1, 2, 5, 5 + server}); });
  }
  EXPECT_TRUE(all_at_once);
}

}  // namespace
}  // namespace tailfuse::testing
