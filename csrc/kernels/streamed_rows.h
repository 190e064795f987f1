// Products of up to four vectors, called factors, with many rows. The rows are read in place with
// their channels in the lanes, and the factors share each load. In decode the factors are queries
// and the rows are K and V. In MLA's projections the rows are the weights.
#pragma once

#include "formats.h"
#include "prefetch.h"
#include "scratch.h"

namespace attnmux::ATTNMUX_ISA {

constexpr int kMaxFactors = 4;

// Lists of products or weights have a power of two of slots for each row, one for each factor.
// Entry i belongs to factor i % slots and to row i / slots.
constexpr int slots_for(Index factors) { return factors == 3 ? 4 : int(factors); }

// Calls `action` with the number of factors as a constant.
template <int kFactors = kMaxFactors, class Action>
ALWAYS_INLINE void with_factors(Index factors, Action action) {
  if constexpr (kFactors > 1) {
    if (factors < kFactors) return with_factors<kFactors - 1>(factors, action);
  }
  action(std::integral_constant<int, kFactors>());
}

// S is the type that the rows store. With kInPairs it is multiplied as pairs of bfloat16, which
// integer codes never are.
template <class S, bool kInPairs>
class StreamedRows {
 public:
  // The products take rows in multiples of this, and `find` pads the list with rows of zeros.
  static constexpr int row_multiple(Index factors) {
    return kLanes / slots_for(factors) * (kInPairs ? 2 : 1);
  }

  StreamedRows(Index dim, Index stride, Index max_rows, Scratch& scratch)
      : dim_(dim),
        stride_(stride),
        chunks_(ceil_div(dim, kChunk)),
        in_place_(kIsInt<S> || (stride == kBytes<S> && dim >= kChunk)),
        last_((kIsInt<S> || !in_place_ ? chunks_ * kChunk : dim) - kChunk),
        scales_(scales_start<S>(dim)),
        staged_(scratch.take<char>(in_place_ ? 0 : max_rows * chunks_ * kChunk * kBytes<S>)) {}

  // Both products step a lookahead by one for each chunk of each row.
  Index chunks() const { return chunks_; }
  Index factor_vectors() const { return chunks_ * kMaxFactors * kOperandVectors; }
  Index sum_vectors() const { return chunks_ * kMaxFactors * 2; }

  // Lists the rows' addresses. Rows that are strided, or shorter than a chunk, are copied and
  // padded.
  template <class Address>
  void find(Index count, const char** rows, Address address) const {
    for (Index j = 0; j < count; ++j) rows[j] = address(j);
    for (Index j = 0; !in_place_ && j < count; ++j) {
      char* const copy = staged_ + j * chunks_ * kChunk * kBytes<S>;
      gather<S>({const_cast<char*>(rows[j]), dim_, stride_}, 0, chunks_ * kChunk, copy);
      rows[j] = copy;
    }
    std::fill(rows + count, rows + round_up(count, row_multiple(1)), kZeroRow);
  }

  // Stores a factor's channels in the order in which the rows' channels are read. Where the last
  // chunk overlaps the one before it, the factor gets zeros.
  template <int kFactors>
  void set_factor(Vec* factors, int number, Dtype dtype, const Row& row) const {
    float x[kRowFloats];
    float* const last = x + (chunks_ - 1) * kChunk;
    store(last + kLanes, Vec{});
    read_row(dtype, row, x);
    if (const Index repeated = last - x - last_) {
      std::memmove(last + repeated, last, (kChunk - repeated) * sizeof(float));
      std::fill_n(last, repeated, 0.f);
    }
    for (Index c = 0; c < chunks_; ++c) {
      Vec* const operands = factors + (c * kMaxFactors + number) * kOperandVectors;
      Vec first = load(x + c * kChunk) * kScale, second = load(x + c * kChunk + kLanes) * kScale;
      if constexpr (kInPairs) {
        store(operands, round_both(first, second));
      } else {
        if constexpr (kEvenOdd<S>) deinterleave(first, second);
        operands[0] = first;
        operands[1] = second;
      }
    }
  }

  // Computes each row's dot product with each factor. One transposing sum makes a vector of them.
  template <int kFactors>
  [[gnu::noinline]] void dot(const Vec* factors, const char* const* rows, Index vectors,
                             Vec* products, Lookahead& shared_ahead) const {
    constexpr int kSlots = slots_for(kFactors), kRows = kLanes / kSlots;
    // Few rows are taken at once, because memory comes faster when it is read in order.
    constexpr int kRowsAtOnce = std::min(kRows, kFactors > 2 ? 4 : 2);
    // A read gives two rows of pairs, but a vector of four lanes may have room for only one.
    constexpr bool kIsTwoRows = kInPairs && kRows > 1;
    constexpr int kParts = kInPairs && !kIsTwoRows ? 1 : 2;
    Lookahead ahead = shared_ahead;
    for (const Vec* const end = products + vectors; products != end; ++products, rows += kRows) {
      Vec dots[kLanes];
      UNROLL for (int lane = 0; lane < kLanes; ++lane) dots[lane] = Vec{};
      UNROLL for (int part = 0; part < kRows; part += kRowsAtOnce) {
        const Vec* operands = factors;
        Index first = 0;
        do {
          ahead.step(kRowsAtOnce);
          UNROLL for (int j = part; j < part + kRowsAtOnce; j += kRowsPerRead) {
            Vec parts[2];
            const char* const two_rows[] = {rows[j], rows[j + kIsTwoRows]};
            read<false>(two_rows, kIsInt<S> ? first : std::min(first, last_), parts);
            UNROLL for (int v = 0; v < kParts; ++v) {
              UNROLL for (int f = 0; f < kFactors; ++f) {
                Vec& dot = dots[(j + v % kRowsPerRead) * kSlots + f];
                const Vec operand = operands[f * kOperandVectors + v % kOperandVectors];
                dot = accumulate<Operand>(parts[v], operand, dot);
              }
            }
          }
          operands += kMaxFactors * kOperandVectors;
        } while ((first += kChunk) < dim_);
      }
      *products = sum_each(dots);
    }
    shared_ahead = ahead;
  }

