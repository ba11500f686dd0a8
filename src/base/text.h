// Building messages, and failing with one.
#pragma once

#include <locale>
#include <sstream>
#include <string>
#include <vector>

#include "tailfuse/error.h"
#include "tailfuse/types.h"

namespace tailfuse {

// It ignores the global locale, and throws where it would otherwise drop text for lack of memory.
inline std::ostringstream text_stream() {
  std::ostringstream out;
  out.imbue(std::locale::classic());
  out.exceptions(std::ios::badbit);
  return out;
}

template <class T>
std::string join(const std::vector<T>& items, const char* separator = ", ") {
  std::ostringstream out = text_stream();
  for (std::size_t i = 0; i < items.size(); ++i) out << (i == 0 ? "" : separator) << items[i];
  return out.str();
}

inline void write_part(std::ostream& out, const Shape& shape) { out << '[' << join(shape) << ']'; }

template <class T>
void write_part(std::ostream& out, const T& part) {
  out << part;
}

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream out = text_stream();
  (write_part(out, parts), ...);
  return out.str();
}

template <class... Parts>
[[noreturn]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace tailfuse
