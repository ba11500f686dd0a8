// Compiled kernels on disk. A cache that cannot be read or written only costs time.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace tailfuse::cuda {

struct Binary {
  std::string cubin;
  std::string log;  // The compiler's, with each kernel's registers and spills.
};

// The bytes of an entry, and the way back: none if they are damaged or for another key.
std::string encode_entry(const std::string& key, const Binary& binary);
std::optional<Binary> decode_entry(const std::string& key, std::string_view entry);

class DiskCache {
 public:
  // With an empty path it keeps nothing.
  explicit DiskCache(std::filesystem::path folder) : folder_(std::move(folder)) {}

  // $TAILFUSE_CACHE_DIR, or else "tailfuse" in the user's cache folder.
  static DiskCache of_user();

  // None if the entry is missing, damaged, or for another key.
  std::optional<Binary> find(const std::string& key) const;
  void store(const std::string& key, const Binary& binary) const;

 private:
  std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path folder_;
};

}  // namespace tailfuse::cuda
