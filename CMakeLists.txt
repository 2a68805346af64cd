cmake_minimum_required(VERSION 3.20)
set(CMAKE_OSX_DEPLOYMENT_TARGET 14.0 CACHE STRING "The oldest macOS, which has Metal 3.1")
project(kapitsa VERSION 0.1.0 LANGUAGES CXX)

option(KAPITSA_METAL "Build the Metal backend on Apple silicon" ON)
option(KAPITSA_PYTHON "Build the Python module" OFF)
option(KAPITSA_TESTS "Build the C++ tests" OFF)
option(KAPITSA_WERROR "Treat warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES AND CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

if(KAPITSA_METAL AND APPLE)
  set(CMAKE_OBJCXX_STANDARD 20)
  set(CMAKE_OBJCXX_EXTENSIONS OFF)
  set(CMAKE_OBJCXX_VISIBILITY_PRESET hidden)
  enable_language(OBJCXX)
endif()

# The exactness contract: the compiler may neither reorder sums nor fuse operations on its own.
add_compile_options(-fno-fast-math -ffp-contract=off -fno-math-errno)
add_compile_options(-Wall -Wextra -Wpedantic -Wshadow $<$<BOOL:${KAPITSA_WERROR}>:-Werror>)

add_subdirectory(csrc)
if(KAPITSA_TESTS)
  add_subdirectory(tests/cpp)
endif()
