// tailfuse._core. Tensors cross as DLPack or buffers, so nothing here links against PyTorch.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <pthread.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "api/cuda_tooling.h"
#include "api/tooling.h"
#include "bindings.h"
#include "tailfuse/tailfuse.h"
#include "typed_arrays.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tailfuse {
namespace {

using InputArray = TypedArray<nb::ro, nb::device::cpu>;
using OutputArray = TypedArray<nb::device::cpu>;
using InputArrays = std::vector<InputArray>;
using OutputArrays = std::vector<OutputArray>;

template <class Array>
auto view(const Array& given) {
  const auto& array = given.memory;
  if (!given.dtype)
    throw nb::type_error(
        "a tensor must be float32, bfloat16, float16, int64, int32, uint8 or bool");
  return std::conditional_t<std::is_same_v<Array, InputArray>, TypedInput, TypedOutput>(
      array.data(), *given.dtype, Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
      Shape(array.stride_ptr(), array.stride_ptr() + array.ndim()));
}

template <class Array>
auto views(const std::vector<Array>& arrays) {
  std::vector<decltype(view(arrays[0]))> result;
  result.reserve(arrays.size());
  for (const Array& array : arrays) result.push_back(view(array));
  return result;
}

// Inputs that are the same in every call, and so cross from Python once.
class HeldInputs {
 public:
  // In the order of their positions.
  void hold(std::size_t position, const InputArray& array) {
    arrays_.push_back(array);
    borrow(position, array);
  }

  // The caller sees to it that the memory is still there in each call.
  void borrow(std::size_t position, const InputArray& array) {
    views_.emplace_back(position, view(array));
  }

  // This and `recycle` need the GIL.
  std::vector<TypedInput> with(const std::vector<TypedInput>& others) const {
    std::vector<TypedInput> all = std::move(spare_);
    all.resize(views_.size() + others.size());
    auto other = others.begin();
    std::size_t next = 0;
    for (const auto& [position, view] : views_) {
      while (next < position && other != others.end()) all[next++] = *other++;
      all[next++] = view;
    }
    while (other != others.end()) all[next++] = *other++;
    return all;
  }

  // The next call need not allocate for each shape again.
  void recycle(std::vector<TypedInput> all) const { spare_ = std::move(all); }

 private:
  InputArrays arrays_;
  std::vector<std::pair<std::size_t, TypedInput>> views_;
  mutable std::vector<TypedInput> spare_;
};

// Stretches of memory, and what they held at first.
class Watch {
 public:
  explicit Watch(const std::vector<std::pair<std::uintptr_t, std::size_t>>& stretches) {
    for (const auto& [address, bytes] : stretches)
      values_ += stretches_.emplace_back(std::bit_cast<const char*>(address), bytes);
  }

  bool holds() const {
    const char* value = values_.data();
    return std::ranges::all_of(stretches_, [&](std::string_view stretch) {
      value += stretch.size();
      return std::memcmp(value - stretch.size(), stretch.data(), stretch.size()) == 0;
    });
  }

