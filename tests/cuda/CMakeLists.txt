# NVIDIA's headers come from its pip packages or from the toolkit; CMAKE_PREFIX_PATH says where.
find_path(CUDA_HEADERS nvrtc.h HINTS ENV CUDA_HOME PATHS /usr/local/cuda PATH_SUFFIXES include REQUIRED)

# One library stands in for both libcuda and libnvrtc. Its fibers would confuse a sanitizer.
file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
add_library(tailfuse_emulator SHARED ${emulator_sources})
target_compile_options(tailfuse_emulator PRIVATE ${TAILFUSE_WARNINGS} -O3 -fno-semantic-interposition)
# It compiles each kernel as it is launched. Many tests launch the same ones, and so does each run.
find_program(CCACHE ccache)
if(CCACHE)
  set(launcher "CCACHE_DIR='${CMAKE_CURRENT_BINARY_DIR}/kernels' CCACHE_MAXSIZE=500M '${CCACHE}'")
endif()
target_compile_definitions(tailfuse_emulator PRIVATE TAILFUSE_HOST_LAUNCHER="${launcher}"
  TAILFUSE_HOST_COMPILER="${CMAKE_CXX_COMPILER}" TAILFUSE_TESTS_FOLDER="${PROJECT_SOURCE_DIR}/tests")
target_include_directories(tailfuse_emulator PUBLIC
  ${PROJECT_SOURCE_DIR}/tests ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_include_directories(tailfuse_emulator SYSTEM PUBLIC ${CUDA_HEADERS})
set_target_properties(tailfuse_emulator PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(tailfuse_emulator PRIVATE ${CMAKE_DL_LIBS})
# Beside PyTorch on a real GPU, its calls to itself must not land in the real driver.
target_link_options(tailfuse_emulator PRIVATE -Wl,-Bsymbolic-functions)

if(NOT TAILFUSE_TESTS)
  return()
endif()
find_package(GTest REQUIRED)
find_path(CUTE_HEADERS cute/layout.hpp REQUIRED)
find_library(NVRTC_LIBRARY NAMES libnvrtc.so.13 libnvrtc.so.12 HINTS ${CUDA_HEADERS}/..
             PATH_SUFFIXES lib lib64 REQUIRED)
find_library(OLDEST_NVRTC_LIBRARY NAMES libnvrtc.so.12 PATHS ${TAILFUSE_OLDEST_NVRTC} NO_DEFAULT_PATH)

file(GLOB test_sources CONFIGURE_DEPENDS *.cpp)
file(GLOB support_sources CONFIGURE_DEPENDS ../support/*.cpp)
add_executable(tailfuse_cuda_tests ${test_sources} ${support_sources})
set_source_files_properties(${support_sources} PROPERTIES UNITY_GROUP support)
# One unoptimised unit builds in a quarter of the time. Tests that include device code stay apart.
list(FILTER test_sources EXCLUDE REGEX "/(cute|operands)_test.cpp$")
set_source_files_properties(${test_sources} PROPERTIES UNITY_GROUP tests)
set_target_properties(tailfuse_cuda_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
target_compile_options(tailfuse_cuda_tests PRIVATE ${TAILFUSE_WARNINGS} -O0)
target_compile_definitions(tailfuse_cuda_tests PRIVATE
  TAILFUSE_EMULATOR="$<TARGET_FILE:tailfuse_emulator>" TAILFUSE_ROOT="${PROJECT_SOURCE_DIR}")
target_include_directories(tailfuse_cuda_tests BEFORE PRIVATE emulator/include)
target_include_directories(tailfuse_cuda_tests SYSTEM PRIVATE ${CUTE_HEADERS} ${CUDA_HEADERS}/cccl)
target_link_libraries(tailfuse_cuda_tests PRIVATE tailfuse::tailfuse tailfuse_emulator GTest::gtest_main)

# A process loads one compiler, so the tests of the real NVRTC have their own.
set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  set(sharding "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index};OMP_WAIT_POLICY=passive")
  add_test(NAME cuda_emulated${shard} COMMAND tailfuse_cuda_tests --gtest_brief=1 --gtest_filter=-*Nvrtc*:OldestCompiler.*)
  add_test(NAME cuda_nvrtc${shard} COMMAND tailfuse_cuda_tests --gtest_brief=1 --gtest_filter=*Nvrtc*)
  set_tests_properties(cuda_emulated${shard} PROPERTIES ENVIRONMENT "${sharding}")
  set_tests_properties(cuda_nvrtc${shard} PROPERTIES ENVIRONMENT
    "${sharding};TAILFUSE_NVRTC=${NVRTC_LIBRARY}")
endforeach()
if(OLDEST_NVRTC_LIBRARY)
  add_test(NAME cuda_oldest_nvrtc COMMAND tailfuse_cuda_tests --gtest_brief=1 --gtest_filter=OldestCompiler.*)
  set_tests_properties(cuda_oldest_nvrtc PROPERTIES LABELS long
    ENVIRONMENT "TAILFUSE_NVRTC=${OLDEST_NVRTC_LIBRARY}")
endif()
