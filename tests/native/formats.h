// The rows of src/attnmux/cache/formats.py, a number at a time. They are defined in float32.
#pragma once

#include "random.h"

namespace attnmux::testing {

struct StoredRow {
  std::vector<std::uint8_t> bytes;  // V4's exponents come last.
  Values values;                    // What they stand for.
};

StoredRow encode_row(Format format, Dtype dtype, const Values& x);

}  // namespace attnmux::testing