 private:
  std::vector<std::string_view> stretches_;
  std::string values_;
};

// The address, shape and strides of each NumPy array. NumPy takes a microsecond to give an address.
nb::bytes places(const nb::sequence& arrays) {
  std::vector<Py_ssize_t> numbers;
  numbers.reserve(nb::len(arrays) * 10);
  for (const nb::handle array : arrays) {
    Py_buffer buffer;
    if (PyObject_GetBuffer(array.ptr(), &buffer, PyBUF_STRIDES) != 0) throw nb::python_error();
    const std::unique_ptr<Py_buffer, void (*)(Py_buffer*)> release(&buffer, PyBuffer_Release);
    numbers.insert(numbers.end(), {std::bit_cast<Py_ssize_t>(buffer.buf), buffer.ndim});
    numbers.insert(numbers.end(), buffer.shape, buffer.shape + buffer.ndim);
    numbers.insert(numbers.end(), buffer.strides, buffer.strides + buffer.ndim);
  }
  return nb::bytes(numbers.data(), numbers.size() * sizeof(Py_ssize_t));
}

std::vector<TypedInput> all_inputs(const InputArrays& inputs, const HeldInputs* held) {
  return held != nullptr ? held->with(views(inputs)) : views(inputs);
}

// Only this thread runs Python's signal handlers. In a child it is the one that forked.
unsigned long main_thread = 0;
int handlers_running = 0;  // Inside a call, on the main thread.

// Leaves the exception set.
bool a_signal_handler_raises() {
  const nb::gil_scoped_acquire locked;
  ++handlers_running;
  const bool raised = PyErr_CheckSignals() != 0;
  --handlers_running;
  return raised;
}

void run(const Program& program, const InputArrays& inputs, const OutputArrays& outputs,
         int threads, WeightCache* weights, const HeldInputs* held, Profile* profile) try {
  std::vector<TypedInput> all = all_inputs(inputs, held);
  {
    const nb::gil_scoped_release unlocked;
    std::optional<Interruption> interruption;
    std::optional<WeightCache> own;
    if (PyThread_get_thread_ident() == main_thread) {
      interruption.emplace(a_signal_handler_raises);
      // The call that a handler has paused may be packing, with its cache locked.
      if (handlers_running > 0) weights = &own.emplace();
    }
    tooling::run(program, all, views(outputs), {threads, weights}, profile);
  }
  if (held != nullptr) held->recycle(std::move(all));
} catch (const Interrupted&) {
  throw nb::python_error();
}

nb::ndarray<nb::numpy> empty(const std::vector<std::size_t>& shape, const Shape& dense_strides,
                             Dtype dtype) {
  std::size_t count = 1;
  for (const std::size_t extent : shape) count *= extent;
  auto* owner = new Buffer(allocate(floats_for(static_cast<Index>(count), dtype)));
  const nb::capsule release(owner, [](void* held) noexcept { delete static_cast<Buffer*>(held); });
  return {owner->get(),
          shape.size(),
          shape.data(),
          release,
          dense_strides.empty() ? nullptr : dense_strides.data(),
          in_dlpack(dtype)};
}

// A DLPack tensor of bfloat16, which NumPy refuses, as an array of uint16 that shares its memory.
template <class... Traits>
nb::ndarray<nb::numpy, Traits...> bfloat16_bits(const nb::ndarray<Traits...>& tensor) {
  using Tensor = nb::ndarray<Traits...>;
  if (from_dlpack(tensor.dtype()) != Dtype::bfloat16) throw nb::type_error("it is not bfloat16");
  const nb::capsule owner(new Tensor(tensor),
                          [](void* held) noexcept { delete static_cast<Tensor*>(held); });
  const std::vector<std::size_t> shape(tensor.shape_ptr(), tensor.shape_ptr() + tensor.ndim());
  return nb::ndarray<nb::numpy, Traits...>(tensor.data(), shape.size(), shape.data(), owner,
                                           tensor.stride_ptr(), nb::dtype<std::uint16_t>());
}

void read_weights(const Graph& graph, const nb::bytes& graph_path, const nb::callable& room_for) {
  const std::string path(graph_path.c_str(), graph_path.size());
  try {
    const nb::gil_scoped_release unlocked;
    tooling::read_weights(graph, path, [&](int param) {
      const nb::gil_scoped_acquire locked;
      const auto room = nb::cast<TypedArray<nb::c_contig, nb::device::cpu>>(room_for(param), false);
      require(room.dtype == graph.dtype({param}), "the room for a param has another type");
      return room.memory.data();
    });
  } catch (const Error& error) {  // A path need not be UTF-8, but Python's message must.
    const nb::object message = nb::bytes(error.what()).attr("decode")("utf-8", "backslashreplace");
    throw Error(nb::cast<std::string>(message));
  }
}

template <class T>
using Row = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

void reference_map(std::string_view op, const std::vector<Row<const double>>& operands,
                   const Row<double>& result) {
  std::vector<std::span<const double>> spans;
  spans.reserve(operands.size());
  for (const auto& operand : operands) spans.emplace_back(operand.data(), operand.size());
  tooling::reference_map(op, spans, {result.data(), result.size()});
}

void bind_graph(nb::module_& m) {
  auto attributes_class = nb::class_<Attributes>(m, "Attributes").def(nb::init<>());
  ir::for_each_attribute<Attributes>(
      [&](const char* name, auto field) { attributes_class.def_rw(name, field); });

  using tooling::NodeInfo;
  nb::class_<NodeInfo>(m, "Node")
      .def_ro("op", &NodeInfo::op)
      .def_ro("name", &NodeInfo::name)
      .def_ro("operands", &NodeInfo::operands)
      .def_ro("shape", &NodeInfo::shape)
      .def_ro("dtype", &NodeInfo::dtype)
      .def_ro("attributes", &NodeInfo::attributes)
      .def_ro("value", &NodeInfo::value)
      .def_ro("distribution", &NodeInfo::distribution)
      .def_ro("a", &NodeInfo::a)
      .def_ro("b", &NodeInfo::b)
      .def_ro("flops", &NodeInfo::flops)
      .def_ro("offset", &NodeInfo::offset);

  nb::class_<Graph>(m, "Graph")
      .def(nb::init<>())
      .def("copy", [](const Graph& g) { return g; })
      .def_static("parse",
                  [](const nb::bytes& text, std::string_view source) {
                    return Graph::parse({text.c_str(), text.size()}, source);
                  })
      .def("text", &Graph::text)
      .def(
          "input",
          [](Graph& g, const std::string& name, const Shape& shape, Dtype dtype) {
            return g.typed_input(name, dtype, shape).id;
          },
          "name"_a, "shape"_a, "dtype"_a = Dtype::float32)
      .def(
          "param",
          [](Graph& g, const std::string& name, const Shape& shape, Dtype dtype) {
            return g.typed_param(name, dtype, shape).id;
          },
          "name"_a, "shape"_a, "dtype"_a = Dtype::float32)
      .def("dtype", [](const Graph& g, int id) { return g.dtype({id}); })
      .def("constant", [](Graph& g, double value) { return g.constant(value).id; })
      .def("apply",
           [](Graph& g, std::string_view op, const std::vector<int>& ids,
              const Attributes& attributes) {
             std::vector<Value> operands;
             operands.reserve(ids.size());
             for (const int id : ids) operands.push_back({id});
             return g.apply(op, operands, attributes).id;
           })
      .def("output", [](Graph& g, int id) { g.output({id}); })
      .def("shape", [](const Graph& g, int id) { return g.shape({id}); })
      .def_prop_rw("weights_file", &tooling::weights_file, &tooling::set_weights_file)
      .def("name_result", &tooling::name_result)
      .def("store_at", &tooling::store_at)
      .def("read_weights", &read_weights)
      .def("nodes", &tooling::nodes)
      .def("sources", &tooling::sources)
      .def("output_ids", &tooling::output_ids)
      .def("with_batch", &tooling::with_batch)
      .def("__len__", [](const Graph& g) { return tooling::node_count(g); })
      .def_prop_ro("dimensions", [](const Graph& g) { return tooling::dimensions(g).names; })
      .def_prop_ro("sizes", [](const Graph& g) { return tooling::dimensions(g).sizes; })
      .def_prop_ro("requirements",
                   [](const Graph& g) {
                     const ir::Dimensions& all = tooling::dimensions(g);
                     std::vector<std::string> texts;
                     texts.reserve(all.requirements.size());
                     for (const auto& each : all.requirements)
                       texts.push_back(each.text(all.names));
                     return texts;
                   })
      .def("admits",
           [](const Graph& g, const Shape& sizes) {
             const ir::Dimensions& own = tooling::dimensions(g);
             return sizes.size() == own.sizes.size() && own.unmet_by(sizes) == nullptr;
           })
      .def("extent_names", &tooling::extent_names)
      .def("at", nb::overload_cast<const Graph&, const Shape&, bool>(&tooling::at), "sizes"_a,
           "keeps_dimensions"_a)
      .def(
          "reference",
          [](const Graph& g, const InputArrays& inputs, int output, const Shape& positions) {
            const nb::gil_scoped_release unlocked;
            return tooling::reference(g, views(inputs), output, positions);
          },
          "inputs"_a.noconvert(), "output"_a, "positions"_a);

  m.def("ops", &tooling::ops, "pointwise"_a);
  m.def("reference_map", &reference_map, "op"_a, "operands"_a, "result"_a.noconvert());
}

void bind_program(nb::module_& m) {
  main_thread = nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident"));
  pthread_atfork(nullptr, nullptr, [] { main_thread = PyThread_get_thread_ident(); });

  nb::class_<WeightCache>(m, "WeightCache").def(nb::init<>());

  nb::class_<HeldInputs>(m, "HeldInputs")
      .def(nb::init<>())
      .def("hold", &HeldInputs::hold, "position"_a, "array"_a.noconvert())
      .def("borrow", &HeldInputs::borrow, "position"_a, "array"_a.noconvert());

  nb::class_<Watch>(m, "Watch")
      .def(nb::init<std::vector<std::pair<std::uintptr_t, std::size_t>>>())
      .def("holds", &Watch::holds);
  m.def("places", &places);

  nb::class_<StageProfile>(m, "StageProfile")
      .def_ro("stage", &StageProfile::stage)
      .def_prop_ro("values",
                   [](const StageProfile& stage) {
                     std::vector<int> ids;
                     std::ranges::transform(stage.values, std::back_inserter(ids), &Value::id);
                     return ids;
                   })
      .def_ro("ops", &StageProfile::ops)
      .def_ro("shape", &StageProfile::shape)
      .def_ro("algorithm", &StageProfile::algorithm)
      .def_ro("thread", &StageProfile::thread)
      .def_ro("start", &StageProfile::start)
      .def_ro("seconds", &StageProfile::seconds)
      .def_ro("flops", &StageProfile::flops)
      .def_ro("bytes", &StageProfile::bytes);
  nb::class_<Profile>(m, "Profile")
      .def(nb::init<>())
      .def_ro("stages", &Profile::stages)
      .def_ro("seconds", &Profile::seconds)
      .def_ro("threads", &Profile::threads);

  nb::class_<Program>(m, "Program")
      .def("run", &run, "inputs"_a.noconvert(), "outputs"_a.noconvert(), "threads"_a,
           "weights"_a.none(), "held"_a = nb::none(), "profile"_a = nb::none())
      .def("at", nb::overload_cast<const Program&, const Shape&>(&tooling::at),
           nb::call_guard<nb::gil_scoped_release>())
      .def("for_inputs", &tooling::for_inputs, nb::call_guard<nb::gil_scoped_release>())
      .def("output_shapes", &tooling::output_shapes)
      .def("reads_unaligned", &tooling::reads_unaligned)
      .def("explain", &Program::explain)
      .def(
          "explain_call",
          [](const Program& program, const InputArrays& inputs, const OutputArrays& outputs,
             int threads, const HeldInputs* held) {
            return tooling::explain(program, all_inputs(inputs, held), views(outputs), threads);
          },
          "inputs"_a.noconvert(), "outputs"_a.noconvert(), "threads"_a, "held"_a = nb::none());

  m.def("while_asleep", [](int threads, const nb::callable& work) {
    nb::object result;
    tooling::while_asleep(threads, [&] { result = work(); });
    return result;
  });
  m.def("shapes_kept", &tooling::shapes_kept);
  m.def("compile", [](const Graph& graph, const std::string& precision,
                      const std::map<std::string, bool>& rewrites, bool freeze,
                      const std::string& rounding, const tooling::CudaTuning& tuning) {
    return tooling::compile(
        graph,
        {.precision = precision, .rewrites = rewrites, .freeze = freeze, .rounding = rounding},
        tuning);
  });
  m.def("compile_for_training", [](const Graph& graph, const std::string& precision,
                                   const std::map<std::string, bool>& rewrites, bool freeze,
                                   bool is_backward, int saved_outputs) {
    return tooling::compile_for_training(
        graph, {.precision = precision, .rewrites = rewrites, .freeze = freeze}, is_backward,
        saved_outputs);
  });
}

void bind_machine(nb::module_& m) {
  using tooling::MachineInfo;
  nb::class_<MachineInfo>(m, "Machine")
      .def_ro("kernels", &MachineInfo::kernels)
      .def_ro("supported", &MachineInfo::supported)
      .def_ro("threads", &MachineInfo::threads)
      .def_ro("l1_bytes", &MachineInfo::l1_bytes)
      .def_ro("l2_bytes", &MachineInfo::l2_bytes);
  m.def("machine", &tooling::machine);
  m.def("measure_peak", &tooling::measure_peak, nb::call_guard<nb::gil_scoped_release>());
  m.def("measure_bandwidth", &tooling::measure_bandwidth, nb::call_guard<nb::gil_scoped_release>());

  nb::class_<PoolUsage>(m, "MemoryUse")
      .def_ro("idle", &PoolUsage::idle)
      .def_ro("in_use", &PoolUsage::in_use)
      .def_ro("peak_in_use", &PoolUsage::peak_in_use);
  m.def("memory_use", &pool_usage);
  m.def("empty", &empty, "shape"_a, "dense_strides"_a, "dtype"_a = Dtype::float32);
  m.def("bfloat16_bits", &bfloat16_bits<nb::device::cpu>, "tensor"_a.noconvert());
  m.def("bfloat16_bits", &bfloat16_bits<nb::ro, nb::device::cpu>, "tensor"_a.noconvert());
  m.def("empty_cache", &empty_cache, "Return the idle buffers of the memory pool to the system.");
}

}  // namespace
}  // namespace tailfuse

NB_MODULE(_core, m) {
  // Dynamo's caches keep compiled graphs alive past the interpreter's end.
  nb::set_leak_warnings(false);
  const nb::exception<tailfuse::Error> error(m, "Error", PyExc_RuntimeError);
  error.attr("__module__") = "tailfuse";
  const nb::exception<tailfuse::KernelMismatch> mismatch(m, "KernelMismatch", error);
  nb::register_exception_translator([](const std::exception_ptr& thrown, void*) {
    try {
      std::rethrow_exception(thrown);
    } catch (const tailfuse::OutOfMemory& failure) {
      PyErr_SetString(PyExc_MemoryError, failure.what());
    }
  });
  tailfuse::bind_graph(m);
  tailfuse::bind_sizes(m);
  tailfuse::bind_program(m);
  tailfuse::bind_machine(m);
  tailfuse::bind_wire(m);
  tailfuse::bind_cuda(m);
}
