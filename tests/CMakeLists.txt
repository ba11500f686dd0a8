# A cross build has no GoogleTest library, and builds Debian's copy of the sources.
if(CMAKE_CROSSCOMPILING)
  set(INSTALL_GTEST OFF)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS */*.cpp)
list(FILTER test_sources EXCLUDE REGEX "/tests/cuda/[^/]*$")
add_executable(tailfuse_tests ${test_sources})
# Test code gains nothing from optimisation, and takes three times as long to compile with it.
set(unoptimised ${test_sources})
list(FILTER unoptimised EXCLUDE REGEX "/(support|math)/")
set_source_files_properties(${unoptimised} PROPERTIES COMPILE_OPTIONS -O0)
target_compile_options(tailfuse_tests PRIVATE ${TAILFUSE_WARNINGS})
target_include_directories(tailfuse_tests PRIVATE . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tailfuse_tests PRIVATE tailfuse::tailfuse GTest::gtest_main)

# The AVX-512 kernels' templates at their own width, in instructions that any CPU has.
tailfuse_add_kernels(tailfuse_tests portable16 16 32)

set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME shard${shard} COMMAND tailfuse_tests --gtest_brief=1)
  set_tests_properties(shard${shard} PROPERTIES ENVIRONMENT
    "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index};OMP_WAIT_POLICY=passive")
endforeach()
