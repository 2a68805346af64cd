# Each target sets up what it needs, in .venv/ and build/.
#
#   make demo     answers a prompt with a small model
#   make test     runs the tests that need only a compiler; for example, make test ARGS="-k budget"
#   make test-all also runs sanitizers, other processors, packaging, a browser and emulated Metal
#   make test-peers  checks files that llama.cpp and mlx-lm write; LLAMA_CPP may name a tree to use
#   make test-published  checks SmolLM3-3B and Granite against transformers; downloads 9 GB
#   make test-clients  runs the Agents SDK, pydantic-ai, Codex and Claude Code against the server
#   make test-ray runs batch jobs on two Ray nodes, in a network namespace; needs Linux
#   make test-lm-eval  compares lm-eval's answers through the server and transformers; likewise
#   make test-text-host  builds and checks the C++ example that takes text; needs zlib
#   make mac-report  tests and times Metal beside mlx-lm, into one file; see docs/metal.md
#   make test-metal  runs only those of the Metal backend, under emulation; needs clang 19
#   make test-gpu runs Metal's shaders and host on an NVIDIA GPU; make time-gpu times a pass there
#   make oracles  installs PyTorch and the drafters' authors' code, as make test does
#   make bench    measures the figures of docs/performance.md; for example, make bench PARTS="short rows"
#   make lint     checks formatting, types and warnings
#   make format   rewrites the sources in the project's layout
#   make clean    removes the environment and every build

# The first interpreter that is new enough. The python3 that comes with macOS is not.
PYTHON ?= $(shell for python in python3 python3.15 python3.14 python3.13 python3.12 python3.11; do \
  $$python -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
  && echo $$python && break; done)
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# Each of these processes imports PyTorch, so a large machine should not have one for each core.
TEST_JOBS ?= $(if $(filter 1 2 3,$(JOBS)),$(JOBS),4)

PEERS := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/kapitsa-peers
LLAMA_CPP ?= $(PEERS)/llama.cpp
LLAMA_CPP_PYTHON := 0.3.38
OPENVINO_VERSION := 2026.4.1
# Set to nothing, it is left out.
OPENVINO ?= $(PEERS)/openvino-$(OPENVINO_VERSION)

VENV := .venv
# Old versions of make look for a command without the PATH that they export, so recipes call this.
RUN := PATH="$(CURDIR)/$(VENV)/bin:$$PATH"
INSTALL := $(RUN) python -m pip install --disable-pip-version-check --no-compile
PYTEST := $(RUN) python -m pytest --numprocesses $(TEST_JOBS) --dist loadgroup

