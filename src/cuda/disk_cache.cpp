// An entry is a line "tailfuse-kernel VERSION CHECKSUM CUBIN_BYTES", then the key, the cubin and
// the log. The checksum covers all that follows it.
#include "cuda/disk_cache.h"

#include <unistd.h>

#include <fstream>
#include <iomanip>

#include "base/text.h"
#include "cuda/library.h"

namespace tailfuse::cuda {
namespace {

constexpr std::string_view kMagic = "tailfuse-kernel 1 ";
constexpr int kDigits = 16;

// FNV-1a. It finds damage and spreads names; the key itself is compared in full.
std::string digest(std::string_view bytes) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return concat(std::hex, std::setfill('0'), std::setw(kDigits), hash);
}

}  // namespace

DiskCache DiskCache::of_user() {
  if (const std::string own = environment("TAILFUSE_CACHE_DIR"); !own.empty())
    return DiskCache(own);
  if (const std::string shared = environment("XDG_CACHE_HOME"); !shared.empty())
    return DiskCache(shared + "/tailfuse");
  const std::string home = environment("HOME");
  return DiskCache(home.empty() ? "" : home + "/.cache/tailfuse");
}

std::filesystem::path DiskCache::path_of(const std::string& key) const {
  return folder_ / (digest(key) + ".kernel");
}

std::optional<Binary> DiskCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  std::ostringstream contents;
  contents << std::ifstream(path_of(key), std::ios::binary).rdbuf();
  const std::string entry = contents.str();
  if (entry.size() < kMagic.size() + kDigits) return std::nullopt;
  const std::string body = entry.substr(kMagic.size() + kDigits);
  if (!entry.starts_with(concat(kMagic, digest(body)))) return std::nullopt;

  const std::size_t cubin_bytes = std::strtoull(body.c_str(), nullptr, 10);
  const std::string start = concat(' ', cubin_bytes, '\n', key, '\0');
  if (!body.starts_with(start) || cubin_bytes > body.size() - start.size()) return std::nullopt;
  return Binary{body.substr(start.size(), cubin_bytes), body.substr(start.size() + cubin_bytes)};
}

void DiskCache::store(const std::string& key, const Binary& binary) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  std::string draft = path_of(key).string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  if (descriptor < 0) return;
  close(descriptor);

  const std::string body =
      concat(' ', binary.cubin.size(), '\n', key, '\0', binary.cubin, binary.log);
  std::ofstream file(draft, std::ios::binary);
  file << kMagic << digest(body) << body;
  file.close();
  if (file) std::filesystem::rename(draft, path_of(key), ignored);
  std::filesystem::remove(draft, ignored);
}

}  // namespace tailfuse::cuda
