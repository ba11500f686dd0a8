# Writes the definitions of src/cuda/jit/embedded.h. Run with -DROOT=<source tree> -DOUTPUT=<file> -P.
cmake_minimum_required(VERSION 3.22)

file(GLOB headers RELATIVE ${ROOT}/src ${ROOT}/src/cuda/kernels/*.h ${ROOT}/src/math/*.h)
set(table "")
foreach(name IN LISTS headers)
  file(READ ${ROOT}/src/${name} text)
  string(APPEND table "{\"${name}\", R\"embedded(${text})embedded\"},\n")
endforeach()

file(GLOB_RECURSE hashed RELATIVE ${ROOT}/src ${ROOT}/src/cuda/*.h ${ROOT}/src/cuda/*.cpp
     ${ROOT}/src/math/*.h)
set(digests "")
foreach(name IN LISTS hashed)
  file(SHA256 ${ROOT}/src/${name} digest)
  string(APPEND digests "${digest}  ${name}\n")
endforeach()
string(SHA256 hash "${digests}")

file(GLOB records ${ROOT}/gpu-results/*.json)
set(passes "")
foreach(path IN LISTS records)
  file(READ ${path} record)
  foreach(field format_version source_hash passed emulated architecture)
    string(JSON ${field} GET "${record}" ${field})
  endforeach()
  if(format_version EQUAL 2 AND source_hash STREQUAL hash AND passed AND NOT emulated)
    string(APPEND passes " || architecture == \"${architecture}\"")
  endif()
endforeach()

file(WRITE ${OUTPUT} "#include \"cuda/jit/embedded.h\"

namespace tailfuse::cuda {

static constexpr EmbeddedHeader kHeaders[] = {
${table}};

std::span<const EmbeddedHeader> embedded_headers() { return kHeaders; }
std::string_view source_hash() { return \"${hash}\"; }
bool has_recorded_pass([[maybe_unused]] std::string_view architecture) { return false${passes}; }

}  // namespace tailfuse::cuda
")
