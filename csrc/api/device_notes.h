// What has been found out about this machine's GPU: the self-test's verdicts, and where each model
// runs faster.
#pragma once

#include <optional>
#include <string>

namespace kapitsa::api {

// Notes hold until the GPU, the shaders or the system changes. Any thread or process may use them.
class DeviceNotes {
 public:
  // Without a file, or if it cannot be written, notes last as long as the process.
  DeviceNotes(std::string file, const std::string& gpu_name);

  const std::string& file() const { return file_; }
  std::optional<std::string> find(const std::string& key) const;

  // Neither may have a tab or a line break. Gives the value that stands, which is an earlier one
  // unless `replace` is set.
  std::string write(const std::string& key, const std::string& value, bool replace) const;

 private:
  std::string file_;
  std::string conditions_;
};

}  // namespace kapitsa::api
