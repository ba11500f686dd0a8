#include "cuda/codegen/sources.h"

#include <map>
#include <set>

#include "cuda/schedule/views.h"

namespace tailfuse::cuda {
namespace {

// A node is one number for the whole row, or one for each element that a thread holds.
class RowWriter {
 public:
  RowWriter(const plan::Plan& plan, const RowStage& rows, const Policy& policy)
      : writer_(plan, policy, {"rows.h"}), graph_(plan.graph), rows_(rows) {
    choose_axes();
  }

  Module write() && {
    for (const Step& step : rows_.stage.steps) define(step);
    for (const Step& step : rows_.stage.steps) {
      if (!step.stored) continue;
      const std::string store =
          concat(tensor(step.node), "::store(args, at, ", value(step.node), ");");
      body_ += is_one_per_row(graph_[step.node].shape) && whole_.contains(step.node)
                   ? concat("    row.once([&](const Team::At& at) { ", store, " });\n")
                   : concat("    row.visit([&](const Team::At& at, int i) { ", store, " });\n");
    }
    writer_.declare(concat("using Team = Row<", box_type(results_), ", ", box_type(terms_), ", ",
                           rows_.team, ", ", std::boolalpha, !rows_.grouping.has_adjacent_terms(),
                           ">;"));
    writer_.add_kernel({.entry = "rows",
                        .blocks = blocks_for(element_count(results_) * rows_.team),
                        .shared_bytes = kPlainBlock * 8},
                       concat("  Team::for_each([&](const Team& row) {\n", body_, "  });\n"));
    return std::move(writer_).finish();
  }

 private:
  // An axis joins the next where all tensors allow it, which saves a division for each element.
  void choose_axes() {
    const Shape& results = rows_.grouping.results;
    const Shape& terms = rows_.grouping.terms;
    for (int axis = 0; axis < length(terms); ++axis) {
      const auto runs_on = [&](const Step& step) {
        const Shape strides = broadcast_strides(writer_.plan(), step.node);
        return (computes(step) && !step.stored) ||
               strides[axes_.back()] == strides[axis] * terms[axis];
      };
      if (axis > 0 && results[axis] == 1 && terms[axis] == 1) continue;
      if (axis > 0 && results[axis] == 1 && std::ranges::all_of(rows_.stage.steps, runs_on)) {
        axes_.back() = axis;
        terms_.back() *= terms[axis];
      } else {
        axes_.push_back(axis);
        results_.push_back(results[axis]);
        terms_.push_back(terms[axis]);
      }
    }
  }

  std::string tensor(Id id) {
    const Shape all = broadcast_strides(writer_.plan(), id);
    Shape strides;
    for (const Index axis : axes_) strides.push_back(all[axis]);
    return writer_.tensor(id, strides);
  }

  bool is_one_per_row(const Shape& shape) const {
    return std::ranges::equal(shape, rows_.grouping.terms,
                              [](Index own, Index terms) { return own == 1 || terms == 1; });
  }

  std::string value(Id id) const {
    if (graph_[id].op == Op::constant) return literal(static_cast<float>(graph_[id].value));
    return names_.at(id) + (whole_.contains(id) ? "" : ".of[i]");
  }

  static std::string each(const std::string& formula) {
    return concat("[&](const Team::At& at, int i) { return ", formula, "; }");
  }

  void define(const Step& step) {
    const Node& node = graph_[step.node];
    const auto is_whole = [&](Id id) {
      return whole_.contains(id) || graph_[id].op == Op::constant;
    };
    bool whole = true;
    std::string formula;
    if (!computes(step)) {
      whole = is_one_per_row(node.shape);
      formula = concat(tensor(step.node), "::load(args, ", whole ? "row.start())" : "at)");
    } else if (node.kind() == Kind::reduce) {
      formula = reduce(node);
    } else {
      whole = std::ranges::all_of(node.operands, is_whole);
      std::vector<std::string> operands;
      operands.reserve(node.operands.size());
      for (const Id id : node.operands) operands.push_back(value(id));
      formula = writer_.map(step.node, operands);
    }
    const std::string name = concat('v', names_.size());
    names_[step.node] = name;
    if (whole) whole_.insert(step.node);
    body_ += concat("    const auto ", name, " = ",
                    whole ? formula : concat("row.hold(", each(formula), ")"), ";\n");
  }

  // Terms of one sign lose nothing in a thread's few additions. Others may cancel.
  std::string reduce(const Node& node) const {
    std::string term = value(node.operands[0]);
    if (node.op == Op::centred_variance)
      term = concat("square(", term, " - ", value(node.operands[1]), ")");
    if (node.op == Op::centred_sum_exp)
      term = concat("Real(exp_about(", term, ", ", value(node.operands[1]), "))");
    const bool averages = node.op == Op::mean || node.op == Op::centred_variance;
    return concat("row.reduce<", reducer_type(node.op),
                  node.op == Op::mean || node.op == Op::sum ? ", double" : ", float", ">(1.0 / ",
                  averages ? element_count(rows_.grouping.terms) : 1, ", ", each(term), ")");
  }

  ModuleWriter writer_;
  const ir::Graph& graph_;
  const RowStage& rows_;
  Shape axes_;  // The last of each run of joined axes.
  Shape results_, terms_;
  std::map<Id, std::string> names_;
  std::set<Id> whole_;  // The nodes that are one number for the whole row.
  std::string body_;
};

}  // namespace

Module row_module(const plan::Plan& plan, const RowStage& rows, const Policy& policy) {
  return RowWriter(plan, rows, policy).write();
}

}  // namespace tailfuse::cuda
