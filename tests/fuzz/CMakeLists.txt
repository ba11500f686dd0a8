# A project of its own, for Clang. Each fuzzer links only the sources that it exercises.
cmake_minimum_required(VERSION 3.22)
project(tailfuse_fuzzers LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_UNITY_BUILD ON)
set(src ${PROJECT_SOURCE_DIR}/../../src)
include_directories(${src} ${src}/../include)
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -O1 -g1 -D_GLIBCXX_ASSERTIONS -Wall -Wextra -Werror)
add_link_options(${sanitizers})

add_executable(graph_fuzzer graph_fuzzer.cpp ${src}/base/sizes.cpp)
set_target_properties(graph_fuzzer PROPERTIES UNITY_BUILD_MODE GROUP)
foreach(folder ir reference rewrite)
  file(GLOB sources CONFIGURE_DEPENDS ${src}/${folder}/*.cpp)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${folder})
  target_sources(graph_fuzzer PRIVATE ${sources})
endforeach()
add_executable(weights_fuzzer weights_fuzzer.cpp ${src}/api/safetensors.cpp)
add_executable(system_text_fuzzer system_text_fuzzer.cpp ${src}/base/container.cpp
  ${src}/base/input_file.cpp ${src}/cuda/jit/compiler_log.cpp ${src}/cuda/jit/disk_cache.cpp
  ${src}/cuda/driver/library.cpp)
target_link_libraries(system_text_fuzzer PRIVATE ${CMAKE_DL_LIBS})
