#pragma once

#include <array>
#include <cstdint>
#include <map>

#include "base/bytes.h"
#include "kflash/candidates.h"

namespace kapitsa {

// What several drafters said about one child.
struct Opinions {
  DrafterSet asked = 0;
  DrafterSet offered = 0;
  std::array<float, kMaxDrafters> rate = {};  // calibrated, for those that offered it
  float rival = 0;                            // the best rate that any of them gave a sibling
};

// Turns those opinions into one acceptance rate. Agreement counts for more than either voice, and
// silence from a drafter that was asked counts against; how much is learned, by an online logistic
// regression for each pattern of who was asked and who offered.
class Blend {
 public:
  float operator()(const Opinions& opinions) const;
  void record(const Opinions& opinions, bool accepted);

  void save(ByteWriter& out) const;
  void load(ByteReader& in);

 private:
  using Vector = std::array<float, kMaxDrafters + 2>;  // the drafters, the rival, a constant
  struct Regression {
    Vector weights;
    Vector squared_gradients;
  };

  static uint16_t pattern(const Opinions& opinions);
  static Vector features(const Opinions& opinions);
  static Regression prior(const Opinions& opinions);
  static float predict(const Vector& weights, const Vector& features);

  std::map<uint16_t, Regression> regressions_;
};

}  // namespace kapitsa
