# A host that takes Kapitsa in as a subdirectory, from the folder in KAPITSA_SOURCE.
cmake_minimum_required(VERSION 3.20)
project(parent LANGUAGES CXX)

add_subdirectory(${KAPITSA_SOURCE} kapitsa)

add_executable(host host.cpp)
target_link_libraries(host PRIVATE kapitsa::kapitsa)
