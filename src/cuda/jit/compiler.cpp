#include "cuda/jit/compiler.h"

#include <dlfcn.h>

#include <mutex>

#include "cuda/driver/driver.h"
#include "cuda/driver/library.h"
#include "cuda/jit/embedded.h"

namespace tailfuse::cuda {
namespace {

namespace fs = std::filesystem;

std::mutex folders_mutex;
std::vector<std::string> extra_folders;

// A driver cannot load the code of a later major release, so its own comes first.
std::vector<std::string> candidates() {
  std::vector<int> majors = {13, 12};
  try {
    int version = 0;
    driver().version(&version);
    majors.insert(majors.begin(), version / 1000);
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): compiling needs no driver.
  }
  const std::scoped_lock lock(folders_mutex);
  std::vector<std::string> paths;
  for (const int major : majors) {
    const std::string name = concat("libnvrtc.so.", major);
    for (const std::string& folder : extra_folders) paths.push_back(concat(folder, "/", name));
    paths.push_back(name);
    const std::string home = environment("CUDA_HOME");
    paths.push_back(concat(home.empty() ? "/usr/local/cuda" : home, "/lib64/", name));
  }
  return paths;
}

// NVRTC opens its built-ins by name alone, which fails outside the system's folders unless they
// are loaded already.
void load_builtins(const fs::path& compiler, int major, int minor) {
  const fs::path path = compiler.parent_path() / concat("libnvrtc-builtins.so.", major, ".", minor);
  dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
}

class Nvrtc {
 public:
  Nvrtc() {
    const Library library("NVRTC", "TAILFUSE_NVRTC", candidates(),
                          "Install it with pip install 'tailfuse[cuda]' or the CUDA toolkit, or "
                          "set TAILFUSE_NVRTC to its path");
    int (*version)(int*, int*) = nullptr;
    library.bind(version, "nvrtcVersion");
    library.bind(create_, "nvrtcCreateProgram");
    library.bind(destroy_, "nvrtcDestroyProgram");
    library.bind(compile_, "nvrtcCompileProgram");
    library.bind(log_size_, "nvrtcGetProgramLogSize");
    library.bind(log_, "nvrtcGetProgramLog");
    library.bind(cubin_size_, "nvrtcGetCUBINSize");
    library.bind(cubin_, "nvrtcGetCUBIN");
    version(&major_, &minor_);
    require(major_ >= 12, library.name(), " is ", name(), ", but tailfuse needs 12.0 or later");

    Dl_info loaded{};
    dladdr(reinterpret_cast<void*>(version), &loaded);
    load_builtins(loaded.dli_fname, major_, minor_);
    std::error_code ignored;  // The version leaves out the patch level; the size does not.
    identity_ = concat(name(), ", ", fs::file_size(loaded.dli_fname, ignored), " bytes");
  }

  std::string name() const { return concat("NVRTC ", major_, ".", minor_); }
  const std::string& identity() const { return identity_; }

  std::vector<std::string> options(const Target& target) const {
    std::vector<std::string> result = {"--gpu-architecture=" + target.architecture(), "--std=c++20",
                                       "--device-as-default-execution-space",
                                       "--ptxas-options=--verbose"};
    // NVRTC's own cache would return no log.
    if (100 * major_ + minor_ >= 1209) result.emplace_back("--no-cache");
    return result;
  }

  Binary compile(const std::string& source, const std::vector<std::string>& options) const {
    std::vector<const char*> names;
    std::vector<const char*> texts;
    for (const EmbeddedHeader& header : embedded_headers()) {
      names.push_back(header.name);
      texts.push_back(header.text);
    }
    std::vector<const char*> flags;
    flags.reserve(options.size());
    for (const std::string& option : options) flags.push_back(option.c_str());

    Handle program = nullptr;
    int status =
        create_(&program, source.c_str(), "stage.cu", length(names), texts.data(), names.data());
    require(status == 0, name(), " cannot start a program: error ", status);
    status = compile_(program, length(flags), flags.data());
    Binary binary{.cubin = status == 0 ? read(program, cubin_size_, cubin_) : "",
                  .log = read(program, log_size_, log_)};
    destroy_(&program);
    std::erase(binary.log, '\0');
    require(!binary.cubin.empty(), name(), " failed with ", options[0], " (error ", status, "):\n",
            binary.log);
    return binary;
  }

 private:
  using GetSize = int(Handle, std::size_t*);
  using Get = int(Handle, char*);

  static std::string read(Handle program, GetSize* get_size, Get* get) {
    std::size_t size = 0;
    if (get_size(program, &size) != 0) return "";
    std::string bytes(size, '\0');
    return get(program, bytes.data()) == 0 ? bytes : "";
  }

  int major_ = 0;
  int minor_ = 0;
  std::string identity_;
  int (*create_)(Handle*, const char*, const char*, int, const char* const*,
                 const char* const*) = nullptr;
  int (*destroy_)(Handle*) = nullptr;
  int (*compile_)(Handle, int, const char* const*) = nullptr;
  GetSize* log_size_ = nullptr;
  Get* log_ = nullptr;
  GetSize* cubin_size_ = nullptr;
  Get* cubin_ = nullptr;
};

const Nvrtc& nvrtc() {
  static const Nvrtc instance;
  return instance;
}

}  // namespace

void add_compiler_folders(const std::vector<std::string>& folders) {
  const std::scoped_lock lock(folders_mutex);
  extra_folders.insert(extra_folders.end(), folders.begin(), folders.end());
}

std::string compiler_name() { return nvrtc().name(); }

Binary compile_module(const std::string& source, const Target& target) {
  const std::vector<std::string> options = nvrtc().options(target);
  const std::string key =
      concat(nvrtc().identity(), "\n", join(options, " "), "\n", source_hash(), "\n", source);
  const DiskCache cache = DiskCache::of_user();
  if (std::optional<Binary> found = cache.find(key)) return std::move(*found);
  Binary binary = nvrtc().compile(source, options);
  cache.store(key, binary);
  return binary;
}

}  // namespace tailfuse::cuda
