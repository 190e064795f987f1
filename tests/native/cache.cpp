#include "cache.h"

#include "formats.h"

namespace attnmux::testing {

Index draw_dim(Random& random, Format format) {
  if (format == Format::v32_rows) return 576;
  return format == Format::v4_rows ? 512 : random.size(kMaxHeadDim);
}

Cache::Cache(RandomCase& test, const char* name, Format format, const Axes& shape, Strides kind)
    : dtype_(test.dtype),
      element_(format == Format::plain ? element_bytes(dtype_) : 1),
      rows_(shape[0] * shape[1] * shape[2]) {
  const Index dim = shape[3], bytes = Index(encode_row(format, dtype_, Values(dim)).bytes.size());
  const bool v4 = format == Format::v4_rows;
  if (format != Format::plain && format != Format::fp8)
    kind = v4 ? Strides::dense : Strides::whole_rows;
  const Axes stored{shape[0], shape[1], shape[2], bytes / element_};
  test.note(name + std::string(" format, pages, page size, dim"),
            {Index(format), shape[0], shape[1], dim});
  const Axes strides = draw_strides(test, name, stored, element_, kind);
  buffer_.emplace(bytes_spanned(stored, strides, element_));
  pages_ = {buffer_->data(), shape[0],   shape[1], shape[2], dim,     strides[0], strides[1],
            strides[2],      strides[3], format,   bytes,    nullptr, nullptr};
  if (v4) pages_.token_stride = pages_.row_bytes = kV4RowBytes;
}

void Cache::maybe_scale(RandomCase& test) {
  if (pages_.format != Format::fp8 || test.one_in(2)) return;
  scale_.emplace(test, "scale", Dtype::float32, Axes{pages_.heads}, Strides::dense);
  for (Index head = 0; head < pages_.heads; ++head)
    scale_->set(head, {std::exp2(test.real(-8, 5))});
  pages_.scale = scale_->floats();
  test.note("scales", {pages_.heads});
}

void Cache::maybe_offset(RandomCase& test) {
  if (pages_.format == Format::plain || has_scaled_rows(pages_.format) || test.one_in(2)) return;
  offset_.emplace(test, "offset", Dtype::float32, Axes{pages_.heads, pages_.dim}, Strides::dense);
  offset_->fill(test, 0.5);
  pages_.offset = offset_->floats();
  test.note("offsets", {pages_.heads});
}

void Cache::store(Index location, Index head, Values x) {
  const Pages& p = pages_;
  const float scale = p.scale ? p.scale[head] : 1;
  const auto offset = [&](Index d) { return p.offset ? p.offset[head * p.dim + d] : 0; };
  for (Index d = 0; d < p.dim; ++d) x[d] = (float(x[d]) - offset(d)) / scale;
  StoredRow row = encode_row(p.format, dtype_, x);
  for (Index d = 0; d < p.dim; ++d) row.values[d] = row.values[d] * scale + offset(d);
  rows_[location * p.heads + head] = std::move(row.values);

  const Index place = location % p.page_size;
  char* const page = p.data + location / p.page_size * p.page_stride;
  char* const first = page + place * p.token_stride + head * p.head_stride;
  for (Index i = 0; i < p.row_bytes / element_; ++i) {
    std::memcpy(first + i * p.dim_stride, &row.bytes[i * element_], element_);
  }
  if (p.format == Format::v4_rows) {
    std::memcpy(page + p.page_size * kV4RowBytes + place * kV4ExponentBytes,
                &row.bytes[kV4RowBytes], kV4ExponentBytes);
  }
}

}  // namespace attnmux::testing
