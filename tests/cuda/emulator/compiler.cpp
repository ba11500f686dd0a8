// A stand-in for NVRTC. It compiles the source and headers that it is given for the host, with the
// emulator's ptx.h in place of the real one.
#include <dlfcn.h>
#include <nvrtc.h>

#include <cstring>
#include <fstream>
#include <mutex>

#include "base/text.h"
#include "cuda/emulator/controls.h"
#include "cuda/emulator/image.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): nvrtc.h names it.
struct _nvrtcProgram {
  std::map<std::string, std::string> files;
  std::string log;
  std::string cubin;
};

namespace tailfuse::emulator {
namespace {

namespace fs = std::filesystem;

std::string contents(const fs::path& path) {
  return concat(std::ifstream(path, std::ios::binary).rdbuf());
}

// False if there is a bug to plant and no place for it.
bool write_files(const _nvrtcProgram& program, const fs::path& folder) {
  const auto& [text, replacement] = controls().edit;
  bool planted = text.empty();
  for (auto [name, file] : program.files) {
    if (name == "cuda/kernels/ptx.h") continue;
    if (const std::size_t at = file.find(text); !planted && at != std::string::npos) {
      file.replace(at, text.size(), replacement);
      planted = true;
    }
    fs::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << file;
  }
  return planted;
}

nvrtcResult compile(_nvrtcProgram& program, std::uint64_t capability) {
  static std::mutex mutex;
  {
    const std::scoped_lock lock(mutex);
    ++controls().calls["nvrtcCompileProgram"];
    if (controls().failures.contains("nvrtcCompileProgram")) {
      program.log = "the test asked for a failure";
      return NVRTC_ERROR_COMPILATION;
    }
  }
  const TemporaryFolder folder;
  if (!write_files(program, folder.path())) {
    program.log = "the headers do not hold: " + controls().edit.first;
    return NVRTC_ERROR_COMPILATION;
  }
  Dl_info self{};
  dladdr(reinterpret_cast<void*>(&controls), &self);
  const fs::path compiler = TAILFUSE_HOST_COMPILER;
  // ccache keeps objects and not libraries, so the link is a command of its own.
  const std::string command =
      concat("cd ", folder.path(), " && " TAILFUSE_HOST_LAUNCHER " ", compiler,
             " -std=c++20 -O1 -fPIC -pipe -fvisibility=hidden -fno-exceptions"
             " -fno-strict-aliasing -fno-math-errno -ffp-contract=off -I. -I",
             fs::path(TAILFUSE_TESTS_FOLDER), " -I",
             fs::path(TAILFUSE_TESTS_FOLDER "/cuda/emulator/include"), " -c source.cpp 2> log && ",
             compiler, " -shared -nostdlib source.o ", fs::absolute(self.dli_fname),
             " -o kernels.so 2> log");
  // NOLINTNEXTLINE(bugprone-command-processor)
  const int status = std::system(command.c_str());
  if (status != 0) {
    program.log = contents(folder.path() / "log") + program.files["source.cpp"];
    return NVRTC_ERROR_COMPILATION;
  }
  const std::string library = contents(folder.path() / "kernels.so");
  const ImageHeader header{.capability = capability, .library_bytes = library.size()};
  program.cubin = std::string(reinterpret_cast<const char*>(&header), sizeof header) + library;
  return NVRTC_SUCCESS;
}

}  // namespace
}  // namespace tailfuse::emulator

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)

nvrtcResult nvrtcVersion(int* major, int* minor) {
  *major = 13;
  *minor = 0;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCreateProgram(nvrtcProgram* program, const char* source, const char* /*name*/,
                               int headers, const char* const* texts, const char* const* names) {
  *program = new _nvrtcProgram;
  (*program)->files["source.cpp"] = source;
  for (int i = 0; i < headers; ++i) (*program)->files[names[i]] = texts[i];
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcDestroyProgram(nvrtcProgram* program) {
  delete *program;
  *program = nullptr;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcCompileProgram(nvrtcProgram program, int count, const char* const* options) {
  constexpr std::string_view kPrefix = "--gpu-architecture=sm_";
  for (int i = 0; i < count; ++i) {
    if (std::string_view(options[i]).starts_with(kPrefix))
      return tailfuse::emulator::compile(*program, std::stoi(options[i] + kPrefix.size()));
  }
  return NVRTC_ERROR_INVALID_OPTION;
}

nvrtcResult nvrtcGetProgramLogSize(nvrtcProgram program, std::size_t* size) {
  *size = program->log.size() + 1;
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetProgramLog(nvrtcProgram program, char* log) {
  std::memcpy(log, program->log.c_str(), program->log.size() + 1);
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBINSize(nvrtcProgram program, std::size_t* size) {
  *size = program->cubin.size();
  return NVRTC_SUCCESS;
}

nvrtcResult nvrtcGetCUBIN(nvrtcProgram program, char* cubin) {
  program->cubin.copy(cubin, program->cubin.size());
  return NVRTC_SUCCESS;
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
