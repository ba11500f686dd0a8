// A shared library found at run time. It is never unloaded.
#pragma once

#include <string>
#include <vector>

namespace tailfuse::cuda {

class Library {
 public:
  // Opens the file that environment variable `variable` names, or else the first of `candidates`
  // that loads. The error starts with `what`, and ends with `advice`.
  Library(const char* what, const char* variable, std::vector<std::string> candidates,
          const char* advice);

  const std::string& name() const { return name_; }

  template <class Function>
  void bind(Function*& function, const char* symbol) const {
    function = reinterpret_cast<Function*>(find(symbol));
  }

 private:
  void* find(const char* symbol) const;

  std::string name_;
  void* handle_ = nullptr;
};

// The variable's value, or "" if it is unset.
std::string environment(const char* variable);

}  // namespace tailfuse::cuda
