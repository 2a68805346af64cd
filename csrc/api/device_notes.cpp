#include "api/device_notes.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>

#include "backend/metal/metal_backend.h"

namespace kapitsa::api {
namespace {

using NotesByKey = std::map<std::string, std::string>;

// The notes of one file, with other threads and processes kept away. The file's first line is the
// conditions, and each other line a key, a tab and a value.
class OpenNotes {
 public:
  OpenNotes(const std::string& file, const std::string& conditions)
      : lock_(mutex()),
        unwritten_(all_unwritten()[file]),
        notes_(unwritten_),
        folder_(::open(std::filesystem::path(file).parent_path().c_str(), O_RDONLY | O_CLOEXEC)) {
    if (folder_ >= 0) ::flock(folder_, LOCK_EX);
    std::ifstream in(file);
    std::string line;
    if (!std::getline(in, line) || line != conditions) return;
    while (std::getline(in, line) && !in.eof()) {  // a line without its end was cut short
      const size_t tab = line.find('\t');
      if (tab != std::string::npos) notes_.emplace(line.substr(0, tab), line.substr(tab + 1));
    }
  }
  OpenNotes(const OpenNotes&) = delete;
  OpenNotes& operator=(const OpenNotes&) = delete;
  ~OpenNotes() {
    if (folder_ >= 0) ::close(folder_);
  }

  NotesByKey& notes() { return notes_; }
  const NotesByKey& unwritten() const { return unwritten_; }

  void save(const std::string& file, const std::string& conditions) {
    std::ofstream out(file);
    out << conditions << '\n';
    for (const auto& [key, value] : notes_) out << key << '\t' << value << '\n';
    unwritten_ = out.flush() ? NotesByKey() : notes_;
  }

 private:
  static std::mutex& mutex() {
    static std::mutex one;
    return one;
  }
  static std::map<std::string, NotesByKey>& all_unwritten() {
    static std::map<std::string, NotesByKey> by_file;
    return by_file;
  }

  std::scoped_lock<std::mutex> lock_;
  NotesByKey& unwritten_;
  NotesByKey notes_;
  int folder_;
};

}  // namespace

DeviceNotes::DeviceNotes(const std::string& folder, const std::string& gpu_name) {
  // Releases that share a folder must not overwrite each other's choices.
  if (!folder.empty()) file_ = std::filesystem::path(folder) / "kapitsa-" KAPITSA_VERSION ".txt";
  utsname system = {};  // it compiles the shaders, so its version counts too
  ::uname(&system);
  conditions_ = gpu_name + " " + metal::shader_digest() + " " + system.version;
}

std::optional<std::string> DeviceNotes::find(const std::string& key) const {
  OpenNotes open(file_, conditions_);
  const auto found = open.notes().find(key);
  return found != open.notes().end() ? std::optional(found->second) : std::nullopt;
}

bool DeviceNotes::only_in_this_process(const std::string& key) const {
  return OpenNotes(file_, conditions_).unwritten().contains(key);
}

std::string DeviceNotes::write(const std::string& key, const std::string& value,
                               bool replace) const {
  std::error_code unwritable;
  std::filesystem::create_directories(std::filesystem::path(file_).parent_path(), unwritable);
  OpenNotes open(file_, conditions_);
  std::string& noted = open.notes().try_emplace(key, value).first->second;
  if (replace) noted = value;
  open.save(file_, conditions_);
  return noted;
}

}  // namespace kapitsa::api
