# cmake -DROOT=<the repository> -DOUTPUT=<a .cpp file> -P embed_shaders.cmake
#
# With -DFOLDER=<a folder>, each source that the host may compile is also written there, for other
# compilers. A variant's file has its name too, as in product.q4.metal.
#
# Metal compiles from a string at run time, where it cannot follow a local include.
cmake_minimum_required(VERSION 3.20)

function(flatten path result)
  file(READ ${path} text)
  set(included "")
  while(text MATCHES "#include \"([^\"]+)\"\n")
    set(name ${CMAKE_MATCH_1})
    set(line "${CMAKE_MATCH_0}")
    set(header "")
    if(NOT name IN_LIST included)
      list(APPEND included ${name})
      foreach(folder ${ROOT} ${ROOT}/csrc ${ROOT}/csrc/include)
        if(EXISTS ${folder}/${name})
          file(READ ${folder}/${name} header)
        endif()
      endforeach()
      if(header STREQUAL "")
        message(FATAL_ERROR "${path} includes ${name}, which does not exist")
      endif()
    endif()
    string(FIND "${text}" "${line}" start)
    string(LENGTH "${line}" length)
    math(EXPR end "${start} + ${length}")
    string(SUBSTRING "${text}" 0 ${start} before)
    string(SUBSTRING "${text}" ${end} -1 after)
    set(text "${before}${header}${after}")
  endwhile()
  string(REPLACE "#pragma once\n" "" text "${text}")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

file(GLOB paths ${ROOT}/metal/*.metal)
set(texts "")
set(entries "")
foreach(path ${paths})
  get_filename_component(stem ${path} NAME_WE)
  flatten(${path} text)
  set(text "// ${stem}.metal\n${text}")
  string(APPEND texts "constexpr char k_${stem}[] = R\"shader(${text})shader\";\n")

  # A line that starts with a macro makes kernels. All but KERNEL make variants.
  string(REGEX MATCHALL "\n[A-Z_]+\\([a-z0-9_]+,[^\n;/]*\\)" lines "${text}")
  foreach(line IN LISTS lines)
    string(REGEX MATCH "([A-Z_]+)\\(([a-z0-9_]+).*" only "${line}")
    set(kernels ${CMAKE_MATCH_2})
    set(unit ${stem}.${CMAKE_MATCH_2})
    if(CMAKE_MATCH_1 STREQUAL "KERNEL")
      set(only "")
      set(unit ${stem})
    elseif(CMAKE_MATCH_1 STREQUAL "PRODUCTS")
      set(kernels product_${kernels}_8 product_${kernels}_16 product_${kernels}_32)
    endif()
    foreach(kernel IN LISTS kernels)
      string(APPEND entries "{\"${kernel}\", \"${stem}.metal\", k_${stem}, \"${only}\"},\n")
    endforeach()
    if(DEFINED FOLDER)
      file(WRITE ${FOLDER}/${unit}.metal "#define ONLY ${only}\n${text}")
    endif()
  endforeach()
endforeach()
string(SHA256 digest "${texts}")

file(WRITE ${OUTPUT} "// Made by embed_shaders.cmake.
#include \"backend/metal/shaders.h\"

#include \"backend/metal/metal_backend.h\"

namespace kapitsa::metal {

${texts}
constexpr Shader kShaders[] = {
${entries}};

std::span<const Shader> shaders() { return kShaders; }
std::string shader_digest() { return \"${digest}\"; }

}  // namespace kapitsa::metal
")
