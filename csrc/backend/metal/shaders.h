// The files in metal/, each with its includes written out. embed_shaders.cmake defines this.
#pragma once

#include <span>

namespace kapitsa::metal {

struct Shader {
  const char* file;
  const char* source;
};

std::span<const Shader> shaders();

}  // namespace kapitsa::metal
