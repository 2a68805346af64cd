// Norms and gates.
#include "operands.h"

namespace kapitsa::testing {
namespace {

TEST(rms_norm_matches_the_reference) {
  for_each_backend([](Backend& backend) {
    Random random(2);
    for (const int width : kWidths) {
      for (const float size : {1e-3F, 300.0F}) {  // epsilon dominates, and is negligible
        Table in = random_table(random, 5, width, size);
        Table out = random_table(random, 5, width);
        const Operand gain(random.floats(width, 2));
        backend.rms_norm(in.rows(), gain.data(), kEpsilon, out.rows());
        backend.finish();
        // The root halves the error of the sum, the mean and epsilon; four roundings follow.
        const double error = ((width + 2) / 2.0 + 4) * kRounding;
        for (int row = 0; row < 5; ++row) {
          const Vector expected = normed(in.part(row, 0, width), gain.data());
          for (int i = 0; i < width; ++i) {
            CHECK_NEAR(out.at(row, i), expected[i], error * std::abs(expected[i]), "width ", width);
          }
        }
        CHECK(out.intact(), "width ", width);
      }
    }
  });
}

TEST(swiglu_matches_the_reference) {
  for_each_backend([](Backend& backend) {
    Random random(3);
    for (const int width : kWidths) {
      for (const float size : {4.0F, 200.0F}) {
        const Table gate = random_table(random, 5, width, size);
        Table up = random_table(random, 5, width);
        Table out = gate;
        backend.glu({}, out.rows(), up.rows());
        backend.finish();
        for (int row = 0; row < 5; ++row) {
          for (int i = 0; i < width; ++i) {
            const double x = gate.at(row, i);
            const double expected = x / (1 + std::exp(-x)) * up.at(row, i);
            // After exp come an addition, a division and a product.
            const double tolerance = (kExpRoundings + 3) * kRounding * std::abs(expected) +
                                     size * std::exp(-80.0);  // exp is constant beyond 80
            CHECK_NEAR(out.at(row, i), expected, tolerance, "gate ", x, " width ", width);
          }
        }
        CHECK(out.intact(), "width ", width);
      }
    }
  });
}

// The sigmoid's argument rounds three times, and that error passes into its value.
TEST(a_glu_with_every_term_matches_the_reference) {
  for_each_backend([](Backend& backend) {
    Random random(6);
    for (const int width : kWidths) {
      const Table gate = random_table(random, 2, width, 3);
      Table up = random_table(random, 2, width, 3);
      Table out = gate;
      backend.glu({.slope = 1.5F, .cubic = 0.125F, .limit = 2, .shift = 1}, out.rows(), up.rows());
      backend.finish();
      for (int i = 0; i < width; ++i) {
        const double g = std::min<double>(gate.at(1, i), 2);
        const double argument = g * (1.5 + 0.125 * g * g);
        const double expected =
            (std::clamp<double>(up.at(1, i), -2, 2) + 1) * g / (1 + std::exp(-argument));
        const double roundings = kExpRoundings + 4 + 3 * std::abs(argument);
        CHECK_NEAR(out.at(1, i), expected, roundings * kRounding * std::abs(expected), "gate ", g);
      }
      CHECK(out.intact(), "width ", width);
    }
  });
}

TEST(soft_cap_matches_the_reference) {
  for_each_backend([](Backend& backend) {
    Random random(7);
    for (const int width : kWidths) {
      const Table before = random_table(random, 2, width, width % 2 == 0 ? 40.0F : 4000.0F);
      Table out = before;
      backend.soft_cap(out.rows(), 30);
      backend.finish();
      for (int i = 0; i < width; ++i) {
        // It is a sigmoid of up to twice the cap, less the cap.
        CHECK_NEAR(out.at(1, i), 30 * std::tanh(before.at(1, i) / 30.0),
                   (kExpRoundings + 5) * kRounding * 60, "width ", width);
      }
      CHECK(out.intact(), "width ", width);
    }
  });
}

TEST(scaling_rounds_once) {
  for_each_backend([](Backend& backend) {
    Random random(5);
    for (const int width : kWidths) {
      Table in = random_table(random, 5, width);
      const Table before = random_table(random, 5, width);
      Table in_place = in;
      Table added = before;
      backend.scale(in_place.rows(), 0.22F, in_place.rows(), false);
      backend.scale(in.rows(), 0.22F, added.rows(), true);
      backend.finish();
      for (int row = 0; row < 5; ++row) {
        for (int i = 0; i < width; ++i) {
          const double term = double{0.22F} * in.at(row, i);
          const double sum = before.at(row, i) + term;
          CHECK_NEAR(in_place.at(row, i), term, kRounding * std::abs(term), "width ", width);
          // The portable kernels have no FMA, and round the term too.
          CHECK_NEAR(added.at(row, i), sum, kRounding * (std::abs(sum) + std::abs(term)), width);
        }
      }
      CHECK(in_place.intact() && added.intact(), "width ", width);
    }
  });
}

TEST(sigmoid_gates_match_the_reference) {
  for_each_backend([](Backend& backend) {
    Random random(4);
    for (const int width : kWidths) {
      Table in = random_table(random, 5, width);
      Table gates = random_table(random, 5, width, 9);
      Table row_gates = random_table(random, 5, 1, 9);
      const Table before = random_table(random, 5, width);
      Table gated = in;
      Table added = before;
      backend.sigmoid_gate(gated.rows(), gates.rows());
      backend.add_gated(in.rows(), row_gates.rows(), added.rows());
      backend.finish();
      // After exp come an addition, a division, a product and at most one more addition.
      const double error = (kExpRoundings + 4) * kRounding;
      for (int row = 0; row < 5; ++row) {
        for (int i = 0; i < width; ++i) {
          const double product = in.at(row, i) / (1 + std::exp(-gates.at(row, i)));
          CHECK_NEAR(gated.at(row, i), product, error * std::abs(product), "width ", width);
          const double term = in.at(row, i) / (1 + std::exp(-row_gates.at(row, 0)));
          const double old = before.at(row, i);
          CHECK_NEAR(added.at(row, i), old + term,
                     error * std::abs(term) + kRounding * std::abs(old), "width ", width);
        }
      }
      CHECK(gated.intact() && added.intact(), "width ", width);
    }
  });
}

}  // namespace
}  // namespace kapitsa::testing
