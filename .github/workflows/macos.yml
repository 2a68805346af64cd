# What Linux cannot show: that Apple's compilers accept the shaders and the host.
#
# A hosted runner's GPU is virtual, and may lack what the kernels need. So a model must load and answer
# whatever that GPU does, the tests must pass on the CPU, and their result on the GPU is only
# reported. Its speed means nothing.
name: macOS

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"

      - name: Compile the source that ships with Apple's compiler
        run: |
          cmake -DROOT="$PWD" -DOUTPUT="$RUNNER_TEMP/shaders.cpp" -DFOLDER="$RUNNER_TEMP/shaders" \
            -P csrc/backend/metal/embed_shaders.cmake
          for shader in "$RUNNER_TEMP"/shaders/*.metal; do
            xcrun -sdk macosx metal -std=metal3.1 -mmacosx-version-min=14.0 -fno-fast-math \
              -Wall "$shader" -o "$RUNNER_TEMP/shader.metallib"
          done

      - name: Build the host and the tests
        run: |
          cmake -S . -B build/metal -DKAPITSA_TESTS=ON -DKAPITSA_REQUIRE_METAL=ON
          cmake --build build/metal --parallel 3 --target kapitsa_tests

      - name: Answer on the GPU, or refuse it and answer on the CPU
        env:
          CMAKE_ARGS: -DKAPITSA_REQUIRE_METAL=ON
        run: |
          python -m venv "$RUNNER_TEMP/user"
          "$RUNNER_TEMP/user/bin/pip" install .
          "$RUNNER_TEMP/user/bin/kapitsa" run tests/samples/version-1.kap Hello --max-tokens 4

      - name: Test without Metal
        env:
          CHROMIUM: /Applications/Google Chrome.app/Contents/MacOS/Google Chrome
          CMAKE_ARGS: -DKAPITSA_METAL=OFF
        run: make test-all ARGS="--ignore tests/metal"

      - name: Test on the runner's GPU
        continue-on-error: true
        timeout-minutes: 20
        env:
          CMAKE_ARGS: -DKAPITSA_REQUIRE_METAL=ON
          MTL_DEBUG_LAYER: "1"
          MTL_SHADER_VALIDATION: "1"
        run: |
          build/metal/tests/cpp/kapitsa_tests
          rm -r build/native .venv/.kapitsa
          make test-metal
