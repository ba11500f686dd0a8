cmake_minimum_required(VERSION 3.22)
project(tailfuse VERSION 0.1.0 LANGUAGES CXX)

option(TAILFUSE_PYTHON "Build the Python extension" OFF)
option(TAILFUSE_TESTS "Build the tests (needs GoogleTest)" OFF)
option(TAILFUSE_EMULATOR "Build the GPU emulator, and any tests on it (needs CUDA's headers)" OFF)
option(TAILFUSE_BENCHMARKS "Build the micro-benchmarks (needs Google Benchmark)" OFF)
option(TAILFUSE_WERROR "Treat warnings as errors" OFF)
set(TAILFUSE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

set(TAILFUSE_WARNINGS -Wall -Wextra -Wshadow $<$<BOOL:${TAILFUSE_WERROR}>:-Werror>)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # GCC 12 reports designated initialisers with strings as "maybe uninitialized", and takes the
  # sources in a unity build for headers.
  list(APPEND TAILFUSE_WARNINGS -Wno-maybe-uninitialized -Wno-subobject-linkage)
endif()
if(TAILFUSE_SANITIZE)
  add_compile_options(-fsanitize=${TAILFUSE_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer -D_GLIBCXX_ASSERTIONS)
  add_link_options(-fsanitize=${TAILFUSE_SANITIZE})
  # The checks keep Clang from vectorising a loop that is marked `omp simd`.
  add_compile_options($<$<CXX_COMPILER_ID:Clang>:-Wno-pass-failed>)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND TAILFUSE_SANITIZE MATCHES address)
  # On unrolled code these make the build ten times as long. ASan still checks every access.
  set(TAILFUSE_LEAN_CHECKS -fno-sanitize-address-use-after-scope
                           -fno-sanitize=null,alignment,object-size,pointer-overflow,vptr)
endif()
if(TAILFUSE_SANITIZE MATCHES thread)
  add_compile_definitions(TAILFUSE_PLAIN_THREADS)
endif()

find_package(OpenMP REQUIRED)
find_package(Threads REQUIRED)

# Small files spend most of their build and lint in the same standard headers, so each folder, to
# the third level, is compiled as one unit. Names in anonymous namespaces must differ within that.
function(tailfuse_unite_folders target)
  get_target_property(files ${target} SOURCES)
  list(FILTER files INCLUDE REGEX "^/.*[.]cpp$")
  foreach(file IN LISTS files)
    cmake_path(GET file PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(REGEX MATCH "^[^/]+(/[^/]+)?(/[^/]+)?" folder ${folder})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${file} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
endfunction()

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
file(GLOB_RECURSE TAILFUSE_KERNELS CONFIGURE_DEPENDS src/cpu/kernels.cpp)
list(REMOVE_ITEM sources ${TAILFUSE_KERNELS})
# The device code travels inside the library, for NVRTC to compile at run time.
file(GLOB_RECURSE embedded CONFIGURE_DEPENDS src/cuda/* src/math/* gpu-results/*.json)
add_custom_command(OUTPUT embedded.cpp DEPENDS cmake/embed.cmake ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR} -DOUTPUT=embedded.cpp
          -P ${PROJECT_SOURCE_DIR}/cmake/embed.cmake)
add_library(tailfuse STATIC ${sources} embedded.cpp)
add_library(tailfuse::tailfuse ALIAS tailfuse)
tailfuse_unite_folders(tailfuse)
target_compile_features(tailfuse PUBLIC cxx_std_20)
target_compile_options(tailfuse PRIVATE ${TAILFUSE_WARNINGS} -fno-semantic-interposition)
target_include_directories(tailfuse
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>
  PRIVATE src)
target_link_libraries(tailfuse PRIVATE OpenMP::OpenMP_CXX Threads::Threads ${CMAKE_DL_LIBS})

# Adds to `target` a copy of the micro-kernels in namespace `isa`, for vectors of `width` floats and
# a CPU with `registers` of them. Further arguments are compiler flags.
function(tailfuse_add_kernels target isa width registers)
  add_library(kernels_${isa} OBJECT ${TAILFUSE_KERNELS})
  target_include_directories(kernels_${isa} PRIVATE
    ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
  target_compile_definitions(kernels_${isa} PRIVATE
    TAILFUSE_ISA=${isa} TAILFUSE_WIDTH=${width} TAILFUSE_REGISTERS=${registers})
  if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND NOT TAILFUSE_SANITIZE)
    # Interleaves the formulas of a cell's vectors, which GCC does not do for x86 by default.
    target_compile_options(kernels_${isa} PRIVATE -fschedule-insns -fsched-pressure)
  endif()
  # Always optimised: otherwise inline functions of the standard library would be emitted here,
  # with this instruction set, for the whole program to use.
  target_compile_options(kernels_${isa} PRIVATE
    ${TAILFUSE_WARNINGS} ${TAILFUSE_LEAN_CHECKS} -O2 -ffp-contract=fast -fno-math-errno -Wno-psabi ${ARGN}
    -falign-loops=64)  # Worth 2% of the micro-kernel's speed on Zen 3.
  target_sources(${target} PRIVATE $<TARGET_OBJECTS:kernels_${isa}>)
endfunction()

tailfuse_add_kernels(tailfuse baseline 4 16)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  tailfuse_add_kernels(tailfuse avx2 8 16 -mavx2 -mfma -mf16c)
  tailfuse_add_kernels(tailfuse avx512 16 32 -mavx512f -mavx512dq -mavx512vl -mfma -mf16c)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  tailfuse_add_kernels(tailfuse neon 4 32)
endif()

if(TAILFUSE_PYTHON)
  add_subdirectory(python)
endif()
if(TAILFUSE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TAILFUSE_EMULATOR)
  add_subdirectory(tests/cuda)
endif()
if(TAILFUSE_BENCHMARKS)
  add_subdirectory(bench)
endif()

if(NOT SKBUILD)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME library)
  include(CMakePackageConfigHelpers)
  include(GNUInstallDirs)
  set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tailfuse)
  write_basic_package_version_file(tailfuse-config-version.cmake COMPATIBILITY AnyNewerVersion)
  install(TARGETS tailfuse EXPORT tailfuse-targets)
  install(DIRECTORY include/ DESTINATION include)
  install(EXPORT tailfuse-targets NAMESPACE tailfuse:: DESTINATION ${package_dir})
  install(FILES cmake/tailfuse-config.cmake ${PROJECT_BINARY_DIR}/tailfuse-config-version.cmake
          DESTINATION ${package_dir})
endif()
