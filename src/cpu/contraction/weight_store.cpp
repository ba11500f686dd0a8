#include "cpu/contraction/weight_store.h"

#include "cpu/accuracy/meter.h"

namespace tailfuse::cpu {

std::shared_ptr<WeightStore::Form> WeightStore::get(const WeightPacker& packer, std::uint64_t call,
                                                    bool pins,
                                                    const std::function<PackedWeights()>& pack) {
  constexpr std::size_t kMostForms = 2;
  std::shared_ptr<Form> form;
  {
    const Shape key = packer.form();
    const std::scoped_lock lock(mutex_);
    auto& forms = layers_[packer.layer()];
    const auto found = std::ranges::find(forms, key, &Form::key);
    form = found != forms.end() ? *found : forms.emplace_back(std::shared_ptr<Form>(new Form{key}));
    form->call = call;
    form->is_pinned = form->is_pinned || pins;
    const auto last_use = [&](const auto& each) {
      return each->is_pinned ? call : each->call.load();
    };
    while (forms.size() > kMostForms) {
      const auto oldest = std::ranges::min_element(forms, {}, last_use);
      if (last_use(*oldest) >= call) break;
      forms.erase(oldest);
    }
  }
  const std::scoped_lock lock(form->mutex);
  if (!form->weights.data) {
    form->weights = pack();
    release_slack(form->weights.data);
  }
  return form;
}

std::shared_ptr<const budget::WeightSquares> WeightStore::squares(const ir::Graph& graph,
                                                                  const Node& contraction,
                                                                  Tensor weights) {
  const Shape& shape = graph[contraction.operands[1]].shape;
  Shape key = {reinterpret_cast<std::intptr_t>(weights.data.at),
               static_cast<Index>(weights.data.dtype), static_cast<Index>(contraction.op),
               contraction.attributes.groups};
  key.insert(key.end(), shape.begin(), shape.end());
  key.insert(key.end(), weights.strides->begin(), weights.strides->end());
  {
    const std::scoped_lock lock(mutex_);
    if (const auto found = squares_.find(key); found != squares_.end()) return found->second;
  }
  auto made =
      std::make_shared<budget::WeightSquares>(weight_squares(graph, contraction, weights, 1));
  const std::scoped_lock lock(mutex_);
  return squares_.emplace(std::move(key), std::move(made)).first->second;
}

void WeightStore::forget(std::span<const float> memory) {
  const auto lies_there = [&](const auto& entry) {
    const auto offset =
        static_cast<std::size_t>(entry.first[0]) - reinterpret_cast<std::uintptr_t>(memory.data());
    return offset < memory.size_bytes();
  };
  const std::scoped_lock lock(mutex_);
  if (std::erase_if(layers_, lies_there) > 0) serial_ = ++latest_serial;
  std::erase_if(squares_, lies_there);
}

}  // namespace tailfuse::cpu
