#pragma once

#include <string>

#include "base/sizes.h"

namespace tailfuse {

// A regular file, open for reading. Errors start with its path.
class InputFile {
 public:
  explicit InputFile(std::string path);
  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  Index size() const { return size_; }
  void read(Index offset, Index bytes, void* into) const;

 private:
  std::string path_;
  int descriptor_;
  Index size_ = 0;
};

}  // namespace tailfuse
