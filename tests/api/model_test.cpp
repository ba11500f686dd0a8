#include <gtest/gtest.h>
#include <sys/stat.h>

#include <array>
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

TEST_F(StoredModel, HoldsWeightsOfAnyType) {
  const std::array<Index, 3> words = {0x0100, (Index{1} << 53) + 1, -5};
  std::ofstream(weights_path()).write(reinterpret_cast<const char*>(words.data()), sizeof words);
  const auto load =
      [&](int offset) {
        std::ofstream(graph_path())
            << "tfg 3\nweights \"my net.bin\"\nkeep = param bool[2] @ 0\n"
            << "table = param i64[2] @ " << offset << "\nids = input i32[n]\n"
            << "kept = where(keep, 9, table)\ny = index(kept, ids, axes=0)\nreturn y";
        return Model::load(graph_path());
      };
  const Model model = load(8);
  EXPECT_EQ(model.port_dtype(model.inputs()[0]), Dtype::int32);
  EXPECT_EQ(model.port_dtype(model.outputs()[0]), Dtype::int64);
  const std::array<std::int32_t, 3> ids = {-1, 0, 1};
  std::array<Index, 3> y{};
  model.run_typed({{ids.data(), {3}}}, {{y.data(), {3}}});
  EXPECT_EQ(y, (std::array<Index, 3>{9, words[1], 9}));
  EXPECT_NE(error_of([&] { load(4); }).find("its offset 4 is no multiple of 8"), std::string::npos);
  EXPECT_NE(error_of([&] { load(16); }).find("table"), std::string::npos);
}

TEST_F(StoredModel, TakesAnySizeOfItsDimensions) {
  std::ofstream(graph_path()) << "tfg 2\nweights \"my net.bin\"\nw = param f32[1, 2] @ 16\n"
                                 "x = input f32[n, 2]\np = linear(x, w)\n"
                                 "y = concat(p, p, axes=0)\nreturn y";
  const Model model = Model::load(graph_path());
  EXPECT_EQ(model.dimensions(model.inputs()[0]), (std::vector<std::string>{"n", ""}));
  EXPECT_EQ(model.dimensions(model.outputs()[0]), (std::vector<std::string>{"2 * n", ""}));
  EXPECT_EQ(model.output_shapes({{2, 2}}), (std::vector<Shape>{{4, 1}}));
  const std::vector<float> x = {1, 10, 3, 0};
  std::vector<float> y(4);
  model.run({{x.data(), {2, 2}}}, {{y.data(), {4, 1}}});
  EXPECT_EQ(y, (std::vector<float>{21, 3, 21, 3}));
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

// The same graph, with w and b in a safetensors file.
class NamedModel : public StoredModel {
 protected:
  // As `tailfuse convert` gave them in its first release.
  void SetUp() override {
    StoredModel::SetUp();
    write_graph("w = param f32[1, 2] @ 124", "b = param f32[1] @ 120");
  }

  std::string tensors_path() const {
    return std::filesystem::path(graph_path()).replace_extension(".safetensors");
  }

  void write_graph(const std::string& w, const std::string& b) const {
    std::ofstream(graph_path()) << "weights \"net.safetensors\"\n"
                                << w << "\nx = input f32[1, 2]\n"
                                << b << "\nv = param f32[1, 2]\n"
                                << "p = linear(x, w, b)\nq = linear(x, v)\ny = add(p, q)\nreturn y";
  }

  // Single quotes stand for double ones. The header is padded to at least 112 bytes.
  void save(std::string json, const std::vector<float>& floats = {100, 1, 2}) const {
    std::ranges::replace(json, '\'', '"');
    json.resize(std::max<std::size_t>(json.size(), 112), ' ');
    const std::uint64_t bytes = json.size();
    std::ofstream file(tensors_path());
    file.write(reinterpret_cast<const char*>(&bytes), 8) << json;
    file.write(reinterpret_cast<const char*>(floats.data()), 4 * std::ssize(floats));
  }

  std::string fault() const { return load_error().substr(tensors_path().size() + 2); }
  float loaded_result() const { return result(Model::load(graph_path()), {0, 0}); }

  static std::string with_b(const std::string& rest) {
    return "{'b':{'dtype':'F32','shape':[1],'data_offsets':[0,4]}," + rest + "}";
  }
};

TEST_F(NamedModel, FindsTensorsWhereverAnotherSavePutsThem) {
  save(with_b("'w':{'dtype':'F32','shape':[1,2],'data_offsets':[4,12]}"));
  EXPECT_EQ(loaded_result(), 121);
  save(R"( {'__metadata__': {'w': '\'}\\', 'caf\u00e9': ''},
       'b': {'data_offsets': [16, 20], 'shape': [1], 'dtype': 'F32', 'note': [null, -1.5e3, {}]},
       'step': {'dtype': 'I64', 'shape': [], 'data_offsets': [0, 8]},
       '\u0077': {'dtype': 'F32', 'shape': [1, 2], 'data_offsets': [8, 16]}})",
       {-1, -1, 1, 2, 100});
  EXPECT_EQ(loaded_result(), 121);
}

