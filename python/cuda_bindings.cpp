// The CUDA part of tailfuse._core. A tensor crosses as its address, shape and strides, and
// the caller sees to it that it has the graph's type.
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "api/cuda_tooling.h"
#include "bindings.h"
#include "typed_arrays.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tailfuse {
namespace {

using tooling::CudaBuffer;
using tooling::CudaCall;
using tooling::CudaDevice;
using Address = std::uintptr_t;
using View = std::tuple<Address, Shape, Shape>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

template <class T>
std::vector<TypedView<T>> tensors(const std::vector<View>& views) {
  std::vector<TypedView<T>> result;
  result.reserve(views.size());
  for (const auto& [address, shape, strides] : views)
    result.emplace_back(std::bit_cast<T*>(address), Dtype::float32, shape, strides);
  return result;
}

auto typed_tensors(const Program& program, const std::vector<View>& inputs,
                   const std::vector<View>& outputs) {
  std::pair both(tensors<const void>(inputs), tensors<void>(outputs));
  tooling::assume_types(program, both.first, both.second);
  return both;
}

// `allocate` returns an object that owns the memory, and its address.
std::shared_ptr<void> allocate_in_python(nb::handle allocate, std::size_t bytes) {
  const nb::gil_scoped_acquire locked;
  auto [object, address] = nb::cast<std::pair<nb::object, Address>>(allocate(bytes));
  return {std::bit_cast<void*>(address), [owner = object.release()](void* /*data*/) {
            const nb::gil_scoped_acquire relocked;
            owner.dec_ref();
          }};
}

void warn_in_python(const std::string& message) {
  const nb::gil_scoped_acquire locked;
  if (PyErr_WarnEx(PyExc_RuntimeWarning, ("tailfuse: " + message).c_str(), 2) != 0)
    throw nb::python_error();
}

CudaOptions cuda_options(Address stream, nb::handle allocate) {
  CudaOptions cuda{.stream = std::bit_cast<void*>(stream), .warn = warn_in_python};
  if (!allocate.is_none())
    cuda.allocate = [allocate](std::size_t bytes) { return allocate_in_python(allocate, bytes); };
  return cuda;
}

void run(const Program& program, const std::vector<View>& inputs, const std::vector<View>& outputs,
         Address stream, nb::handle allocate, WeightCache* weights) {
  const RunOptions options{.weights = weights, .cuda = cuda_options(stream, allocate)};
  const nb::gil_scoped_release unlocked;
  const auto [in, out] = typed_tensors(program, inputs, outputs);
  program.run_typed(in, out, options);
}

void bind_call(nb::module_& m) {
  using Layouts = std::vector<std::pair<Shape, Shape>>;
  nb::class_<CudaCall>(m, "CudaCall")
      .def("__init__",
           [](CudaCall* self, const Program& program, const Layouts& inputs,
              const Layouts& outputs) {
             std::vector<TypedInput> in;
             std::vector<TypedOutput> out;
             for (const auto& [shape, strides] : inputs)
               in.emplace_back(nullptr, Dtype::float32, shape, strides);
             for (const auto& [shape, strides] : outputs)
               out.emplace_back(nullptr, Dtype::float32, shape, strides);
             tooling::assume_types(program, in, out);
             new (self) CudaCall(program, std::move(in), std::move(out));
           })
      .def(
          "run",
          [](const CudaCall& call, const nb::list& addresses, Address stream, nb::handle allocate,
             WeightCache* weights) {
            std::vector<void*> data;
            data.reserve(addresses.size());
            for (const nb::handle address : addresses)
              data.push_back(std::bit_cast<void*>(nb::cast<Address>(address)));
            const CudaOptions options = cuda_options(stream, allocate);
            const nb::gil_scoped_release unlocked;
            call.run(data, options, weights);
          },
          "addresses"_a, "stream"_a, "allocate"_a, "weights"_a.none())
      .def("explain", &CudaCall::explain, Unlocked());
}

// None for any other type. The tensor that gave the capsule must stay alive.
std::optional<View> view_of_capsule(const nb::ndarray<nb::ro>& array, std::optional<Dtype> dtype) {
  if (dtype && array.dtype() != in_dlpack(*dtype)) return std::nullopt;
  return View{std::bit_cast<Address>(array.data()),
              Shape(array.shape_ptr(), array.shape_ptr() + array.ndim()),
              Shape(array.stride_ptr(), array.stride_ptr() + array.ndim())};
}

void bind_buffer(nb::module_& m) {
  nb::class_<CudaBuffer>(m, "CudaBuffer")
      .def("__init__",
           [](CudaBuffer* self, int ordinal, std::int64_t bytes, Address stream) {
             new (self) CudaBuffer(ordinal, bytes, std::bit_cast<void*>(stream));
           })
      .def_prop_ro("address", [](const CudaBuffer& b) { return std::bit_cast<Address>(b.data()); })
      .def("write",
           [](const CudaBuffer& b, const nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu>& from) {
             const nb::gil_scoped_release unlocked;
             b.write(from.data(), static_cast<std::int64_t>(from.nbytes()));
           })
      .def(
          "read",
          [](const CudaBuffer& b, const nb::ndarray<nb::c_contig, nb::device::cpu>& to) {
            const nb::gil_scoped_release unlocked;
            b.read(to.data(), static_cast<std::int64_t>(to.nbytes()));
          },
          "array"_a.noconvert())
      .def("synchronize", &CudaBuffer::synchronize, Unlocked())
      .def("export", [](const CudaBuffer& b, const std::vector<std::size_t>& shape, Dtype dtype,
                        int ordinal) {
        return nb::ndarray<>(b.data(), shape.size(), shape.data(), nb::find(b), nullptr,
                             in_dlpack(dtype), nb::device::cuda::value, ordinal);
      });
}

}  // namespace

