#include <gtest/gtest.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "api/tooling.h"
#include "support/harness.h"

namespace tailfuse::testing {
namespace {

// y = x . w + b + x . v, where w = [1, 2] and b = 100 are stored among other bytes.
class StoredModel : public ::testing::Test {
 protected:
  void SetUp() override {
    folder_ = ::testing::TempDir() + "stored mod\xC3\xA8l XXXXXX";
    ASSERT_NE(mkdtemp(folder_.data()), nullptr);
    std::ofstream(graph_path()) << "weights \"my net.bin\"\n"
                                   "w = param f32[1, 2] @ 16\nx = input f32[1, 2]\n"
                                   "b = param f32[1] @ 8\nv = param f32[1, 2]\n"
                                   "p = linear(x, w, b)\nq = linear(x, v)\ny = add(p, q)\nreturn y";
    const std::vector<float> floats = {-1, -1, 100, -1, 1, 2};
    std::ofstream(weights_path()).write(reinterpret_cast<const char*>(floats.data()), 24);
  }
  void TearDown() override { std::filesystem::remove_all(folder_); }

  std::string graph_path() const { return folder_ + "/net.tfg"; }
  std::string weights_path() const { return folder_ + "/my net.bin"; }
  std::string load_error() const {
    return error_of([&] { Model::load(graph_path()); });
  }

  static float result(const Model& model, const std::vector<float>& v) {
    const std::vector<float> x = {1, 10};
    float y = 0;
    model.run({{x.data(), {1, 2}}, {v.data(), {1, 2}}}, {{&y, {1, 1}}});
    return y;
  }

 private:
  std::string folder_;
};

TEST_F(StoredModel, TakesOnlyWhatIsNotStoredAndOutlivesItsFiles) {
  const Model model = Model::load(graph_path());
  std::filesystem::resize_file(weights_path(), 0);
  ASSERT_EQ(model.inputs().size(), 2);
  EXPECT_EQ(model.inputs()[1].name, "v");
  EXPECT_EQ(model.outputs()[0].shape, (Shape{1, 1}));
  EXPECT_EQ(result(model, {0, 100}), 1121);
  EXPECT_NE(model.explain().find("stage 1"), std::string::npos);
  EXPECT_EQ(error_of([&] { model.run({}, {}); }),
            "the model has 2 inputs that are not stored, but 0 were given");
}

TEST_F(StoredModel, FreezesPassedParamsOnlyOnRequest) {
  for (const bool freeze : {false, true}) {
    const Model model = Model::load(graph_path(), {.freeze = freeze});
    std::vector<float> v = {0, 0};
    EXPECT_EQ(result(model, v), 121);
    v[0] = 1000;
    EXPECT_EQ(result(model, v), freeze ? 121 : 1121);
  }
}

TEST_F(StoredModel, NamesAShortOrMissingFile) {
  std::filesystem::resize_file(weights_path(), 23);
  EXPECT_EQ(load_error(),
            weights_path() +
                ": is too short: it has 23 bytes, but w of shape [1, 2] takes those from 16 to 24");
  std::filesystem::remove(weights_path());
  EXPECT_EQ(load_error(), weights_path() + ": No such file or directory");
  ASSERT_EQ(mkfifo(weights_path().c_str(), 0600), 0);
  EXPECT_EQ(load_error(), weights_path() + ": is not a regular file");
  std::filesystem::remove(graph_path());
  EXPECT_EQ(load_error(), graph_path() + ": No such file or directory");
}

TEST_F(StoredModel, RefusesAHugeGraphFileWithoutReadingIt) {
  std::filesystem::resize_file(graph_path(), Index{1} << 36);
  EXPECT_EQ(load_error(), graph_path() + ": a graph file may hold at most 64 MiB");
}

TEST(StoredGraph, HasNoTextUntilItNamesItsFile) {
  Graph graph;
  tooling::store_at(graph, graph.param("w", {2}).id, 8);
  EXPECT_EQ(error_of([&] { graph.text(); }), "w is stored, but the graph names no weights file");
  tooling::set_weights_file(graph, "w.bin");
  EXPECT_EQ(graph.text(), "tfg 1\nweights \"w.bin\"\nw = param f32[2] @ 8\n");
}

}  // namespace
}  // namespace tailfuse::testing