  // Multiplies each factor's sum by its decay, and adds the rows times their weights. With
  // kInPairs, one weight holds those of two rows. It takes as many channels at a time as fill the
  // registers, and then fewer.
  template <int kFactors, int kChunks = std::min(kAccumulators / 2 / slots_for(kFactors), 4)>
  void add(Vec* sums, const float* decay, const char* const* rows, Index count,
           const float* weights, Lookahead& ahead, Index chunk = 0) const {
    for (; chunk + kChunks <= chunks_; chunk += kChunks) {
      add_panel<kFactors, kChunks>(sums + chunk * kMaxFactors * 2, decay, rows, count, weights,
                                   chunk * kChunk, ahead);
    }
    if constexpr (kChunks > 1)
      add<kFactors, kChunks / 2>(sums, decay, rows, count, weights, ahead, chunk);
  }

  void get_sum(const Vec* sums, int number, float* to) const {
    for (Index c = 0; c < chunks_; ++c) {
      const Vec* const sum = sums + (c * kMaxFactors + number) * 2;
      Vec first = sum[0] * kScale, second = sum[1] * kScale;
      if constexpr (kInPairs && kLanes == 16) {
        exchange<4>(first, second);
        exchange<8>(first, second);
      } else if constexpr (!kInPairs && kEvenOdd<S>) {
        interleave(first, second);
      }
      store(to + std::min(c * kChunk, last_), first);
      store(to + std::min(c * kChunk, last_) + kLanes, second);
    }
  }

 private:
  using Operand = std::conditional_t<kInPairs, BFloat16, Float32>;
  static constexpr int kOperandVectors = kInPairs ? 1 : 2;  // For one chunk.
  static constexpr int kRowsPerRead = kInPairs ? 2 : 1;
  static constexpr float kScale = kIsFp8<S> ? Fp8::kFactor : 1;

  template <bool kPairedUp>
  ALWAYS_INLINE void read(const char* const* rows, Index first, Vec (&to)[2]) const {
    if constexpr (kInPairs) {
      read_two_rows<kPairedUp>(S{}, rows, first, to[0], to[1]);
    } else {
      read_chunk<S>(rows[0], first, scales_, to);
    }
  }

  template <int kFactors, int kChunks>
  [[gnu::noinline]] void add_panel(Vec* totals, const float* decay, const char* const* rows,
                                   Index count, const float* weights, Index channel,
                                   Lookahead& shared_ahead) const {
    Lookahead ahead = shared_ahead;
    Vec sums[kChunks][kFactors][2];
    UNROLL for (int c = 0; c < kChunks; ++c) {
      UNROLL for (int f = 0; f < kFactors; ++f) sums[c][f][0] = sums[c][f][1] = Vec{};
    }
    const Index last = std::min(channel + (kChunks - 1) * kChunk, last_);
    const char* const* const end = rows + count;
    do {
      ahead.step(kRowsPerRead * kChunks);
      UNROLL for (int c = 0; c < kChunks; ++c) {
        const Index first = kIsInt<S> || c + 1 < kChunks ? channel + c * kChunk : last;
        Vec row[2];
        read<true>(rows, first, row);
        UNROLL for (int f = 0; f < kFactors; ++f) {
          sums[c][f][0] = accumulate<Operand>(row[0], splat(weights[f]), sums[c][f][0]);
          sums[c][f][1] = accumulate<Operand>(row[1], splat(weights[f]), sums[c][f][1]);
        }
      }
      weights += slots_for(kFactors);
    } while ((rows += kRowsPerRead) < end);
    shared_ahead = ahead;
    UNROLL for (int c = 0; c < kChunks; ++c) {
      UNROLL for (int f = 0; f < kFactors; ++f) {
        Vec* const total = totals + (c * kMaxFactors + f) * 2;
        total[0] = multiply_add(total[0], splat(decay[f]), sums[c][f][0]);
        total[1] = multiply_add(total[1], splat(decay[f]), sums[c][f][1]);
      }
    }
  }

  const Index dim_, stride_, chunks_;
  const bool in_place_;
  // Where the last chunk starts. Instead of passing the row's end, it overlaps the one before it.
  const Index last_;
  const Index scales_;
  char* const staged_;
};

}  // namespace attnmux::ATTNMUX_ISA
