#include "ir/text_form.h"

#include <gtest/gtest.h>

#include "support/random_graph.h"

namespace tailfuse::testing {
namespace {

std::string error_in(const std::string& text) {
  return error_of([&] { ir::parse(text, "net.tfg"); });
}

// A graph of format version 1. Every later release has to read it to the same graph.
constexpr const char* kVersion1 = R"(tfg 1
x = input f32[2, 4, 9, 9] ~ uniform(0, 1)
conv.w = param f32[4, 3, 3, 3] ~ normal(0, 0.1)
up = conv_transpose(x, conv.w, stride=[2, 2], padding=[1, 0], output_padding=[1, 0], dilation=[1, 2], groups=2)
low = clamp(up, -inf, 0.30000000000000004)
pool = avg_pool(low, window=[3, 3], stride=[2, 1], ceil_mode=true, count_include_pad=false)
norm = layer_norm(pool, axes=[2, 3], eps=0.001)
total = sum(norm, axes=[1], keepdim=true)
flat = reshape(total, shape=[2, -1])
return flat, pool
)";

TEST(TextForm, Version1ReadsAndPrintsUnchanged) {
  const ir::Graph graph = ir::parse(kVersion1, "net.tfg");
  EXPECT_EQ(ir::print(graph), kVersion1);
  EXPECT_EQ(graph[graph.outputs()[0]].shape, (Shape{2, 171}));
  EXPECT_EQ(graph[graph.outputs()[1]].shape, (Shape{2, 6, 9, 19}));
}

TEST(TextForm, LineEndsBomTabsAndCommentsChangeNothing) {
  const std::string clean = ir::print(ir::parse("x = input f32[2]\ny = mul(x, 2)\nreturn y", ""));
  for (const char* text :
       {"\xEF\xBB\xBFx = input f32[2]\r\n\r\ny\t=\tmul( x,+2.0 , ) # \xC3\xA9\r\nreturn y\r\n",
        "# note\rtfg 1\rx=input f32[2]\ry=mul(x,2e0)\rreturn y\r\r"}) {
    EXPECT_EQ(ir::print(ir::parse(text, "")), clean);
  }
}

TEST(TextForm, ErrorsNameTheLineAndTheCause) {
  const std::vector<std::pair<const char*, const char*>> cases = {
      {"y = conv(x, w)", "conv: x has 8 channels but w expects 16"},
      {"y = conv(x, w, groups=3)", "conv: the 4 filters of w do not divide into 3 groups"},
      {"y = conv(x)", "conv: takes 2 to 3 operands, not 1"},
      {"y = conv(w, w, stride=0)", "conv: stride must be between 1 and 2^31, not 0"},
      {"y = conv(w, w, stride=[1, 1, 1])", "conv: stride has 3 entries for 2 spatial axes"},
      {"y = conv(w, w, dilation=2)",
       "conv: the kernel spans 5 on axis 2 but w has only 3 with padding"},
      {"y = conv(w, w, x)", "conv: x has shape [1, 8, 5, 5] but must be [4]"},
      {"y = linear(x, w)", "linear: w must have rank 2, not shape [4, 16, 3, 3]"},
      {"y = add(x, w)", "add: w of shape [4, 16, 3, 3] does not broadcast with [1, 8, 5, 5]"},
      {"y = add(1, 2)", "add: at least one operand must be a tensor"},
      {"y = sum(1)", "sum: operands must be tensors, not numbers"},
      {"y = sum(x, axes=4)", "sum: axis 4 is out of range for x of shape [1, 8, 5, 5]"},
      {"y = sum(x, axes=[3, -1])", "sum: axis -1 is repeated"},
      {"y = sum(x, groups=2)", "sum: has no attribute 'groups'"},
      {"y = sum(x, axes=1, axes=2)", "sum: axes is given twice"},
      {"y = sum(x, keepdim=1)", "expected true or false but found '1'"},
      {"y = max_pool(x, window=[6, 6])",
       "max_pool: window [6, 6] does not fit x of shape [1, 8, 5, 5]"},
      {"y = max_pool(x)", "max_pool: window must have 1 to 3 entries, not 0"},
      {"y = reshape(x, shape=[7, -1])",
       "reshape: x of shape [1, 8, 5, 5] does not fit shape [7, -1]"},
      {"y = group_norm(x, groups=3)",
       "group_norm: the 8 channels of x do not divide into 3 groups"},
      {"y = tanhh(x)", "unknown op 'tanhh'"},
      {"y = sub_mul(x, x, x)", "unknown op 'sub_mul'"},
      {"y = tanh(z)", "z is not defined"},
      {"y = tanh(x", "expected ',' or ')' but found the end of the line"},
      {"y = tanh(x) + 1", "expected the end of the line but found '+'"},
      {"y = mul(x, 0,5)", "mul: takes 2 operands, not 3"},
      {"x = tanh(x)", "x is defined twice"},
      {"y = input f64[2]",
       "the element type must be f32, bf16, f16, i64, i32, u8 or bool, not 'f64'"},
      {"y = input f32[-2]", "input: shape [-2] has a negative extent"},
      {"y = input f32[1,1,1,1,1,1,1,1,1]", "input: rank 9 exceeds the limit of 8"},
      {"y = input f32[4294967296, 4294967296]",
       "input: 4294967296 x 4294967296 exceeds the size limit of 2^48"},
      {"y = tanh(x)", "the graph has no return line"},
      {"\x1b[2J", "'\\x1b' is not a valid name"},
  };
  for (const auto& [line, message] : cases) {
    EXPECT_EQ(error_in(concat("x = input f32[1, 8, 5, 5]\nw = param f32[4, 16, 3, 3]\n", line)),
              concat("net.tfg:3: ", message));
  }
}

TEST(TextForm, StoredWeightsReadAndPrintUnchanged) {
  const std::string text =
      "tfg 1\nweights \"my #1 n\xC3\xA9t, v=2.safetensors\"\nweights = param f32[2] @ 1024\n"
      "b = param f32[2] ~ normal(0, 1) @ 0\nc = param f32[2]\nreturn weights\n";
  const ir::Graph graph = ir::parse(text, "");
  EXPECT_EQ(ir::print(graph), text);
  EXPECT_EQ(ir::print(ir::with_batch(graph, 3)), text);
  EXPECT_EQ(graph.weights_file(), "my #1 n\xC3\xA9t, v=2.safetensors");
  EXPECT_EQ((Shape{graph[0].offset, graph[1].offset, graph[2].offset}), (Shape{1024, 0, -1}));
}

TEST(TextForm, RefusesBadWeightsLinesAndOffsets) {
  const std::string plain =
      "1: the weights file must be a plain name in the graph's folder, with no slash, quote or "
      "control character, not ";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"(weights "../w")", plain + "'../w'"},
      {R"(weights "a\w")", plain + R"('a\w')"},
      {R"(weights "..")", plain + "'..'"},
      {R"(weights "")", plain + "''"},
      {"weights \"\xE9.bin\"", R"(1: the file name '\xe9.bin' is not UTF-8)"},
      {"weights \"\xED\xA0\x80\"", R"(1: the file name '\xed\xa0\x80' is not UTF-8)"},
      {"weights w.bin", "1: expected a file name in double quotes but found 'w.bin'"},
      {"weights \"w.bin", "1: expected a file name in double quotes but found '\"w.bin'"},
      {"weights \"a\"\nweights \"b\"", "2: a graph has at most one weights line"},
      {"weights \"a\"\ntfg 1", "2: the version line must come first"},
      {"x = input f32[]\nweights \"a\"", "2: the weights line must come before the definitions"},
      {"w = param f32[] @ 0", "1: w is stored, but the graph has no weights line"},
      {"weights \"a\"\nx = input f32[] @ 0", "2: only a param can be stored, and x is none"},
      {"weights \"a\"\nw = param f32[] @ 6",
       "2: w is misaligned: its offset 6 is no multiple of 4"},
      {"weights \"a\"\nw = param f32[] @ -4",
       "2: the offset of w must be between 0 and 2^48, not -4"},
  };
  for (const auto& [text, message] : cases) EXPECT_EQ(error_in(text), "net.tfg:" + message);
}

