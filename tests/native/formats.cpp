#include "formats.h"

#include "minifloat.h"

namespace attnmux::testing {
namespace {

using Bytes = std::vector<std::uint8_t>;

constexpr double kFp8Max = 448;
constexpr std::uint32_t kBFloat16Nan = 0x7fc0;

void append(Bytes& bytes, std::uint32_t code, Index count) {
  for (Index i = 0; i < count; ++i) bytes.push_back(std::uint8_t(code >> 8 * i));
}

void append_fp8(StoredRow& row, double x, double scale) {
  const std::uint32_t code = kFp8.encode(std::clamp(x / scale, -kFp8Max, kFp8Max));
  append(row.bytes, code, 1);
  row.values.push_back(kFp8.decode(code) * scale);
}

// The nearest bfloat16 on one side of x.
std::uint32_t bfloat16_beside(float x, bool above) {
  if (!std::isfinite(x)) return kBFloat16Nan;
  const std::uint32_t code = kBFloat16.encode(x == 0 ? 0 : x);
  const double nearest = kBFloat16.decode(code);
  if (above ? nearest >= x : nearest <= x) return code;
  return above == (x > 0) ? code + 1 : code - 1;
}

StoredRow encode_ints(int bits, Values x) {
  const Index dim = Index(x.size());
  const float levels = float((1 << bits) - 1);
  x.resize(round_up(dim, 32), x.back());
  StoredRow row;
  Bytes scales;
  for (auto group = x.begin(); group != x.end(); group += 32) {
    const bool finite = std::all_of(group, group + 32, [](double v) { return std::isfinite(v); });
    const auto [lowest, highest] = std::minmax_element(group, group + 32);
    const std::uint32_t base_code = bfloat16_beside(finite ? float(*lowest) : NAN, false);
    const float base = float(kBFloat16.decode(base_code));
    const std::uint32_t step_code = bfloat16_beside((float(*highest) - base) / levels, true);
    const float step = float(kBFloat16.decode(step_code));
    append(scales, step_code | base_code << 16, 4);
    for (int i = 0; i < 32; ++i) {
      const float exact = step > 0 ? (float(group[i]) - base) / step : 0;
      const int code = int(std::min(std::rint(exact), levels));
      if (i * bits % 8 == 0) row.bytes.push_back(0);
      row.bytes.back() |= std::uint8_t(code << i * bits % 8);
      row.values.push_back(base + double(step) * code);
    }
  }
  row.bytes.insert(row.bytes.end(), scales.begin(), scales.end());
  row.values.resize(dim);
  return row;
}

StoredRow encode_scaled(Format format, const Values& x) {
  const bool v4 = format == Format::v4_rows;
  const Index dim = Index(x.size()), group = v4 ? 64 : 128;
  const Index body = format == Format::indexer_rows ? dim : dim - 64;
  StoredRow row;
  Bytes exponents, scales;
  for (Index first = 0; first < body; first += group) {
    const Index end = std::min(first + group, body);
    float needed = 1e-4f;
    for (Index d = first; d < end; ++d) {
      if (std::isfinite(x[d])) needed = std::max(needed, float(std::abs(x[d]) / kFp8Max));
    }
    const int exponent = int(std::ceil(std::log2(double(needed))));
    for (Index d = first; d < end; ++d) append_fp8(row, x[d], std::ldexp(1, exponent));
    append(exponents, exponent + 127, 1);
    append(scales, kFloat32.encode(std::ldexp(1, exponent)), 4);
  }
  if (!v4) row.bytes.insert(row.bytes.end(), scales.begin(), scales.end());
  for (Index d = body; d < dim; ++d) {
    const std::uint32_t code = std::isnan(x[d]) ? kBFloat16Nan : kBFloat16.encode(x[d]);
    append(row.bytes, code, 2);
    row.values.push_back(kBFloat16.decode(code));
  }
  exponents.push_back(0);
  if (v4) row.bytes.insert(row.bytes.end(), exponents.begin(), exponents.end());
  return row;
}

}  // namespace

StoredRow encode_row(Format format, Dtype dtype, const Values& x) {
  if (format == Format::int8) return encode_ints(8, x);
  if (format == Format::int4) return encode_ints(4, x);
  if (has_scaled_rows(format)) return encode_scaled(format, x);
  StoredRow row;
  for (const double value : x) {
    if (format == Format::fp8) {
      append_fp8(row, value, 1);
    } else {
      const std::uint32_t code = minifloat(dtype).encode(value);
      append(row.bytes, code, element_bytes(dtype));
      row.values.push_back(minifloat(dtype).decode(code));
    }
  }
  return row;
}

}  // namespace attnmux::testing
