#include "ir/graph.h"

#include <numeric>
#include <utility>

#include "base/axes.h"
#include "ir/attributes.h"
#include "ir/limits.h"
#include "ir/text_form.h"

namespace tailfuse::ir {

const Requirement* Dimensions::unmet_by(const Shape& others) const {
  const auto found = std::ranges::find_if(
      requirements, [&](const Requirement& each) { return !each.holds(others); });
  return found == requirements.end() ? nullptr : &*found;
}

template <class Extent>
void BasicGraph<Extent>::infer_shape(Node& node) const try {
  infer(*this, node);
} catch (const Error& error) {
  fail(info(node.op).name, ": ", error.what());
}

template <class Extent>
Id BasicGraph<Extent>::add(Node node) {
  for (const Id operand : node.operands) check_id(operand);
  infer_shape(node);
  return add_inferred(std::move(node));
}

template <class Extent>
Id BasicGraph<Extent>::add_from(const BasicGraph& other, Id id) {
  if (!names_) names_ = other.names_;
  return append(other.nodes_[id], names_ != other.names_);
}

template <class Extent>
Id BasicGraph<Extent>::append(std::shared_ptr<Node> node, bool may_add_name) {
  if (node->kind() == Kind::source) sources_.push_back(size());
  if (may_add_name && !node->name.empty()) add_name(node->name);
  nodes_.push_back(std::move(node));
  return size() - 1;
}

template <class Extent>
void BasicGraph<Extent>::add_name(const std::string& name) {
  if (has_name(name)) return;
  if (names_.use_count() != 1) names_ = std::make_shared<Names>(names_ ? *names_ : Names());
  names_->insert(name);
}

template <class Extent>
Id BasicGraph<Extent>::add_checked(Node node) {
  require(size() < kMaxNodes, "the graph exceeds the limit of ", kMaxNodes, " nodes");
  if (node.kind() == Kind::source || !node.name.empty()) check_new_name(node.name);
  const OpInfo& op = info(node.op);
  require(node.operands.size() <= kMaxListEntries, op.name, ": a list exceeds the limit of ",
          kMaxListEntries, " entries");
  using Own = decltype(node.attributes);
  const Own defaults{};
  for_each_attribute<Own>([&](const char* attribute, auto field) {
    require(op.takes(attribute) || node.attributes.*field == defaults.*field, op.name,
            ": has no attribute ", attribute);
  });
  node.origin = size();
  node.keeps_type = true;
  return add(std::move(node));
}

template <class Extent>
void BasicGraph<Extent>::add_output(Id id) {
  check_id(id);
  require(nodes_[id]->op != Op::constant, "a number cannot be an output");
  outputs_.push_back(id);
}

template <class Extent>
void BasicGraph<Extent>::set_weights_file(std::string name) {
  if (!name.empty()) check_file_name(name);
  weights_file_ = std::move(name);
}

template <class Extent>
void BasicGraph<Extent>::store_at(Id param, Index offset) {
  check_id(param);
  require(nodes_[param]->op == Op::param, "only a param can be stored, and ", name(param),
          " is none");
  require(offset >= 0 && offset <= kMaxElements, "the offset of ", name(param),
          " must be between 0 and 2^48, not ", offset);
  const Index bytes = about(nodes_[param]->dtype).bytes;
  require(offset % bytes == 0, name(param), " is misaligned: its offset ", offset,
          " is no multiple of ", bytes);
  require(nodes_[param]->formulas.empty(), name(param), " is stored, so its shape must be fixed");
  own(param).offset = offset;
}

template <class Extent>
void BasicGraph<Extent>::rename(Id id, const std::string& name) {
  check_id(id);
  check_new_name(name);
  add_name(own(id).name = name);
}

template <class Extent>
void BasicGraph<Extent>::check_new_name(const std::string& name) const {
  require(name.size() <= kMaxNameBytes, "a name of ", name.size(), " bytes exceeds the limit of ",
          kMaxNameBytes);
  require(is_valid_name(name), "'", name, "' is not a valid name");
  require(!has_name(name), name, " is defined twice");
}

template <class Extent>
void BasicGraph<Extent>::check_id(Id id) const {
  require(id >= 0 && id < size(), "value ", id, " does not belong to this graph");
}

template <class Extent>
std::string BasicGraph<Extent>::name(Id id) const {
  if (!nodes_[id]->name.empty()) return nodes_[id]->name;
  std::string made_up = 't' + std::to_string(id);
  while (has_name(made_up)) made_up += '_';
  return made_up;
}

template <class Extent>
Users BasicGraph<Extent>::users() const {
  Users users;
  std::vector<int>& starts = users.starts_;
  starts.resize(nodes_.size() + 1);
  for (const auto& node : nodes_) {
    for (const Id operand : node->operands) ++starts[operand];
  }
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  users.all_.resize(starts.back());
  for (Id id = size() - 1; id >= 0; --id) {
    for (const Id operand : nodes_[id]->operands) users.all_[--starts[operand]] = id;
  }
  return users;
}

template <class Extent>
Id BasicGraph<Extent>::view_root(Id id) const {
  while (nodes_[id]->kind() == Kind::view) id = nodes_[id]->operands[0];
  return id;
}

template class BasicGraph<Index>;
template class BasicGraph<Size>;

Graph Graph::at(const Shape& sizes) const {
  Graph result = *this;
  result.resize(sizes);
  return result;
}

void apply_formulas(Node& node, const Shape& sizes) {
  for (const auto& [list, index, formula] : node.formulas) {
    (list != nullptr ? (node.attributes.*list)[index] : node.attributes.groups) =
        formula.evaluate<Index>(sizes);
  }
}

void Graph::resize(const Shape& sizes) {
  const Shape before = std::exchange(dimensions.sizes, sizes);
  std::vector<bool> is_new(nodes_.size());
  for (Id id = 0; id < size(); ++id) {
    const auto has_changed = [&](const Entry& entry) {
      return entry.formula.evaluate<Index>(sizes) != entry.formula.evaluate<Index>(before);
    };
    if (std::ranges::none_of(nodes_[id]->operands, [&](Id operand) { return is_new[operand]; }) &&
        std::ranges::none_of(nodes_[id]->formulas, has_changed))
      continue;
    Node& node = own(id);
    apply_formulas(node, sizes);
    const Axes old = node.shape;
    infer_shape(node);
    is_new[id] = old != node.shape;
  }
}

void Graph::drop_dimensions() {
  dimensions = {};
  for (Id id = 0; id < size(); ++id) {
    if (!nodes_[id]->formulas.empty()) own(id).formulas.clear();
  }
}

Id Graph::port_named(const std::string& wanted) const {
  for (const auto* ids : {&sources(), &outputs()}) {
    for (const Id id : *ids) {
      if (name(id) == wanted) return id;
    }
  }
  fail("the model has no input or output named ", wanted);
}

double flops(const Graph& graph, const Node& node) {
  const auto count = [](const Node& each) {
    return static_cast<double>(element_count(each.shape));
  };
  if (node.op == Op::matmul) return 2 * count(node) * terms_per_output(graph, node);
  if (node.op == Op::attention || node.op == Op::attend) {
    const auto keys = static_cast<double>(graph[node.operands[1]].shape.end()[-2]);
    return 2 * keys * (count(graph[node.operands[0]]) + count(node));
  }
  if (node.op == Op::weight_gradient)
    return 2 * count(node) * count(graph[node.operands[1]]) / static_cast<double>(node.shape[0]);
  if (node.kind() != Kind::contraction) return 0;
  const Shape& weights = graph[node.operands[1]].shape;
  const Shape& visited = node.op == Op::conv_transpose ? graph[node.operands[0]].shape : node.shape;
  const Index products_each = element_count(weights) / weights[0];
  return 2 * static_cast<double>(element_count(visited)) * static_cast<double>(products_each);
}

Graph with_batch(const Graph& graph, Index batch) {
  Graph result;
  result.set_weights_file(graph.weights_file());
  Index original = -1;
  for (Id id = 0; id < graph.size(); ++id) {
    Node node = graph[id];
    node.formulas.clear();
    if (node.op == Op::input && node.rank() > 0) {
      if (original < 0) original = node.shape[0];
      if (node.shape[0] == original) node.attributes.shape[0] = batch;
    }
    result.add(std::move(node));
  }
  for (const Id output : graph.outputs()) result.add_output(output);
  return result;
}

}  // namespace tailfuse::ir
