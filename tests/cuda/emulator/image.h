// What the stand-in compiler hands the stand-in driver for a cubin: this, then a shared library.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <stdexcept>

namespace tailfuse::emulator {

struct ImageHeader {
  static constexpr std::uint64_t kMagic = 0x646574616C756D65;

  std::uint64_t magic = kMagic;
  std::uint64_t capability = 0;
  std::uint64_t library_bytes = 0;
};

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "tailfuse-emulator-XXXXXX";
    if (mkdtemp(name.data()) == nullptr) throw std::runtime_error("cannot make " + name);
    path_ = name;
  }
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace tailfuse::emulator
