// Element types between Python and the core. A Dtype crosses as its name in NumPy.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/string_view.h>

#include "api/tooling.h"

template <>
struct nanobind::detail::type_caster<tailfuse::Dtype> {
  NB_TYPE_CASTER(tailfuse::Dtype, const_name("str"))

  bool from_python(handle source, std::uint8_t, cleanup_list*) noexcept {
    std::string_view name;
    if (!try_cast(source, name)) return false;
    const auto found = tailfuse::find_dtype(&tailfuse::DtypeInfo::name, name);
    value = found.value_or(value);
    return found.has_value();
  }

  static handle from_cpp(tailfuse::Dtype dtype, rv_policy, cleanup_list*) noexcept {
    return PyUnicode_FromString(tailfuse::kDtypes[static_cast<std::size_t>(dtype)].name);
  }
};

namespace tailfuse {

inline nanobind::dlpack::dtype in_dlpack(Dtype dtype) {
  if (dtype == Dtype::boolean) return nanobind::dtype<bool>();
  using Code = nanobind::dlpack::dtype_code;
  if (has_16_bits(dtype))
    return {static_cast<std::uint8_t>(dtype == Dtype::bfloat16 ? Code::Bfloat : Code::Float), 16,
            1};
  return with_storage(dtype, []<class T>(T) { return nanobind::dtype<T>(); });
}

inline std::optional<Dtype> from_dlpack(nanobind::dlpack::dtype given) {
  for (const DtypeInfo& row : kDtypes) {
    if (in_dlpack(row.dtype) == given) return row.dtype;
  }
  return std::nullopt;
}

// An ndarray that may also be a NumPy array of ml_dtypes' bfloat16, which has neither DLPack nor a
// buffer format.
template <class... Traits>
struct TypedArray {
  nanobind::ndarray<Traits...> memory;
  std::optional<Dtype> dtype;  // None if the engine lacks it.
};

}  // namespace tailfuse

template <class... Traits>
struct nanobind::detail::type_caster<tailfuse::TypedArray<Traits...>> {
  NB_TYPE_CASTER(tailfuse::TypedArray<Traits...>, const_name("ndarray"))

  bool from_python(handle source, std::uint32_t, cleanup_list*) noexcept try {
    if (try_cast(source, value.memory, false)) {
      value.dtype = tailfuse::from_dlpack(value.memory.dtype());
      return true;
    }
    value.dtype = tailfuse::Dtype::bfloat16;
    const object name = source.attr("dtype").attr("type").attr("__name__");
    if (!name.equal(str("bfloat16"))) return false;
    const object bits = source.attr("view")("uint16");
    return try_cast(bits, value.memory, false);
  } catch (const std::exception&) {
    return false;
  }
};