TEST(TextForm, AFillOfNegativeZeroKeepsItsSign) {
  const std::string text =
      "tfg 1\nx = input f32[1, 2]\ny = pad(x, before=[1], after=[1], fill=-0)\nreturn y\n";
  EXPECT_EQ(ir::print(ir::parse(text, "")), text);
}

TEST(TextForm, RefusesANewerVersion) {
  EXPECT_EQ(error_in("tfg 5"),
            "net.tfg:1: this is format version 5, but this release reads versions 1 to 4");
}

TEST(TextForm, DamagedTextCompilesOrIsRefused) {
  const std::vector<std::string> pieces = {"",  "0", "-", "9", "99999999", ",", "[",
                                           "]", "(", ")", "=", "\n",       "x", "\xff"};
  Random random(0);
  int refused = 0;
  for (Index i = from_environment("TAILFUSE_GRAPHS", 400) * 3; i > 0; --i) {
    std::string text = ir::print(random_graph(random));
    text.replace(random.between(0, length(text) - 1), random.between(0, 2), random.pick(pieces));
    const std::string error = error_of([&] { compile(Graph::parse(text, "f")).explain(); });
    ASSERT_TRUE(error == "no error" || error.starts_with("f:")) << error << "\n" << text;
    refused += error == "no error" ? 0 : 1;
  }
  EXPECT_GT(refused, 0);
}

}  // namespace
}  // namespace tailfuse::testing
