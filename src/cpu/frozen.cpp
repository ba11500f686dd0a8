#include "cpu/frozen.h"

#include <cstring>
#include <utility>

#include "cpu/dispatch.h"
#include "cpu/executable.h"
#include "ir/signature.h"

namespace tailfuse::cpu {
namespace {

using ir::append_bytes;

// Those with one axis of any length, as the statistics, weights and biases of norms have.
template <class Visit>
void for_each_vector(const std::vector<int>& sources, const std::vector<TypedInput>& inputs,
                     Visit visit) {
  for (const int source : sources) {
    const TypedInput& input = inputs[source];
    if (input.shape.size() == 1 && is_floating(input.dtype))
      visit(static_cast<const char*>(input.data), input.shape[0], input.strides[0],
            about(input.dtype).bytes);
  }
}

bool same_bits(const char* kept, const char* data, Index count, Index stride, Index bytes) {
  if (stride == 1) return std::memcmp(kept, data, count * bytes) == 0;
  for (Index i = 0; i < count; ++i) {
    if (std::memcmp(kept + i * bytes, data + i * stride * bytes, bytes) != 0) return false;
  }
  return true;
}

Shape places_of(const std::vector<int>& sources, const std::vector<TypedInput>& inputs) {
  Shape places;
  places.reserve(sources.size() * (1 + kMaxRank));
  for (const int source : sources) {
    places.push_back(reinterpret_cast<std::intptr_t>(inputs[source].data));
    places.insert(places.end(), inputs[source].strides.begin(), inputs[source].strides.end());
  }
  return places;
}

std::vector<char> vectors_of(const std::vector<int>& sources,
                             const std::vector<TypedInput>& inputs) {
  std::vector<char> values;
  for_each_vector(sources, inputs, [&](const char* data, Index count, Index stride, Index bytes) {
    for (Index i = 0; i < count; ++i)
      std::copy_n(data + i * stride * bytes, bytes, std::back_inserter(values));
  });
  return values;
}

}  // namespace

Prelude::Prelude(rewrite::Constants constants) : constants_(std::move(constants)) {
  constexpr std::size_t kLongestRecipe = 1 << 14;
  const ir::Graph& graph = constants_.graph;
  std::vector<Recipe> recipes(graph.size());
  for (Id id = 0, source = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    Recipe& own = recipes[id] = {signature(node)};
    text_ += own.text;
    append_bytes(text_, node.operands);
    if (node.kind() == Kind::source) own.sources = {constants_.sources[source++]};
    bool is_exact = node.kind() != Kind::reduce && node.kind() != Kind::window &&
                    node.kind() != Kind::contraction;
    for (const Id operand : node.operands) {
      is_exact = is_exact && !recipes[operand].text.empty() && own.text.size() < kLongestRecipe;
      if (!is_exact) break;
      own.text += recipes[operand].text;
      std::ranges::copy(recipes[operand].sources, std::back_inserter(own.sources));
    }
    if (!is_exact) own = {};
  }
  append_bytes(text_, graph.outputs());
  for (const Id output : graph.outputs()) recipes_.push_back(recipes[output]);
}

std::vector<Shape> Prelude::strides() const {
  std::vector<Shape> all;
  for (const Id id : constants_.graph.outputs())
    all.push_back(dense_strides(constants_.graph[id].shape));
  return all;
}

std::string Prelude::describe() const {
  const std::size_t count = constants_.graph.outputs().size();
  return count == 0 ? "" : concat("values computed once from frozen params: ", count, "\n");
}

Constant::Constant(Index size, std::shared_ptr<WeightStore> store)
    : floats(size), data(allocate(size)), packed(std::move(store)) {}

Constant::~Constant() { packed->forget({data.get(), data.get() + floats}); }

std::shared_ptr<const Frozen> FrozenStore::get(const Prelude& prelude,
                                               const std::vector<TypedInput>& inputs,
                                               const Kernels& kernels, int threads) {
  constexpr std::size_t kMostKept = 32;
  const std::vector<int>& sources = prelude.constants_.sources;
  Shape places = places_of(sources, inputs);
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find_if(kept_, [&](const auto& each) {
    return each->places == places && each->prelude == prelude.text_;
  });
  if (found != kept_.end()) {
    bool current = true;
    const char* kept = (*found)->vectors.data();
    for_each_vector(sources, inputs, [&](const char* data, Index count, Index stride, Index bytes) {
      current = current && same_bits(kept, data, count, stride, bytes);
      kept += count * bytes;
    });
    kept_.splice(kept_.begin(), kept_, found);
    if (current) return kept_.front();
    // The model has trained, so its other weights may have moved too.
    kept_.clear();
    by_recipe_.clear();
    packed_.reset();
  }
  if (!packed_) packed_ = std::make_shared<WeightStore>();
  Frozen made{prelude.text_, std::move(places), vectors_of(sources, inputs), {}, packed_};
  compute(prelude, inputs, kernels, threads, made);
  kept_.push_front(std::make_shared<const Frozen>(std::move(made)));
  if (kept_.size() > kMostKept) kept_.pop_back();
  return kept_.front();
}

// Those without a recipe have a plan of their own, which is so the same whatever is kept already.
void FrozenStore::compute(const Prelude& prelude, const std::vector<TypedInput>& inputs,
                          const Kernels& kernels, int threads, Frozen& made) {
  const ir::Graph& graph = prelude.constants_.graph;
  std::erase_if(by_recipe_, [](const auto& each) { return each.second.expired(); });
  std::vector<std::string> keys;
  std::array<std::vector<int>, 2> missing;
  for (const auto& [text, sources] : prelude.recipes_) {
    const int output = length(keys);
    std::string& key = keys.emplace_back(text);
    append_bytes(key, places_of(sources, inputs));
    append_bytes(key, vectors_of(sources, inputs));
    const auto found = by_recipe_.find(key);
    auto& own =
        made.constants.emplace_back(found != by_recipe_.end() ? found->second.lock() : nullptr);
    if (own) continue;
    const Node& result = graph[graph.outputs()[output]];
    own =
        std::make_shared<Constant>(floats_for(element_count(result.shape), result.dtype), packed_);
    missing[text.empty() ? 1 : 0].push_back(output);
  }
  for (const std::vector<int>& outputs : missing) {
    if (outputs.empty()) continue;
    const auto [some, sources] = rewrite::needed_for(prelude.constants_, outputs);
    std::vector<Shape> strides;
    std::vector<void*> buffers;
    for (const int source : sources) {
      strides.push_back(inputs[source].strides);
      buffers.push_back(const_cast<void*>(inputs[source].data));  // No plan writes to a source.
    }
    for (const Id id : some.outputs()) strides.push_back(dense_strides(some[id].shape));
    for (const int output : outputs) buffers.push_back(made.constants[output]->data.get());
    Executable(make_schedule(some, strides, machine_for(kernels, threads)), kernels)
        .run(buffers, threads, nullptr);
  }
  for (const auto& constant : made.constants) release_slack(constant->data);
  for (const int output : missing[0]) by_recipe_[keys[output]] = made.constants[output];
}

}  // namespace tailfuse::cpu
