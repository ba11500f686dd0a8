# Each target installs what it needs: Debian packages through apt, the rest into .venv.

PYTHON ?= python3
JOBS ?= $(shell nproc)
BIN := $(CURDIR)/.venv/bin
PIP := $(BIN)/python -m pip install --quiet
# uv unpacks in parallel and compiles no bytecode. It does not read pip's settings.
UNPACK ?= $(BIN)/uv pip install --quiet --python $(BIN)/python
FUZZ_SECONDS ?= 1200
PEERS := eager,inductor,onnxruntime,openvino
export CXX
export PATH := $(BIN):$(PATH)
export CMAKE_BUILD_PARALLEL_LEVEL := $(JOBS)
# Python compiles each module when it is first imported, and must be allowed to keep the result.
unexport PYTHONDONTWRITEBYTECODE

CXX_FILES := $(shell find include src python tests bench examples -name '*.cpp' -o -name '*.h' -o -name '*.cu')
# CMake builds each folder of the library and of the tests as one unit, and those are what is linted.
TIDIED_ALONE := $(wildcard python/*.cpp bench/*.cpp src/cpu/kernels/*.cpp src/cpu/*/*/kernels.cpp \
                tests/allocation/*.cpp tests/cpu/modelled/*.cpp) \
                tests/cuda/cute_test.cpp tests/cuda/operands_test.cpp
BUILD_FILES := $(filter include/% src/% python/%,$(CXX_FILES)) $(wildcard python/tailfuse/*.py \
               python/tailfuse/*/*.py) CMakeLists.txt python/CMakeLists.txt pyproject.toml \
               cmake/embed.cmake $(wildcard gpu-results/*.json)
CONFIGURE := cmake -S . -G Ninja --log-level=WARNING -DTAILFUSE_WERROR=ON -DTAILFUSE_TESTS=ON
CLANG := CXX=clang++
CLANG_PACKAGES := clang libomp-dev libclang-rt-dev
CTEST := ctest --output-on-failure --no-tests=error -j $(JOBS) --test-dir
GPU_TOOLS := PYTHONPATH=$(CURDIR)/tests/cuda$(PYTHONPATH:%=:%)
# The workers share the cores, so idle threads must sleep.
PYTEST := OMP_WAIT_POLICY=passive pytest -n $(JOBS) --dist worksteal
# A CPU that runs the AVX-512 kernels needs no portable copy of them.
PORTABLE16 := $(if $(shell grep -sw -m1 avx512vl /proc/cpuinfo),OFF,ON)
SANITIZED_GRAPHS := 120

.PHONY: run bench bench-level1 bench-level2 bench-types bench-level3 bench-layers bench-sequences bench-networks bench-shipped bench-traffic \
        bench-training microbench choices fit-costs check test lint lint-quick format \
        test-cpp test-neon test-install test-clang test-python test-cuda test-long test-oldest-torch \
        test-threads test-spills test-sweeps test-wheel fuzz emulate emulator gpu-budget gpu-host-time \
        gpu-check rehearse-gpu-check sanitized clean
.NOTPARALLEL:

run: .venv/package.done
	$(BIN)/tailfuse bench

# The record replaces the committed one only once it is whole. Until then, this resumes it.
bench: .venv/package.done .venv/dev.done
	$(BIN)/tailfuse bench --against $(PEERS) --freeze --trials 5 --record build/headline.json \
	  --report build/headline.html
	mv build/headline.json bench/headline.json
	$(BIN)/tailfuse records report bench/headline.json -o docs/headline.svg
	$(BIN)/tailfuse bench --against $(PEERS) bench/lookalikes/*.tfg
	$(BIN)/python bench/first_call.py
	$(BIN)/python bench/scaling.py
	$(BIN)/python bench/planning.py

bench-level1: .venv/dev.done
bench-level3: .venv/networks.done
bench-level1 bench-level3: bench-%: .venv/package.done
	@test -n "$(KERNELBENCH)" || { echo "usage: make $@ KERNELBENCH=CHECKOUT"; exit 2; }
	$(BIN)/python bench/$*.py "$(KERNELBENCH)" > build/$*.md
	mv build/$*.md docs/$*.md

bench-level2: .venv/package.done .venv/dev.done
	$(BIN)/tailfuse bench all --against eager,inductor-default --gflop 10 --seconds 0.5 \
	  --record build/level2-record.json --json > build/level2.json
	$(BIN)/python bench/level2_page.py build/level2.json docs/level2.md

bench-types: .venv/package.done .venv/dev.done
	$(BIN)/tailfuse bench all --dtype bfloat16 --against eager,inductor-default,tailfuse-float32 \
	  --gflop 10 --seconds 0.3 --record build/types-record.json --json > build/types.json
	$(BIN)/python bench/types_page.py build/types.json docs/level2-bfloat16.md

bench-layers: .venv/package.done .venv/dev.done
	$(BIN)/python bench/single_layers.py > build/layers.md
	mv build/layers.md docs/layers.md

# Each network's results are kept in build/networks, so this resumes. Delete them to start again.
bench-networks: .venv/package.done .venv/networks.done
	$(BIN)/python bench/networks/run.py build/networks
	$(BIN)/python bench/networks/page.py build/networks docs/networks.md

bench-shipped: .venv/package.done .venv/networks.done
	$(BIN)/python bench/shipped.py build/shipped > build/shipped.md
	mv build/shipped.md docs/shipped.md

bench-sequences: .venv/package.done .venv/networks.done
	$(BIN)/python bench/sequences/run.py build/sequences > build/sequences.md
	mv build/sequences.md docs/sequences.md

bench-training: .venv/package.done .venv/networks.done
	$(BIN)/python bench/training/run.py > build/training.md
	mv build/training.md docs/training-speed.md

bench-traffic: .venv/package.done .venv/serving.done
	$(BIN)/python bench/traffic/run.py build/shipped > build/traffic.md
	mv build/traffic.md docs/traffic.md

# Tables of timings that are in bench/costs already are kept. ARGS=--write adopts the fit.
fit-costs: .venv/package.done .venv/dev.done build/release/build.ninja
	cmake --build build/release --target tailfuse_costs
	$(BIN)/python bench/fit_costs.py build/release/bench/tailfuse_costs $(ARGS)

microbench: build/release/build.ninja
	cmake --build build/release --target tailfuse_microbench
	build/release/bench/tailfuse_microbench

choices: build/release/build.ninja
	cmake --build build/release --target tailfuse_choices
	build/release/bench/tailfuse_choices

emulate: .venv/dev.done .venv/package.done emulator
	@test -n "$(PROBLEM)" || { echo "usage: make emulate PROBLEM=5|net.tfg|model.py [ARGS=--help]"; exit 2; }
	$(GPU_TOOLS) $(BIN)/python -m gpu_tools.emulate "$(PROBLEM)" $(ARGS)

emulator: build/release/build.ninja
	cmake --build build/release --target tailfuse_emulator

gpu-budget: .venv/dev.done .venv/counted-nvrtc.done .venv/package.done emulator
	TAILFUSE_NVRTC=$(CURDIR)/.venv/counted-nvrtc/nvidia/cu13/lib/libnvrtc.so.13 \
	  $(GPU_TOOLS) $(BIN)/python -m gpu_tools.budget $(ARGS)

gpu-host-time: .venv/dev.done .venv/package.done emulator
	$(GPU_TOOLS) $(BIN)/python -m gpu_tools.host_time

# This one installs nothing: it takes PyTorch, CMake, ninja and nanobind from where $(PYTHON) is.
gpu-check:
	$(GPU_TOOLS) $(PYTHON) -m gpu_tools.check $(ARGS)

rehearse-gpu-check: .venv/dev.done .venv/cuda.done
	$(GPU_TOOLS) $(BIN)/python -m gpu_tools.check --rehearse $(ARGS)

# With ccache and the same flags, pip's build of the library also serves build/release.
export CCACHE_BASEDIR := $(CURDIR)
export CCACHE_DIR ?= $(CURDIR)/build/ccache
check test: export SKBUILD_CMAKE_DEFINE := TAILFUSE_WERROR=ON;CMAKE_CXX_COMPILER_LAUNCHER=ccache

check: .venv/build.done
	scripts/apt-install ccache
	$(MAKE) lint-quick emulator
	cmake --build build/release --target tailfuse_tests
	TAILFUSE_GRAPHS=40 TAILFUSE_MATH_STRIDE=65521 $(CTEST) build/release -R shard
	$(PYTEST) --every=8 --quiet

# The sanitizers' build needs no PyTorch, and fills the gaps that the rest leaves on the cores.
test: .venv/build.done
	scripts/apt-install ccache libgtest-dev libbenchmark-dev locales
	scripts/overlap '$(MAKE) lint test-install test-spills test-cuda gpu-budget test-python' \
	  '$(MAKE) sanitized'
	$(MAKE) test-cpp

# mypy reads the packages that tailfuse depends on, which come with it.
lint-quick: .venv/dev.done .venv/package.done
	@clang-format --dry-run --Werror $(CXX_FILES)
	ruff format --check .
	ruff check .
	mypy
	python scripts/check_includes.py

lint: lint-quick build/release/build.ninja
	mkdir -p build/lint  # clang-tidy has neither these flags of GCC's nor an omp.h.
	sed -E 's/ -f(schedule-insns|sched-pressure|openmp)//g' build/release/compile_commands.json \
	  > build/lint/compile_commands.json
	@printf '%s\n' $$(sed -En 's/.*"file": "(.*\.cxx)".*/\1/p' build/lint/compile_commands.json) \
	  $(TIDIED_ALONE) | xargs -P $(JOBS) -n 1 clang-tidy --quiet -p build/lint
	@printf '%s\n' examples/cpp/*.cpp tests/fuzz/*.cpp \
	  | xargs -P $(JOBS) -I {} clang-tidy --quiet {} -- -std=c++20 -Iinclude -Isrc

format: .venv/dev.done
	@clang-format -i $(CXX_FILES)
	ruff format .

sanitized: .venv/build.done
	scripts/apt-install libgtest-dev
	$(CONFIGURE) -B build/sanitize -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-Og -g1' \
	  -DTAILFUSE_SANITIZE=address,undefined -DTAILFUSE_PORTABLE16=$(PORTABLE16)
	cmake --build build/sanitize

test-cpp: sanitized
	TAILFUSE_GRAPHS=$(SANITIZED_GRAPHS) $(CTEST) build/sanitize

test-neon: .venv/build.done
	scripts/apt-install g++-aarch64-linux-gnu qemu-user googletest
	$(CONFIGURE) -B build/aarch64 --toolchain cmake/aarch64.cmake -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS='-O1 -Wno-psabi'
	cmake --build build/aarch64
	TAILFUSE_GRAPHS=120 TAILFUSE_MATH_STRIDE=65521 $(CTEST) build/aarch64

test-install: build/release/build.ninja
	tests/install/check-example build/release

test-spills: build/release/build.ninja
ifeq ($(shell uname -m),x86_64)
	cmake --build build/release --target tailfuse
	objdump -dC --no-show-raw-insn build/release/libtailfuse.a | python scripts/check_spills.py
endif

test-clang: .venv/build.done
	scripts/apt-install $(CLANG_PACKAGES)
	$(CLANG) $(CONFIGURE) -B build/clang -DTAILFUSE_TESTS=OFF -DCMAKE_BUILD_TYPE=None
	$(CLANG) tests/install/check-example build/clang

test-cuda: build/release/build.ninja
	cmake --build build/release --target tailfuse_cuda_tests
	$(CTEST) build/release -R cuda -LE long

test-python: .venv/package.done .venv/dev.done emulator test-install
	scripts/apt-install locales
	$(PYTEST)

test-long: .venv/package.done .venv/serving.done test-neon test-clang test-threads test-wheel fuzz \
           test-oldest-torch rehearse-gpu-check test-sweeps
	$(MAKE) test-cpp PORTABLE16=ON SANITIZED_GRAPHS=400
	$(PYTEST) -m 'long or slow'

test-sweeps: build/release/build.ninja
	$(CONFIGURE) -B build/sweeps -DCMAKE_CXX_COMPILER_LAUNCHER=ccache
	cmake --build build/sweeps
	TAILFUSE_GRAPHS=20000 TAILFUSE_MATH_STRIDE=13 $(CTEST) build/sweeps --timeout 7200
	cmake --build build/release --target tailfuse_cuda_tests
	TAILFUSE_GPU_GRAPHS=1000 $(CTEST) build/release -R cuda --timeout 7200

# The whole suite, so that Clang's kernels are checked too. ThreadSanitizer's fixed memory map
# clashes with the address randomisation of newer kernels.
test-threads: .venv/build.done
	scripts/apt-install $(CLANG_PACKAGES) libgtest-dev
	$(CLANG) $(CONFIGURE) -B build/threads -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS='-O1 -g1' \
	  -DTAILFUSE_SANITIZE=thread
	cmake --build build/threads --target tailfuse_tests
	TAILFUSE_MATH_STRIDE=65521 setarch -R $(CTEST) build/threads -R shard

test-wheel: .venv/build.done
	scripts/apt-install git qemu-user
	PYTHON=$(PYTHON) tests/install/check-wheel

# Findings are written to build/fuzz, and the corpus there grows from run to run.
fuzz: .venv/build.done
	scripts/apt-install $(CLANG_PACKAGES)
	$(CLANG) cmake -S tests/fuzz -B build/fuzz -G Ninja
	cmake --build build/fuzz
	tests/fuzz/run build/fuzz $(FUZZ_SECONDS)

test-oldest-torch: emulator test-install
	scripts/apt-install locales
	$(PYTHON) -m venv build/oldest-torch
	build/oldest-torch/bin/pip install --quiet . 'torch==2.11.*' -r requirements/dev.txt
	PATH=$(CURDIR)/build/oldest-torch/bin:$$PATH $(PYTEST) -m 'not long' -k 'not every_peer'

clean:
	rm -rf build .venv

build/release/build.ninja: Makefile .venv/build.done .venv/cuda.done .venv/oldest-nvrtc.done
	scripts/apt-install ccache libgtest-dev libbenchmark-dev
	site=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'); \
	$(CONFIGURE) -B build/release -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DTAILFUSE_PORTABLE16=OFF \
	  -DTAILFUSE_BENCHMARKS=ON -DTAILFUSE_PYTHON=ON \
	  -DTAILFUSE_EMULATOR=ON -DCMAKE_PREFIX_PATH="$$site/nvidia/cu13;$$site/cutlass_library/source" \
	  -DTAILFUSE_OLDEST_NVRTC=$(CURDIR)/.venv/oldest-nvrtc/nvidia/cuda_nvrtc/lib \
	  -DPython_EXECUTABLE=$(BIN)/python -Dnanobind_DIR=$$($(BIN)/python -m nanobind --cmake_dir)
	touch $@

.venv/build.done: requirements/build.txt
	$(PYTHON) -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' \
	  2>/dev/null || scripts/apt-install python3-venv python3-dev
	$(PYTHON) -m venv .venv
	$(PIP) --no-compile -r $<
	touch $@

.venv/dev.done: requirements/dev.txt .venv/build.done
	$(UNPACK) -r $<
	$(BIN)/python -c 'import torch._dynamo'  # Its bytecode, also for those who write none.
	touch $@

.venv/networks.done: requirements/networks.txt .venv/dev.done
	$(PIP) -r $<
	touch $@

.venv/serving.done: requirements/serving.txt .venv/networks.done
	$(PIP) -r $<
	touch $@

.venv/cuda.done: requirements/cuda.txt .venv/build.done
	$(UNPACK) --no-deps -r $<
	touch $@

# The oldest that the docs promise. It lies apart, where only its test looks.
.venv/oldest-nvrtc.done: .venv/build.done
	$(UNPACK) --no-deps --upgrade --target .venv/oldest-nvrtc nvidia-cuda-nvrtc-cu12==12.0.76
	touch $@

# The one whose instructions gpu-budget counts, whichever PyTorch brings.
.venv/counted-nvrtc.done: .venv/build.done
	$(UNPACK) --no-deps --upgrade --target .venv/counted-nvrtc nvidia-cuda-nvrtc==13.2.86
	touch $@

.venv/package.done: .venv/build.done $(BUILD_FILES)
	$(PIP) --no-build-isolation --config-settings build-dir=build/python --editable .
	touch $@
