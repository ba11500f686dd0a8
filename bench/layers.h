// Varied layers, each a few milliseconds of work, for judging the cost model.
#pragma once

#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "base/sizes.h"

namespace tailfuse::bench {

struct Layer {
  const char* op;
  Shape x;
  Shape w;
  std::string attributes{};
  const char* tail = "relu(c)";

  std::string name() const { return concat(op, "(", x, ", ", w, attributes, ") ", tail); }
  std::string text() const {
    return concat("x = input f32", x, "\nw = param f32", w, "\nc = ", op, "(x, w", attributes,
                  ")\ny = ", tail, "\nreturn y");
  }
};

inline std::vector<Layer> typical_layers() {
  constexpr const char* kSame = ", padding=1";
  constexpr const char* kUp = ", stride=2, padding=1";
  constexpr const char* kTwice = ", stride=2, padding=1, output_padding=1";
  constexpr const char* kPool = "max_pool(c, window=[2, 2])";
  return {
      {"conv", {1, 64, 56, 56}, {64, 64, 3, 3}, kSame},
      {"conv", {8, 64, 56, 56}, {64, 64, 3, 3}, kSame},
      {"conv", {1, 128, 28, 28}, {128, 128, 3, 3}, kSame},
      {"conv", {8, 128, 28, 28}, {128, 128, 3, 3}, kSame},
      {"conv", {1, 256, 14, 14}, {256, 256, 3, 3}, kSame},
      {"conv", {8, 256, 14, 14}, {256, 256, 3, 3}, kSame},
      {"conv", {1, 512, 7, 7}, {512, 512, 3, 3}, kSame},
      {"conv", {8, 512, 7, 7}, {512, 512, 3, 3}, kSame},
      {"conv", {4, 3, 224, 224}, {64, 3, 3, 3}, kSame, kPool},
      {"conv", {16, 3, 128, 128}, {16, 3, 3, 3}, "", "hardswish(c)"},
      {"conv", {8, 8, 128, 128}, {64, 8, 3, 3}, "", "tanh(c)"},
      {"conv", {8, 8, 200, 200}, {32, 8, 3, 3}, "", "avg_pool(c, window=[4, 4])"},
      {"conv", {8, 16, 97, 83}, {40, 16, 3, 3}, kSame, "gelu(c)"},
      {"conv", {2, 32, 160, 160}, {32, 32, 3, 3}, kSame, "silu(c)"},
      {"conv", {1, 64, 128, 128}, {128, 64, 3, 3}, "", kPool},
      {"conv", {4, 48, 61, 67}, {96, 48, 3, 3}, "", "instance_norm(c)"},
      {"conv", {4, 96, 35, 35}, {96, 96, 3, 3}, kSame, "softmax(c, axes=[1])"},
      {"conv", {64, 32, 16, 16}, {64, 32, 3, 3}, kSame},
      {"conv", {4, 128, 40, 40}, {8, 128, 3, 3}, kSame},
      {"conv", {4, 128, 56, 56}, {128, 32, 3, 3}, ", padding=1, groups=4"},
      {"conv", {4, 48, 35, 35}, {64, 48, 5, 5}, ", padding=2"},
      {"conv", {8, 128, 17, 17}, {192, 128, 1, 7}, ", padding=[0, 3]"},
      {"conv", {4, 64, 64, 64}, {64, 64, 2, 2}},
      {"conv", {4, 64, 64, 64}, {96, 64, 3, 3}, ", stride=[2, 1]"},
      {"conv", {4, 64, 56, 56}, {128, 64, 3, 3}, kUp},
      {"conv", {8, 256, 28, 28}, {128, 256, 1, 1}},
      {"conv", {8, 96, 56, 56}, {96, 1, 3, 3}, ", padding=1, groups=96"},
      {"conv", {4, 144, 112, 112}, {144, 1, 3, 3}, ", stride=2, padding=1, groups=144"},
      {"conv", {8, 192, 28, 28}, {192, 1, 7, 7}, ", padding=3, groups=192", "gelu(c)"},
      {"conv", {8, 128, 56, 56}, {128, 4, 3, 3}, ", padding=1, groups=32"},
      {"conv", {2, 64, 200, 200}, {3, 64, 3, 3}, kSame, "tanh(c)"},
      {"conv", {4, 32, 20000}, {1, 32, 7}, ", padding=3", "tanh(c)"},
      {"conv", {16, 64, 2048}, {128, 64, 3}, kSame},
      {"conv", {4, 256, 500}, {256, 256, 5}, ", padding=2", "gelu(c)"},
      {"conv", {2, 80, 3000}, {384, 80, 3}, kSame, "gelu(c)"},
      {"conv", {4, 3, 16, 64, 64}, {16, 3, 3, 3, 3}},
      {"conv", {2, 8, 16, 48, 48}, {32, 8, 3, 3, 3}, "", "max_pool(c, window=[2, 2, 2])"},
      {"conv", {1, 32, 24, 32, 32}, {64, 32, 3, 3, 3}, kSame, "mish(c)"},
      {"conv", {2, 128, 4, 14, 14}, {128, 128, 3, 3, 3}, kSame},
      {"conv_transpose", {2, 64, 96, 96}, {64, 64, 4, 4}, kUp, "tanh(c)"},
      {"conv_transpose", {16, 256, 8, 8}, {256, 128, 4, 4}, kUp},
      {"conv_transpose", {16, 512, 4, 4}, {512, 256, 4, 4}, kUp},
      {"conv_transpose", {8, 128, 32, 32}, {128, 3, 4, 4}, kUp, "tanh(c)"},
      {"conv_transpose", {4, 64, 64, 64}, {64, 128, 3, 3}, kTwice, "sigmoid(c)"},
      {"conv_transpose", {4, 16, 90, 110}, {16, 48, 3, 3}, kTwice},
      {"conv_transpose", {2, 64, 100, 100}, {64, 64, 3, 3}, "", "gelu(c)"},
      {"conv_transpose", {4, 32, 40, 40}, {32, 64, 5, 5}, kUp, kPool},
      {"conv_transpose", {4, 128, 48, 48}, {128, 64, 2, 2}, ", stride=2"},
      {"conv_transpose", {2, 256, 400}, {256, 128, 16}, ", stride=8, padding=4"},
      {"conv_transpose",
       {1, 32, 16, 24, 24},
       {32, 64, 3, 3, 3},
       kTwice,
       "layer_norm(c, axes=[-1])"},
      {"conv_transpose", {1, 64, 8, 24, 24}, {64, 96, 3, 3, 3}, kUp},
      {"conv_transpose", {2, 3, 16, 32, 32}, {3, 16, 3, 3, 3}, kUp, "silu(c)"},
      {"conv_transpose", {1, 32, 12, 20, 20}, {32, 32, 4, 4, 4}, kUp},
      {"linear", {1, 4096}, {4096, 4096}},
      {"linear", {32, 2048}, {4096, 2048}},
      {"linear", {128, 4096}, {4096, 4096}, "", "sigmoid(c)"},
      {"linear", {256, 256}, {1024, 256}},
      {"linear", {8, 197, 768}, {768, 768}, "", "layer_norm(c, axes=[-1])"},
      {"linear", {512, 768}, {3072, 768}, "", "gelu(c)"},
      {"linear", {8192, 128}, {512, 128}},
      {"linear", {1000, 1500}, {1000, 1500}, "", "softmax(c, axes=[1])"},
      {"linear", {512, 4096}, {4096, 4096}},
      {"linear", {2048, 2048}, {2048, 2048}, "", "tanh(c)"},
  };
}

// Drawn at random from layers of 0.5 to 8 GFLOP.
inline std::vector<Layer> random_layers(int count, unsigned seed) {
  std::minstd_rand engine(seed);
  const auto pick = [&](const auto& items) { return items[engine() % items.size()]; };
  const auto around = [&](double least, double most) {
    return std::lround(least * std::pow(most / least, static_cast<double>(engine() % 1000) / 1000));
  };
  const std::vector<const char*> tails = {"relu(c)", "tanh(c)", "gelu(c)", "softmax(c, axes=[1])",
                                          "layer_norm(c, axes=[-1])"};
  std::vector<Layer> layers;
  while (length(layers) < count) {
    const Index spatial = Shape{2, 2, 0, 3, 2, 1, 2}[layers.size() % 7];
    Layer layer{"linear", {around(16, 4096), around(128, 4096)}, {}, "", pick(tails)};
    layer.w = {around(128, 4096), layer.x[1]};
    if (spatial > 0) {
      const bool transposed = layers.size() % 3 == 0;
      const Index in = around(3, 400);
      const Index out = round_up(around(16, 400), 8);
      const Index kernel = pick(transposed ? Shape{3, 4} : Shape{3, 3, 3, 5});
      layer.op = transposed ? "conv_transpose" : "conv";
      layer.x = {around(1, 32), in};
      layer.w = transposed ? Shape{in, out} : Shape{out, in};
      layer.attributes = concat(transposed ? ", stride=2" : "", ", padding=", pick(Shape{0, 1}));
      const Index side = spatial == 1 ? around(100, 4000) : around(7, spatial == 2 ? 200 : 40);
      for (Index axis = 0; axis < spatial; ++axis) {
        layer.x.push_back(side + pick(Shape{0, 0, 1, 5}));
        layer.w.push_back(kernel);
      }
    }
    const Index flops = 2 * element_count(layer.x) / layer.x[1] * element_count(layer.w);
    if (flops >= 500'000'000 && flops <= 8'000'000'000) layers.push_back(layer);
  }
  return layers;
}

// The cost model is fitted to these, and judged on the next too.
inline std::vector<Layer> fitted_layers() {
  std::vector<Layer> layers = typical_layers();
  std::ranges::copy(random_layers(40, 2), std::back_inserter(layers));
  return layers;
}

inline std::vector<Layer> unseen_layers() { return random_layers(60, 1); }

}  // namespace tailfuse::bench
