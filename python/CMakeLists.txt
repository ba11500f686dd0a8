find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# The stable ABI takes effect where pyproject.toml asks for it, from Python 3.12 on.
nanobind_add_module(_core STABLE_ABI NB_SUPPRESS_WARNINGS bindings.cpp cuda_bindings.cpp size_bindings.cpp
                    wire_bindings.cpp)
target_compile_options(_core PRIVATE ${TAILFUSE_WARNINGS})
target_include_directories(_core PRIVATE ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(_core PRIVATE tailfuse::tailfuse)
# The library's functions then call each other directly, and an import need not look them up.
target_link_options(_core PRIVATE LINKER:--exclude-libs,ALL)
install(TARGETS _core LIBRARY DESTINATION tailfuse)
