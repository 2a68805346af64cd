// What has been found out about this machine's GPU: the self-test's verdicts, and where each model
// runs faster.
#pragma once

#include <optional>
#include <string>

namespace kapitsa::api {

// Notes hold until the GPU, the shaders, the system or the release changes. Any thread or process
// may use them.
class DeviceNotes {
 public:
  // Without a folder, or if it cannot be written, notes last as long as the process.
  DeviceNotes(const std::string& folder, const std::string& gpu_name);

  const std::string& file() const { return file_; }  // empty without a folder
  std::optional<std::string> find(const std::string& key) const;
  bool only_in_this_process(const std::string& key) const;

  // Neither may have a tab or a line break. Gives the value that stands, which is an earlier one
  // unless `replace` is set.
  std::string write(const std::string& key, const std::string& value, bool replace) const;

 private:
  std::string file_;
  std::string conditions_;
};

}  // namespace kapitsa::api
