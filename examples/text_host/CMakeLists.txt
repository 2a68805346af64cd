# pip download --no-deps --no-binary pytorch-tokenizers pytorch-tokenizers==1.0.1
# tar -xzf pytorch_tokenizers-1.0.1.tar.gz
# cmake -S . -B build -Dkapitsa_DIR="$(kapitsa --cmake-dir)" -DTOKENIZERS="$PWD/pytorch_tokenizers-1.0.1"
# cmake --build build
cmake_minimum_required(VERSION 3.20)
project(text_host LANGUAGES C CXX)

find_package(kapitsa 0.1 CONFIG REQUIRED)
find_package(ZLIB REQUIRED)

if(NOT TOKENIZERS)
  message(FATAL_ERROR "Set TOKENIZERS to the source folder of pytorch-tokenizers.")
endif()
set(SUPPORT_REGEX_LOOKAHEAD ON CACHE BOOL "")  # the patterns of most tokenizers need it
set(TOKENIZERS_ENABLE_LOGGING OFF CACHE BOOL "")
add_subdirectory(${TOKENIZERS} tokenizers EXCLUDE_FROM_ALL)
target_compile_definitions(tokenizers PUBLIC TK_LOG_ENABLED=0)  # the option alone leaves it on

add_executable(text_host main.cpp)
target_link_libraries(text_host PRIVATE kapitsa::kapitsa tokenizers::tokenizers ZLIB::ZLIB)
