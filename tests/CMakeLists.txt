# A cross build has no GoogleTest library, and builds Debian's copy of the sources.
if(CMAKE_CROSSCOMPILING)
  set(INSTALL_GTEST OFF)
  add_subdirectory(/usr/src/googletest googletest EXCLUDE_FROM_ALL)
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS */*.cpp)
list(FILTER test_sources EXCLUDE REGEX "/tests/(allocation|cuda|fuzz|math|support)/[^/]*$")
file(GLOB optimised_sources CONFIGURE_DEPENDS math/*.cpp support/*.cpp)

add_library(tailfuse_test_loops OBJECT ${optimised_sources})
target_compile_options(tailfuse_test_loops PUBLIC ${TAILFUSE_WARNINGS})
target_include_directories(tailfuse_test_loops PUBLIC . ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tailfuse_test_loops PUBLIC tailfuse::tailfuse GTest::gtest_main)
tailfuse_unite_folders(tailfuse_test_loops)

add_executable(tailfuse_tests ${test_sources})
# The rest gains nothing from optimisation, and takes three times as long to compile with it.
target_compile_options(tailfuse_tests PRIVATE -O0)
target_link_libraries(tailfuse_tests PRIVATE tailfuse_test_loops)
tailfuse_unite_folders(tailfuse_tests)

# The AVX-512 kernels' templates at their own width, in instructions that any CPU has. They take
# longer to compile than all the real sets together.
option(TAILFUSE_PORTABLE16 "Test a portable copy of the AVX-512 kernels too" ON)
if(TAILFUSE_PORTABLE16)
  tailfuse_add_kernels(tailfuse_tests portable16 16 32)
  target_compile_definitions(tailfuse_test_loops PRIVATE TAILFUSE_PORTABLE16)
endif()

# The kernels for bfloat16 have AVX-512's width, whatever runs the models of their instructions.
add_library(modelled_units OBJECT cpu/modelled/units.cpp)
target_compile_definitions(modelled_units PRIVATE
  TAILFUSE_ISA=modelled TAILFUSE_WIDTH=16 TAILFUSE_REGISTERS=32)
target_compile_options(modelled_units PRIVATE ${TAILFUSE_WARNINGS} -O1 -Wno-psabi ${TAILFUSE_LEAN_CHECKS})
target_include_directories(modelled_units PRIVATE . ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR}/include)
target_link_libraries(tailfuse_tests PRIVATE modelled_units)

add_executable(tailfuse_allocation_tests allocation/failure_test.cpp)
target_compile_options(tailfuse_allocation_tests PRIVATE ${TAILFUSE_WARNINGS} -O0)
target_include_directories(tailfuse_allocation_tests PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tailfuse_allocation_tests PRIVATE tailfuse::tailfuse GTest::gtest_main)
add_test(NAME allocation COMMAND tailfuse_allocation_tests --gtest_brief=1)
set_tests_properties(allocation PROPERTIES ENVIRONMENT OMP_WAIT_POLICY=passive)

set(shards 4)
foreach(shard RANGE 1 ${shards})
  math(EXPR index "${shard} - 1")
  add_test(NAME shard${shard} COMMAND tailfuse_tests --gtest_brief=1)
  set_tests_properties(shard${shard} PROPERTIES ENVIRONMENT
    "GTEST_TOTAL_SHARDS=${shards};GTEST_SHARD_INDEX=${index};OMP_WAIT_POLICY=passive")
endforeach()
