// A drafter written in Python. Rounds run without the GIL, so each call into Python takes it.
#include <utility>
#include <vector>

#include "base/check.h"
#include "bindings/bindings.h"

namespace kapitsa::bindings {
namespace {

std::vector<Token> copy(std::span<const Token> tokens) { return {tokens.begin(), tokens.end()}; }

class PythonSession final : public DraftSession {
 public:
  PythonSession(py::object session, int vocabulary)
      : session_(share(std::move(session))), vocabulary_(vocabulary) {}

  void catch_up(std::span<const Token> tokens) override {
    if (tokens.size() <= known_) return;
    const WithGil gil;
    session_->attr("extend")(copy(tokens.subspan(known_)));
    known_ = tokens.size();
  }

  void expand(const Expansion& expansion) override {
    const WithGil gil;
    for (const int node : expansion.nodes) {
      expansion.candidates.path_to(node, path_);
      using Children = std::vector<std::pair<Token, float>>;
      for (const auto& [token, probability] : session_->attr("propose")(path_).cast<Children>()) {
        require(token >= 0 && token < vocabulary_, "a drafter proposed token id ", token,
                ", which is out of range: the vocabulary has ", vocabulary_, " ids");
        require(probability >= 0 && probability <= 1, "a drafter gave token ", token,
                " the probability ", probability, ", which is not from 0 to 1");
        expansion.offer(node, token, probability);
      }
    }
  }

  void commit(const Commit& commit) override {
    catch_up(commit.tokens);
    const WithGil gil;
    session_->attr("commit")(commit.path.length);
  }

 private:
  std::shared_ptr<py::object> session_;
  int vocabulary_;
  size_t known_ = 0;
  std::vector<Token> path_;
};

class PythonDrafter final : public Drafter {
 public:
  PythonDrafter(py::object open_session, int vocabulary)
      : open_session_(share(std::move(open_session))), vocabulary_(vocabulary) {}

  std::unique_ptr<DraftSession> open() override {
    const WithGil gil;
    return std::make_unique<PythonSession>((*open_session_)(), vocabulary_);
  }

 private:
  std::shared_ptr<py::object> open_session_;
  int vocabulary_;
};

}  // namespace

std::shared_ptr<Drafter> make_python_drafter(py::object open_session, int vocabulary) {
  return std::make_shared<PythonDrafter>(std::move(open_session), vocabulary);
}

}  // namespace kapitsa::bindings
