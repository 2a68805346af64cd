# The shipped Metal host against the stand-in, with sanitizers. It is a project of its own because
# it needs clang. The rest of the core comes ready-made from the build in CORE.
cmake_minimum_required(VERSION 3.20)
project(kapitsa_emulation LANGUAGES CXX)

include(over_core.cmake)

set(sanitizers -fsanitize=address -shared-libsan)
add_compile_options(-gline-tables-only ${sanitizers})
add_link_options(${sanitizers})
execute_process(COMMAND ${CMAKE_CXX_COMPILER} -print-file-name=libclang_rt.asan-x86_64.so
  OUTPUT_VARIABLE runtime OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(CMAKE_BUILD_RPATH ${runtime} DIRECTORY)
include_directories(emulation emulation/include)

add_library(emulation SHARED emulation/buffers.cpp emulation/commands.cpp emulation/device.cpp
  emulation/gpu.cpp emulation/libraries.cpp emulation/objects.cpp emulation/traffic.cpp)
set_source_files_properties(emulation/gpu.cpp emulation/traffic.cpp PROPERTIES
  COMPILE_OPTIONS "-O2;-mavx2;-mfma;-fno-sanitize=address")

# The runtime that GNU/Linux usually has refuses ARC. ObjFW's interface is the easiest to supply.
add_library(host OBJECT)
kapitsa_add_metal(host -fobjc-runtime=objfw -fno-objc-exceptions -fblocks)
target_link_libraries(host PUBLIC emulation ${CORE}/csrc/libkapitsa.a)

kapitsa_link_over_core(host host_test.cpp)
add_executable(metal_counts counts.cpp)
target_link_libraries(metal_counts PRIVATE host)