TEST_F(NamedModel, NamesATensorThatIsMissingOrChangedOrAHeaderThatIsDamaged) {
  const std::string damaged = "its header is damaged: ";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"'u':{'dtype':'F32','shape':[1,2],'data_offsets':[4,12]}", "has no tensor named w"},
      {"'w':{'dtype':'I32','shape':[1,2],'data_offsets':[4,12]}",
       "w has type I32, but the graph expects F32"},
      {"'w':{'dtype':'F32','shape':[2,1],'data_offsets':[4,12]}",
       "w has shape [2, 1], but the graph expects [1, 2]"},
      {"'w':{'dtype':'F32','shape':[1,3],'data_offsets':[4,12]}",
       damaged + "w of shape [1, 3] cannot have the data_offsets [4, 12]"},
      {"'w':{'dtype':'F32','shape':[1,2],'data_offsets':[0,8]}",
       damaged + "w starts at byte 120, but what precedes it ends at 124"},
      {"'w':{'dtype':'F32','shape':[1,3],'data_offsets':[4,16]}",
       "is too short: it has 132 bytes, but w of shape [1, 3] takes those from 124 to 136"},
      {"'w':{'dtype':'F32','shape':[1,1],'data_offsets':[4,8]}",
       "is damaged: it has 132 bytes, but its header accounts for 128"},
      {"'\xC3\\n':{'dtype':'F32'}",
       damaged + R"(\xc3\u000a needs a dtype, a shape and two data_offsets)"},
      {"'b':{}", damaged + "b appears twice"},
      {"'w':{'shape':[-1]}", damaged + "expected a count at byte 78"},
      {"'w' {}", damaged + "expected ':' at byte 66"},
      {"'__metadata__':" + std::string(100, '['), damaged + "expected less nesting at byte 110"},
  };
  for (const auto& [entry, message] : cases) {
    save(with_b(entry));
    EXPECT_EQ(fault(), message);
  }
  std::ofstream(tensors_path()) << std::string(200, '\xFF');
  EXPECT_TRUE(fault().starts_with("damaged, cut short, or not a safetensors file")) << fault();
}

TEST_F(NamedModel, GoesByOffsetsUnderOtherNamesOnlyWhileTheyHold) {
  std::string json = with_b("'layer/rows':{'dtype':'F32','shape':[2,2],'data_offsets':[4,20]}");
  json.resize(192, ' ');
  save(json, {100, -1, -1, 1, 2});
  write_graph("w = param f32[1, 2] @ 212", "b = param f32[1] @ 200");
  EXPECT_EQ(loaded_result(), 121);
  save(json + std::string(8, ' '), {100, -1, -1, 1, 2});
  EXPECT_EQ(fault(), "has no tensor named w");
}

// The values of a .npy file are its last bytes.
template <class T>
std::vector<T> read_npy(const std::filesystem::path& path, const Shape& shape) {
  std::vector<T> values(element_count(shape));
  const auto bytes = static_cast<std::streamsize>(values.size() * sizeof(T));
  std::ifstream file(path, std::ios::binary);
  file.seekg(-bytes, std::ios::end).read(reinterpret_cast<char*>(values.data()), bytes);
  EXPECT_TRUE(file.good()) << path;
  return values;
}

TEST(ReleasedModel, GivesTheStoredResult) {
  const auto folder = std::filesystem::path(__FILE__).parent_path() / "../released/a88039a";
  const Shape x_shape = {2, 3, 8, 10};
  const Shape y_shape = {2, 5};
  const auto x = read_npy<float>(folder / "x.npy", x_shape);
  const auto expected = read_npy<double>(folder / "y.npy", y_shape);
  std::vector<float> y(expected.size());
  Model::load(folder / "net.tfg").run({{x.data(), x_shape}}, {{y.data(), y_shape}});
  for (std::size_t i = 0; i < y.size(); ++i) {
    EXPECT_NEAR(y[i], expected[i], 1e-6 + 1e-5 * expected[i]);
  }
}

TEST(StoredGraph, HasNoTextUntilItNamesItsFile) {
  Graph graph;
  tooling::store_at(graph, graph.param("w", {2}).id, 8);
  EXPECT_EQ(error_of([&] { graph.text(); }), "w is stored, but the graph names no weights file");
  tooling::set_weights_file(graph, "w.bin");
  EXPECT_EQ(graph.text(), "tfg 1\nweights \"w.bin\"\nw = param f32[2] @ 8\n");
}

TEST(StoredGraph, NamesAResultOnlyAsItsTextAllows) {
  Graph graph;
  const Value y = graph.apply("tanh", {graph.input("x", {2})});
  graph.output(y);
  EXPECT_EQ(error_of([&] { tooling::name_result(graph, y.id, "x"); }), "x is defined twice");
  EXPECT_EQ(error_of([&] { tooling::name_result(graph, y.id, "a b"); }),
            "'a b' is not a valid name");
  tooling::name_result(graph, y.id, "y");
  EXPECT_EQ(graph.text(), "tfg 1\nx = input f32[2]\ny = tanh(x)\nreturn y\n");
}

}  // namespace
}  // namespace tailfuse::testing
