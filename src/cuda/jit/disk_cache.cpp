// An entry is a line "tailfuse-kernel VERSION CHECKSUM CUBIN_BYTES", then the key, the cubin and
// the log. The checksum covers all that follows it.
#include "cuda/jit/disk_cache.h"

#include <charconv>
#include <cstdio>
#include <iomanip>
#include <random>

#include "base/input_file.h"
#include "base/text.h"
#include "cuda/driver/library.h"

namespace tailfuse::cuda {
namespace {

constexpr std::string_view kMagic = "tailfuse-kernel 1 ";
constexpr int kDigits = 16;
constexpr Index kMaxEntryBytes = Index{1} << 28;

// FNV-1a. It finds damage and spreads names; the key itself is compared in full.
std::string digest(std::string_view bytes) {
  std::uint64_t hash = 0xCBF29CE484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001B3;
  return concat(std::hex, std::setfill('0'), std::setw(kDigits), hash);
}

}  // namespace

std::string encode_entry(const std::string& key, const Binary& binary) {
  const std::string body =
      concat(' ', binary.cubin.size(), '\n', key, '\0', binary.cubin, binary.log);
  return concat(kMagic, digest(body), body);
}

std::optional<Binary> decode_entry(const std::string& key, std::string_view entry) {
  if (entry.size() <= kMagic.size() + kDigits) return std::nullopt;
  const std::string body(entry.substr(kMagic.size() + kDigits));
  std::size_t cubin_bytes = 0;
  std::from_chars(body.data() + 1, body.data() + body.size(), cubin_bytes);
  const std::string start = concat(' ', cubin_bytes, '\n', key, '\0');
  if (!body.starts_with(start) || cubin_bytes > body.size() - start.size()) return std::nullopt;
  Binary binary{body.substr(start.size(), cubin_bytes), body.substr(start.size() + cubin_bytes)};
  if (!entry.starts_with(concat(kMagic, digest(body)))) return std::nullopt;
  return binary;
}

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
  try {
    const InputFile file(path_of(key));
    if (file.size() > kMaxEntryBytes) return std::nullopt;
    std::string entry(file.size(), '\0');
    file.read(0, file.size(), entry.data());
    return decode_entry(key, entry);
  } catch (const Error&) {
    return std::nullopt;
  }
}

void DiskCache::store(const std::string& key, const Binary& binary) const {
  if (folder_.empty()) return;
  const std::string entry = encode_entry(key, binary);
  std::error_code ignored;
  std::filesystem::create_directories(folder_, ignored);
  // Not mkstemp, whose files only their owner may read: the umask decides who shares the cache.
  const std::string draft = concat(path_of(key).string(), '.', std::random_device()());
  std::FILE* const file = std::fopen(draft.c_str(), "wbxe");
  if (file == nullptr) return;
  const bool written = std::fwrite(entry.data(), 1, entry.size(), file) == entry.size();
  if (std::fclose(file) == 0 && written) std::filesystem::rename(draft, path_of(key), ignored);
  std::filesystem::remove(draft, ignored);
}

}  // namespace tailfuse::cuda
