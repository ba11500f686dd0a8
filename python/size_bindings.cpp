// Sizes for the front ends, which translate with them as with integers. See ir/size.h.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "api/tooling.h"
#include "bindings.h"
#include "typed_arrays.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tailfuse {
namespace {

using ir::Size, ir::Trace;

struct HeldSize {
  Size size;
  std::shared_ptr<Trace> trace;
};

const HeldSize* as_size(nb::handle value) {
  return nb::isinstance<HeldSize>(value) ? nb::inst_ptr<HeldSize>(value) : nullptr;
}

// A constant is a plain integer.
nb::object to_python(const Size& size, const std::shared_ptr<Trace>& trace) {
  return size.is_constant() ? nb::int_(size.example()) : nb::cast(HeldSize{size, trace});
}

// It fixes a size.
Index to_index(nb::handle value) {
  Index index = 0;
  if (!nb::try_cast(checked(PyNumber_Index(value.ptr())), index))
    fail(nb::repr(value).c_str(), " is out of range");
  return index;
}

Size to_size(nb::handle value) {
  const HeldSize* const held = as_size(value);
  return held != nullptr ? held->size : to_index(value);
}

std::optional<Size> as_operand(nb::handle value) {
  if (const HeldSize* const held = as_size(value)) return held->size;
  Index index = 0;
  const bool is_modest = nb::isinstance<nb::int_>(value) && nb::try_cast(value, index, false) &&
                         index <= kMaxElements && index >= -kMaxElements;
  return is_modest ? std::optional<Size>(index) : std::nullopt;
}

// With any other operand than a size or an integer, it acts as the integer that it is fixed at.
template <class Operation>
void bind_operator(nb::class_<HeldSize>& type, const std::string& name, Operation operation) {
  for (const bool is_reflected : {false, true}) {
    constexpr bool kCompares = std::is_same_v<std::invoke_result_t<Operation, Size, Size>, bool>;
    if (kCompares && is_reflected) break;
    const auto apply = [=](const HeldSize& self, nb::handle given) -> nb::object {
      const std::optional<Size> other = as_operand(given);
      if (!other) {
        const nb::int_ own(self.size.fixed());
        const nb::object plain = nb::module_::import_("operator").attr(name.c_str());
        return is_reflected ? plain(given, own) : plain(own, given);
      }
      if constexpr (kCompares) {
        return nb::bool_(operation(self.size, *other));
      } else {
        return to_python(is_reflected ? operation(*other, self.size) : operation(self.size, *other),
                         self.trace);
      }
    };
    type.def(concat(is_reflected ? "__r" : "__", name, "__").c_str(), apply, "other"_a.none());
  }
}

void bind_size(nb::module_& m) {
  nb::class_<HeldSize> type(m, "Size");
  bind_operator(type, "add", std::plus{});
  bind_operator(type, "sub", std::minus{});
  bind_operator(type, "mul", std::multiplies{});
  bind_operator(type, "floordiv", std::divides{});
  bind_operator(type, "mod", std::modulus{});
  bind_operator(type, "eq", std::equal_to{});
  bind_operator(type, "ne", std::not_equal_to{});
  bind_operator(type, "lt", std::less{});
  bind_operator(type, "le", std::less_equal{});
  bind_operator(type, "gt", std::greater{});
  bind_operator(type, "ge", std::greater_equal{});
  const auto fixed = [](const HeldSize& self) { return nb::int_(self.size.fixed()); };
  type.def("__neg__", [](const HeldSize& self) { return to_python(0 - self.size, self.trace); })
      .def("__bool__", [](const HeldSize& self) { return self.size != 0; })
      .def("__index__", fixed)
      .def("__hash__", [=](const HeldSize& self) { return nb::hash(fixed(self)); })
      .def("__truediv__",
           [=](const HeldSize& self, nb::handle other) { return fixed(self) / other; })
      .def("__rtruediv__",
           [=](const HeldSize& self, nb::handle other) { return other / fixed(self); })
      .def("__repr__", [](const HeldSize& self) { return concat(self.size); })
      .def("__array__", [=](const HeldSize& self, const nb::args& given, const nb::kwargs&) {
        return nb::module_::import_("numpy").attr("array")(fixed(self), *given);
      });
  m.def("example", [](nb::handle size) { return to_size(size).example(); });
  m.def("alike", [](const nb::sequence& a, const nb::sequence& b) {
    bool same = nb::len(a) == nb::len(b);
    for (std::size_t i = 0; same && i < nb::len(a); ++i) same = alike(to_size(a[i]), to_size(b[i]));
    return same;
  });
  m.def("evaluate", [](const nb::sequence& sizes, const Shape& dimensions) {
    nb::list values;
    for (const nb::handle each : sizes) {
      const HeldSize* const held = PyLong_CheckExact(each.ptr()) ? nullptr : as_size(each);
      require(held == nullptr || held->trace->values().size() == dimensions.size(),
              "a size needs a value for each of its dimensions");
      values.append(held != nullptr ? nb::int_(held->size.formula().evaluate<Index>(dimensions))
                                    : nb::borrow(each));
    }
    return nb::tuple(values);
  });
}

// A graph in the making. Its shapes are those of the trace's examples, as sizes.
class Draft {
 public:
  explicit Draft(std::shared_ptr<Trace> trace) : trace_(std::move(trace)) {
    graph_.trace = trace_.get();
  }

