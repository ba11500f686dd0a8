find_package(benchmark REQUIRED)

foreach(name microbench choices costs)
  add_executable(tailfuse_${name} ${name}.cpp)
  target_compile_options(tailfuse_${name} PRIVATE ${TAILFUSE_WARNINGS})
  target_include_directories(tailfuse_${name} PRIVATE ${PROJECT_SOURCE_DIR}/src)
  target_link_libraries(tailfuse_${name} PRIVATE tailfuse::tailfuse)
endforeach()
target_link_libraries(tailfuse_microbench PRIVATE benchmark::benchmark_main)
