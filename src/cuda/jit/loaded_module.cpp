#include "cuda/jit/loaded_module.h"

#include <cstdio>
#include <map>
#include <mutex>

#include "base/parallel.h"
#include "cuda/jit/compiler.h"
#include "cuda/jit/embedded.h"

namespace tailfuse::cuda {

LoadedModule::LoadedModule(const Module& module, const Binary& binary) {
  const Driver& calls = driver();
  Handle handle = nullptr;
  try {
    calls.load_module(&handle, binary.cubin.data());
  } catch (const OutOfMemory&) {
    throw;
  } catch (const Error& error) {
    int version = 0;
    calls.version(&version);
    fail(error.what(), "; the kernel is from ", compiler_name(), ", and the driver is for CUDA ",
         version / 1000, ".", version % 1000 / 10);
  }
  for (const Launch& launch : module.launches) {
    Handle& function = functions_.emplace_back();
    calls.get_function(&function, handle, launch.entry.c_str());
    calls.configure_function(function, kFunctionMostDynamicSharedBytes, launch.shared_bytes);
    int registers = 0;
    calls.function_attribute(&registers, kFunctionRegisters, function);
    require(registers >= launch.least_registers, compiler_name(), " gave ", launch.entry, " ",
            registers, " registers, but its warps trade ", launch.least_registers);
  }
}

std::vector<LoadedModule*> LoadedModule::get(const Context& context,
                                             const std::vector<const Module*>& modules) {
  static std::mutex mutex;
  static std::map<std::pair<unsigned long long, std::string>, std::unique_ptr<LoadedModule>> all;
  const Target target = context.target();
  const unsigned long long id = context.id();
  const std::scoped_lock lock(mutex);

  std::vector<const Module*> missing;
  for (const Module* module : modules) {
    const auto is_same = [&](const Module* other) { return other->source == module->source; };
    if (!all.contains({id, module->source}) && std::ranges::none_of(missing, is_same))
      missing.push_back(module);
  }
  std::vector<Binary> binaries(missing.size());
  parallel_for(length(missing), thread_count(0),
               [&](Index i, int) { binaries[i] = compile_module(missing[i]->source, target); });
  for (int i = 0; i < length(missing); ++i) {
    auto loaded = std::make_unique<LoadedModule>(*missing[i], binaries[i]);
    loaded->trusted = has_recorded_pass(target.architecture());
    all[{id, missing[i]->source}] = std::move(loaded);
  }

  std::vector<LoadedModule*> result;
  result.reserve(modules.size());
  for (const Module* module : modules) result.push_back(all.at({id, module->source}).get());
  return result;
}

void LoadedModule::launch(int number, const Launch& launch, Arguments arguments,
                          Handle stream) const {
  const bool traced = traces && !is_capturing(stream);
  if (traced)
    std::fputs(
        concat("launch ", launch.entry, ": ", launch.blocks, " x ", launch.threads, " threads\n")
            .c_str(),
        stderr);
  void* parameter = &arguments;
  driver().launch(functions_[number], static_cast<unsigned>(launch.blocks), 1, 1, launch.threads, 1,
                  1, launch.shared_bytes, stream, &parameter, nullptr);
  if (traced) driver().synchronize(stream);
}

}  // namespace tailfuse::cuda