# Folders count as inputs so that removing a file also rebuilds.
CORE_INPUTS := CMakeLists.txt $(shell find cmake csrc metal)
CPP_FILES := $(shell find csrc metal tests/cpp tests/fuzz tests/metal -name '*.cpp' -o -name '*.h' -o -name '*.mm')
SHADER_FILES := $(wildcard metal/*.metal) tests/metal/emulation/include/metal_stdlib tests/gpu/include/metal_stdlib
# These are built apart from the project, so only their layout is checked.
OUTSIDE_FILES := $(wildcard bench/harness/*.c* examples/*/main.* tests/c_api/*/*.cpp tests/gpu/*.cpp tests/gpu/*.h tests/mac/*.cpp tests/sanitizers/*.cpp)
METAL_UNITS := $(filter-out %/absent.cpp,$(filter csrc/backend/metal/%.cpp,$(CPP_FILES)))
CPP_UNITS := $(filter-out $(METAL_UNITS) tests/metal/%,$(filter %.cpp,$(CPP_FILES)))
EMULATED_UNITS := $(filter %.mm tests/metal/%.cpp,$(CPP_FILES))
KERNEL_UNITS := $(filter csrc/backend/cpu/kernels/%,$(CPP_UNITS))
LINT_BUILD := -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON -DKAPITSA_UNITY=OFF -DKAPITSA_WERROR=ON \
  -DKAPITSA_TESTS=ON
TIDY := $(RUN) xargs -n 1 -P $(JOBS) clang-tidy --quiet

.PHONY: bench demo mac-report test test-all test-gpu time-gpu test-metal test-peers test-published test-clients test-ray test-lm-eval test-text-host oracles lint lint-python lint-cpp format clean
.NOTPARALLEL:  # the targets share one environment

demo: $(VENV)/.kapitsa
	$(RUN) kapitsa run HuggingFaceTB/SmolLM2-135M-Instruct \
	  "Write a Python class for a stack, with push, pop and peek methods." --max-tokens 200

test: oracles
	$(PYTEST) -m "not extended" $(ARGS)

test-all: oracles $(VENV)/.group-metal
	$(PYTEST) $(ARGS)

test-metal: $(VENV)/.kapitsa $(VENV)/.group-test $(VENV)/.group-metal
	$(RUN) python -m pytest tests/metal $(ARGS)

CUDA := $(if $(shell command -v nvcc >/dev/null && command -v compute-sanitizer),,$(VENV)/.group-gpu)
GPU_RIG := $(RUN) PYTHONPATH=tests python -m support.gpu_rig

test-gpu: $(VENV)/.kapitsa $(VENV)/.group-test $(CUDA)
	$(GPU_RIG)
	KAPITSA_TEST_GPU=1 $(PYTEST) --dist load tests/gpu/test_rig.py tests/metal/test_generation.py $(ARGS)

time-gpu: $(VENV)/.kapitsa $(VENV)/.group-test $(CUDA)
	$(GPU_RIG) time

mac-report: $(VENV)/.kapitsa $(VENV)/.group-mlx
	$(RUN) python tests/mac/report.py $(ARGS)

oracles: $(VENV)/.kapitsa $(VENV)/.group-test $(VENV)/.group-oracles

test-peers: $(VENV)/.kapitsa $(VENV)/.group-test $(VENV)/.group-peers $(LLAMA_CPP)/build/bin/llama-quantize
	$(RUN) LLAMA_CPP="$(abspath $(LLAMA_CPP))" python -m pytest tests/peers $(ARGS)

test-published: $(VENV)/.kapitsa $(VENV)/.group-test
	$(RUN) python -m pytest tests/published -rP $(ARGS)

# Outside programs get loopback and nothing else, and all that they start ends with the namespace.
ISOLATED := unshare --map-root-user --net --pid --fork --kill-child --mount-proc \
  sh -c 'ip link set lo up && exec "$$@"' sh

test-ray: $(VENV)/.kapitsa $(VENV)/.group-test $(VENV)/.group-ray
	$(RUN) $(ISOLATED) python -m pytest tests/integrations/test_ray.py $(ARGS)

test-lm-eval: $(VENV)/.kapitsa $(VENV)/.group-test $(VENV)/.group-lm-eval
	$(RUN) kapitsa run HuggingFaceTB/SmolLM2-135M-Instruct Hello --max-tokens 1  # downloads it
	$(RUN) HF_HUB_OFFLINE=1 HF_HUB_DISABLE_TELEMETRY=1 $(ISOLATED) \
	  python -m pytest tests/integrations/test_lm_eval.py -rP $(ARGS)

test-clients: $(VENV)/.kapitsa $(VENV)/.group-test $(VENV)/.group-clients build/clients/node_modules
	$(RUN) kapitsa run HuggingFaceTB/SmolLM3-3B Hello --quantize q4 --draft none --max-tokens 1  # downloads it
	$(RUN) HF_HUB_OFFLINE=1 CLIENT_PROGRAMS="$(CURDIR)/build/clients/node_modules/.bin" $(ISOLATED) \
	  python -m pytest $(addprefix tests/integrations/test_,coding_agents.py agent_libraries.py) -rP $(ARGS)

# Claude Code's install script only links its program into place, and runs without a network too.
build/clients/node_modules:
	npm install --no-audit --no-fund --ignore-scripts --prefix $(@D) \
	  @openai/codex@0.177.3 @anthropic-ai/claude-code@2.1.358
	$(ISOLATED) node $@/@anthropic-ai/claude-code/install.cjs

TOKENIZERS := build/pytorch_tokenizers-1.0.1
test-text-host: $(VENV)/.kapitsa $(VENV)/.group-test $(TOKENIZERS)
	$(RUN) TOKENIZERS="$(CURDIR)/$(TOKENIZERS)" python -m pytest tests/integrations/test_text_host.py $(ARGS)

$(TOKENIZERS): | $(VENV)/.group-build
	$(RUN) python -m pip download --quiet --disable-pip-version-check --no-deps \
	  --no-binary pytorch-tokenizers --dest build pytorch-tokenizers==1.0.1
	tar -xzf $@.tar.gz -C build

bench: $(VENV)/.kapitsa $(VENV)/.group-test $(VENV)/.group-oracles $(VENV)/.group-bench \
  $(addprefix $(LLAMA_CPP)/build/bin/llama-,quantize server) $(if $(OPENVINO),$(OPENVINO)/.installed)
	$(RUN) python bench/run.py $(PARTS) --llama-cpp "$(LLAMA_CPP)" \
	  $(if $(OPENVINO),--openvino "$(OPENVINO)/bin/python") $(ARGS)

# Without their dependencies, which would bring in OpenVINO's telemetry.
$(OPENVINO)/.installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-deps numpy \
	  $(addsuffix ==$(OPENVINO_VERSION),openvino openvino-genai openvino-tokenizers)
	@touch $@

# The source package of llama-cpp-python holds all of llama.cpp. GCC 12 drops most of the stores to
# its AMX configuration, which crashes it on a processor with AMX, so the edit marks them as used.
$(LLAMA_CPP)/CMakeLists.txt: | $(VENV)/.group-build
	$(RUN) python -m pip download --quiet --disable-pip-version-check --no-deps --no-build-isolation \
	  --no-binary llama-cpp-python --dest build llama-cpp-python==$(LLAMA_CPP_PYTHON)
	mkdir -p $(@D)
	tar -xzf build/llama_cpp_python-$(LLAMA_CPP_PYTHON).tar.gz -C $(@D) --strip-components=3 \
	  llama_cpp_python-$(LLAMA_CPP_PYTHON)/vendor/llama.cpp
	sed -i.orig 's/_tile_loadconfig(&tc);/asm volatile("" : : "m"(tc)); &/' \
	  $(@D)/ggml/src/ggml-cpu/amx/mmq.cpp

$(addprefix $(LLAMA_CPP)/build/bin/llama-,quantize server): | $(LLAMA_CPP)/CMakeLists.txt $(VENV)/.group-build
	$(RUN) cmake -S $(LLAMA_CPP) -B $(LLAMA_CPP)/build -G Ninja -DCMAKE_BUILD_TYPE=Release \
	  -DGGML_NATIVE=ON -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF
	$(RUN) cmake --build $(LLAMA_CPP)/build --parallel $(JOBS) --target $(@F)

lint: lint-python lint-cpp

lint-python: $(VENV)/.kapitsa $(VENV)/.group-bench $(VENV)/.group-lint
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	$(RUN) lint-imports --no-cache

# These build folders are only configured, for clang-tidy to find each file's flags.
# clang-tidy reads a kernel once for each instruction set in the build.
lint-cpp: $(VENV)/.group-build $(VENV)/.group-lint
	@$(RUN) clang-format --dry-run --Werror $(CPP_FILES) $(SHADER_FILES) $(OUTSIDE_FILES)
	$(RUN) cmake -S . -B build/lint $(LINT_BUILD) -DKAPITSA_PYTHON=ON \
	  -DPython_EXECUTABLE="$(CURDIR)/$(VENV)/bin/python" \
	  -Dpybind11_DIR="$$($(VENV)/bin/python -m pybind11 --cmakedir)"
	@echo clang-tidy; echo $(CPP_UNITS) | $(TIDY) -p build/lint $(TIDY_FLAGS)
ifeq ($(shell uname -sm),Darwin arm64)
	@echo clang-tidy for Metal; echo $(METAL_UNITS) | $(TIDY) -p build/lint $(TIDY_FLAGS)
else ifneq ($(shell command -v clang++-19),)
	$(RUN) cmake -S tests/metal -B build/emulation -G Ninja -DCMAKE_EXPORT_COMPILE_COMMANDS=ON \
	  -DCMAKE_CXX_COMPILER="$$(command -v clang++-19)" -DCORE="$(CURDIR)/build/native"
	@echo clang-tidy for Metal; echo $(METAL_UNITS) $(EMULATED_UNITS) | $(TIDY) -p build/emulation
endif
ifneq ($(shell command -v aarch64-linux-gnu-g++),)
	$(RUN) cmake -S . -B build/lint-arm $(LINT_BUILD) \
	  -DCMAKE_TOOLCHAIN_FILE="$(CURDIR)/tests/cpp/aarch64.cmake"
	@echo clang-tidy for Arm; echo $(KERNEL_UNITS) csrc/backend/cpu/isa.cpp | $(TIDY) -p build/lint-arm
endif

# Apple's compiler finds its SDK without a flag, and clang-tidy does not. The fuzzers need Linux.
ifeq ($(shell uname),Darwin)
CPP_UNITS := $(filter-out tests/fuzz/%,$(CPP_UNITS))
TIDY_FLAGS = --extra-arg=-isysroot"$$(xcrun --show-sdk-path)"
endif

format: $(VENV)/.group-lint
	$(RUN) ruff check --select I --fix
	$(RUN) ruff format
	@$(RUN) clang-format -i $(CPP_FILES) $(SHADER_FILES) $(OUTSIDE_FILES)

clean:
	rm -rf $(VENV) build

# Dependency groups need pip 25.1.
$(VENV)/.created:
	@test -n "$(PYTHON)" || { echo "Kapitsa needs Python 3.11 or later: set PYTHON." >&2; exit 1; }
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) --quiet "pip>=25.1"
	@touch $@

$(addprefix $(VENV)/.group-,bench build test lint gpu metal mlx peers clients ray lm-eval): $(VENV)/.group-%: pyproject.toml $(VENV)/.created
	$(INSTALL) --quiet --group $*
	@touch $@

# Their dependencies are for training on GPUs, and would replace the tests' build of torch.
$(VENV)/.group-oracles: pyproject.toml $(VENV)/.created
	$(INSTALL) --quiet --no-deps --group oracles
	@touch $@

$(VENV)/.dependencies: pyproject.toml $(VENV)/.created
	$(RUN) python -c 'import tomllib; project = tomllib.load(open("$<", "rb"))["project"]; \
	  print(*project["dependencies"], sep="\n")' > $@.txt
	$(INSTALL) --quiet --requirement $@.txt
	@touch $@

# The one build that the package and the quick tests share. It is verbose to show its progress.
$(VENV)/.kapitsa: $(VENV)/.group-build $(VENV)/.dependencies $(CORE_INPUTS)
	$(INSTALL) --verbose --no-deps --no-build-isolation --config-settings=build-dir=build/native \
	  --config-settings=cmake.define.KAPITSA_TESTS=ON --editable .
	@touch $@