  Id source(Op op, std::string name, nb::handle shape, Dtype dtype) {
    ir::TracedNode node{.op = op, .attributes = {.dtype = dtype}, .name = std::move(name)};
    read(shape, node.attributes.shape);
    return graph_.add_checked(std::move(node));
  }

  Id apply(std::string_view name, const nb::sequence& operands, const nb::dict& attributes) {
    const std::optional<Op> op = ir::find_op_for_front_end(name);
    if (!op) fail("unknown op '", name, "'");
    ir::TracedNode node{.op = *op};
    for (const nb::handle each : operands) {
      node.operands.push_back(
          nb::isinstance<nb::float_>(each)
              ? graph_.add_checked({.op = Op::constant, .value = nb::cast<double>(each)})
              : nb::cast<Id>(each));
    }
    for (const auto& entry : attributes) {
      const auto wanted = nb::cast<std::string_view>(entry.first);
      require(ir::info(*op).takes(wanted), name, ": has no attribute ", wanted);
      ir::for_each_attribute<ir::TracedAttributes>([&](std::string_view each, auto field) {
        if (each == wanted) read(entry.second, node.attributes.*field);
      });
    }
    return graph_.add_checked(std::move(node));
  }

  // An op of another draft of the same trace. `moved` has the ids that its operands have here.
  Id copy(const Draft& other, Id id, const nb::dict& moved) {
    other.graph_.check_id(id);
    ir::TracedNode node = other.graph_[id];
    for (Id& operand : node.operands) {
      const ir::TracedNode& old = other.graph_[operand];
      operand = old.op == Op::constant ? graph_.add_checked({.op = old.op, .value = old.value})
                                       : nb::cast<Id>(moved[nb::int_(operand)]);
      graph_.check_id(operand);
    }
    node.origin = graph_.size();
    return graph_.add_inferred(std::move(node));
  }

  nb::tuple shape(Id id) const {
    graph_.check_id(id);
    nb::list extents;
    for (const Size& extent : graph_[id].shape) extents.append(to_python(extent, trace_));
    return nb::tuple(extents);
  }

  Dtype dtype(Id id) const {
    graph_.check_id(id);
    return graph_[id].dtype;
  }

  void name(Id id, const std::string& name) { graph_.rename(id, name); }
  void output(Id id) { graph_.add_output(id); }
  Graph graph() const { return tooling::settled(graph_); }

 private:
  static void read(nb::handle value, Index& index) { index = to_index(value); }
  static void read(nb::handle value, bool& flag) { flag = static_cast<bool>(nb::bool_(value)); }
  static void read(nb::handle value, Dtype& dtype) {
    if (!nb::try_cast(value, dtype)) fail("the engine has no type ", nb::repr(value).c_str());
  }
  static void read(nb::handle value, double& number) {
    number = nb::cast<double>(nb::float_(value));
  }
  void read(nb::handle value, Size& size) const {
    const HeldSize* const held = as_size(value);
    size = held != nullptr && held->trace == trace_ ? held->size : to_index(value);
  }
  template <class T>
  void read(nb::handle values, std::vector<T>& list) const {
    for (const nb::handle each : values) read(each, list.emplace_back());
  }

  std::shared_ptr<Trace> trace_;
  ir::TracedGraph graph_;
};

struct HeldTrace {
  std::shared_ptr<Trace> trace = std::make_shared<Trace>();
};

}  // namespace

void bind_sizes(nb::module_& m) {
  bind_size(m);
  nb::class_<HeldTrace>(m, "Trace")
      .def(nb::init<>())
      .def("add_dimension",
           [](const HeldTrace& self, std::string name, Index value) {
             return to_python(self.trace->add_dimension(std::move(name), value), self.trace);
           })
      .def("take_latest",
           [](const HeldTrace& self) {
             std::vector<bool> used(self.trace->names().size());
             self.trace->take_latest().mark_dimensions(used);
             return used;
           })
      .def("draft", [](const HeldTrace& self) { return Draft(self.trace); });
  nb::class_<Draft>(m, "Draft")
      .def(
          "input",
          [](Draft& self, std::string name, nb::handle shape, Dtype dtype) {
            return self.source(Op::input, std::move(name), shape, dtype);
          },
          "name"_a, "shape"_a, "dtype"_a = Dtype::float32)
      .def(
          "param",
          [](Draft& self, std::string name, nb::handle shape, Dtype dtype) {
            return self.source(Op::param, std::move(name), shape, dtype);
          },
          "name"_a, "shape"_a, "dtype"_a = Dtype::float32)
      .def("dtype", &Draft::dtype)
      .def("name", &Draft::name)
      .def("apply", &Draft::apply)
      .def("copy", &Draft::copy)
      .def("shape", &Draft::shape)
      .def("output", &Draft::output)
      .def("graph", &Draft::graph);
}

}  // namespace tailfuse
