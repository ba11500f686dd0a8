// A decoder that makes one token, with caches of any length.
#include <gtest/gtest.h>

#include <regex>
#include <set>

#include "api/access.h"
#include "cpu/runner.h"
#include "ir/dimensions.h"
#include "ir/text_form.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

constexpr int kDecoderLayers = 6;

// Each layer also reads a row of a table at the length, and one at an index.
ir::Graph decoder(Index rows = 1, bool has_length_for_each = false) {
  std::string text = "tfg 4\n";
  for (int i = 0; i < (has_length_for_each ? kDecoderLayers : 1); ++i)
    text += concat("dim n", i, " = 5\n");
  text += concat("h0 = input f32[", rows, ", 32]\nplaces = param f32[40, 32]\n");
  std::string results;
  for (int layer = 0; layer < kDecoderLayers; ++layer) {
    const std::string own = concat(R"(
        w@ = param f32[32, 32]
        u@ = param f32[32, 32]
        cache@ = input f32[n%, 32]
        id@ = input i64[1] ~ uniform(0, 3)
        q@ = linear(h@, w@)
        keys@ = concat(cache@, q@, axes=[0])
        seen@ = attention(q@, keys@, keys@)
        place@ = slice(places, start=[n%, 0], shape=[1, 32])
        placed@ = add(seen@, place@)
        row@ = embedding(places, id@)
        mixed@ = mul(placed@, row@)
        more@ = linear(mixed@, u@)
        h)",
                                   layer + 1, " = add(h@, more@)\n");
    text += std::regex_replace(
        std::regex_replace(own, std::regex("%"), has_length_for_each ? "@" : "0"), std::regex("@"),
        std::to_string(layer));
    results += concat(", keys", layer);
  }
  return ir::parse(concat(text, "return h", kDecoderLayers, results), "test");
}

Graph for_users(const ir::Graph& graph) {
  Graph made;
  Access::ir(made) = graph;
  return made;
}

TEST(Segments, ANewLengthPlansNoLayerAgain) {
  const ir::Graph graph = decoder();
  int plans = 0;
  int layers = 0;
  cpu::Tuning tuning;
  tuning.planner = [&](const ir::Graph& part, const auto&... rest) {
    ++plans;
    for (Id id = 0; id < part.size(); ++id) layers += part[id].op == Op::linear ? 1 : 0;
    return cpu::make_schedule(part, rest...);
  };
  for (const bool freeze : {false, true}) {
    const Program program = Access::compile(for_users(graph), {.freeze = freeze}, {}, tuning);
    const Program whole = compile(for_users(graph), {.rewrites = {{"segments", false}}});
    EXPECT_EQ(whole.explain().find("segment"), std::string::npos);
    Random random(1);
    for (const Index length : {5, 6, 7, 30, 6, 2}) {
      plans = layers = 0;
      const ir::Graph bound = ir::checked_at(graph, {length});
      const Arrays inputs = random_inputs(bound, random);
      const Arrays outputs = run(program, for_users(bound), inputs, {.threads = 2});
      expect_close(outputs, reference_outputs(bound, inputs));
      expect_same_bits(run(compile(for_users(graph), {.freeze = freeze}), for_users(bound), inputs,
                           {.threads = 1}),
                       outputs);
      EXPECT_EQ(layers == 0, length != 5);
      if (length != 5) {
        EXPECT_LE(plans, 2);
      }
    }
  }
}

TEST(Segments, LayersShareAPlanWhateverTheirDimensionsAreCalled) {
  const ir::Graph graph = decoder(1, true);
  int plans = 0;
  cpu::Tuning tuning;
  tuning.planner = [&](const auto&... all) {
    ++plans;
    return cpu::make_schedule(all...);
  };
  const Program program = Access::compile(for_users(graph), {}, {}, tuning);
  Random random(1);
  const auto plans_at = [&](const Shape& lengths) {
    plans = 0;
    const ir::Graph bound = ir::checked_at(graph, lengths);
    const Arrays inputs = random_inputs(bound, random);
    expect_close(run(program, for_users(bound), inputs), reference_outputs(bound, inputs));
    return plans;
  };
  EXPECT_GT(plans_at(Shape(kDecoderLayers, 5)), 2);
  EXPECT_LE(plans_at(Shape(kDecoderLayers, 9)), 2);
  EXPECT_GT(plans_at({7, 9, 8, 9, 7, 8}), 2);
}

TEST(Segments, AreOnlyForAFewRows) {
  EXPECT_NE(compile(for_users(decoder(8))).explain().find("segment 2"), std::string::npos);
  EXPECT_EQ(compile(for_users(decoder(9))).explain().find("segment"), std::string::npos);
}

TEST(Segments, AnErrorAndAProfileNameEachLayerByItself) {
  const ir::Graph graph = decoder();
  const Program program = compile(for_users(graph));
  Random random(2);
  Arrays inputs = random_inputs(graph, random);
  Arrays outputs = blank_outputs(graph, random);
  const Profile profile = program.profile_typed(views(inputs), targets(outputs));
  std::set<int> stages;
  std::set<int> values;
  for (const StageProfile& stage : profile.stages) {
    stages.insert(stage.stage);
    for (const Value value : stage.values) values.insert(value.id);
  }
  EXPECT_EQ(stages.size(), profile.stages.size());
  for (Id id = 0; id < graph.size(); ++id)
    EXPECT_TRUE(values.contains(id) || graph[id].op != Op::linear) << graph.name(id);
  inputs[std::ranges::find(graph.sources(), graph.port_named("id4")) - graph.sources().begin()].set(
      0, 40);
  EXPECT_EQ(error_of([&] { run(program, for_users(graph), inputs); }),
            "row4: embedding: index 40 is out of range for axis 0, which has 40 elements");
}

}  // namespace
}  // namespace tailfuse::testing