void bind_cuda(nb::module_& m) {
  nb::class_<tooling::CudaTuning>(m, "CudaTuning")
      .def(nb::init<std::string, int, bool>(), nb::kw_only(), "core"_a = "wgmma", "tile_rank"_a = 0,
           "falls_back"_a = true);
  nb::class_<CudaDevice>(m, "CudaDevice")
      .def(nb::init<>())
      .def_ro("name", &CudaDevice::name)
      .def_ro("capability", &CudaDevice::capability)
      .def_ro("multiprocessors", &CudaDevice::multiprocessors)
      .def_prop_ro("architecture", [](const CudaDevice& device) { return device.architecture(); });
  bind_buffer(m);
  bind_call(m);

  m.def("run_cuda", &run, "program"_a, "inputs"_a, "outputs"_a, "stream"_a, "allocate"_a.none(),
        "weights"_a.none());
  m.def(
      "explain_cuda",
      [](const Program& program, const std::vector<View>& inputs, const std::vector<View>& outputs,
         const CudaDevice& device) {
        const auto [in, out] = typed_tensors(program, inputs, outputs);
        return tooling::explain_cuda(program, in, out, device);
      },
      Unlocked());
  m.def("view_of_capsule", &view_of_capsule, "capsule"_a, "dtype"_a.none());
  m.def("cuda_device", &tooling::cuda_device);
  m.def("cuda_compiler", &tooling::cuda_compiler);
  m.def("cuda_source_hash", &tooling::cuda_source_hash);
  m.def("add_cuda_compiler_folders", &tooling::add_cuda_compiler_folders);
  m.def("find_in_cuda_cache", &tooling::find_in_cuda_cache);
  m.def("store_in_cuda_cache", &tooling::store_in_cuda_cache);
  m.def("trace_cuda_launches", &tooling::trace_cuda_launches);
  m.def("compile_cuda_probes", &tooling::compile_cuda_probes, Unlocked());
  m.def("run_cuda_probe", [](const std::string& source, const std::string& entry, int threads,
                             int shared_bytes, const std::vector<Address>& addresses) {
    std::vector<void*> slots;
    slots.reserve(addresses.size());
    for (const Address address : addresses) slots.push_back(std::bit_cast<void*>(address));
    tooling::run_cuda_probe(source, entry, threads, shared_bytes, slots);
  });
}

}  // namespace tailfuse
