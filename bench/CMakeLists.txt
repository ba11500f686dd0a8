find_package(benchmark REQUIRED)

add_executable(tailfuse_microbench microbench.cpp)
target_compile_options(tailfuse_microbench PRIVATE ${TAILFUSE_WARNINGS})
target_include_directories(tailfuse_microbench PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(tailfuse_microbench PRIVATE tailfuse::tailfuse benchmark::benchmark_main)
