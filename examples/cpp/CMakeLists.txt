cmake_minimum_required(VERSION 3.22)
project(example LANGUAGES CXX)

find_package(tailfuse REQUIRED)
add_executable(example main.cpp)
target_link_libraries(example PRIVATE tailfuse::tailfuse)
add_executable(network network.cpp)
target_link_libraries(network PRIVATE tailfuse::tailfuse)
