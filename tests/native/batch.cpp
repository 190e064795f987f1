#include "batch.h"

namespace attnmux::testing {

std::vector<Range> draw_tokens(Random& random, Index most_tokens) {
  std::vector<Range> sequences(random.size(5));
  Index end = 0;
  for (Range& tokens : sequences) {
    tokens.begin = end + random.one_in(8);
    tokens.end = end = tokens.begin + (random.one_in(4) ? 1 : random.size(most_tokens));
  }
  return sequences;
}

Lengths::Lengths(Random& random, const std::vector<Range>& queries, Index most_keys)
    : tokens(queries.back().end) {
  for (const Range own : queries) {
    // Some have fewer keys than queries, or none.
    const Index count = (random.one_in(6) ? 0 : own.size()) + random.size(most_keys) - 1;
    sequences.push_back({own.begin, own.size(), 0, count, random.between(0, 3)});
    keys += count;
    pairs += own.size() * count;
  }
}

Batch::Batch(RandomCase& test, Lengths lengths, bool shares_keys)
    : sequences(std::move(lengths.sequences)),
      sees_nearest_keys(!test.one_in(4)),
      key_lo_(lengths.tokens, -1),
      key_hi_(lengths.tokens, kMaxLength) {
  for (const Sequence& s : sequences) draw_ranges(test, s);
  test.one_in(5) ? pack(test) : shuffle_pages(test);
  if (shares_keys && !table_.empty()) share_pages(test);
  for (std::size_t i = 0; i < sequences.size(); ++i) {
    for (Index key = seen_[i].begin; key < seen_[i].end; ++key)
      locations.push_back(location(i, key));
  }
  test.note("page table's width", {table_width_});
  guarded_[0].emplace(sequences);
  guarded_[1].emplace(key_lo_);
  guarded_[2].emplace(key_hi_);
  guarded_[3].emplace(table_);
}

void Batch::draw_ranges(RandomCase& test, const Sequence& s) {
  const bool causal = !test.one_in(4);
  const Index window = test.one_in(3) ? test.size(s.kv_len + 1) : kMaxLength;
  Range seen{s.kv_len, 0};
  for (Index i = 0; i < s.query_len; ++i) {
    const Index position = s.kv_len - s.query_len + i;
    Range keys{position + 1 - window, position + (causal ? 1 : window)};
    // Any range at all. Half of these are empty, most with their end before their beginning.
    if (!sees_nearest_keys) keys = {test.between(0, s.kv_len), test.between(0, s.kv_len)};
    keys = overlap(keys, {0, s.kv_len});
    key_lo_[s.query_start + i] = std::int32_t(keys.begin);
    key_hi_[s.query_start + i] = std::int32_t(keys.end);
    if (!keys.empty()) seen = {std::min(seen.begin, keys.begin), std::max(seen.end, keys.end)};
  }
  seen_.push_back(seen);
  test.note("first query, queries, keys, first seen, end",
            {s.query_start, s.query_len, s.kv_len, seen.begin, seen.end});
}

void Batch::pack(Random& random) {
  for (Sequence& s : sequences) {
    s.key_start = page_size + random.between(0, 2);
    page_size = s.key_start + s.kv_len;
  }
}

void Batch::shuffle_pages(Random& random) {
  page_size = random.size(130);
  table_width_ = 1;
  for (const Range seen : seen_)
    table_width_ = std::max(table_width_, ceil_div(seen.end, page_size));
  table_.assign(seen_.size() * table_width_, -1);
  std::vector<Index> entries;
  for (std::size_t i = 0; i < seen_.size(); ++i) {
    sequences[i].key_start = i * table_width_;
    if (seen_[i].empty()) continue;
    for (Index page = seen_[i].begin / page_size; page * page_size < seen_[i].end; ++page) {
      entries.push_back(i * table_width_ + page);
    }
  }
  pages = Index(entries.size()) + random.one_in(3);
  const std::vector<Index> order = random.permutation(pages);
  for (std::size_t i = 0; i < entries.size(); ++i) table_[entries[i]] = std::int32_t(order[i]);
}

// Cuts the table's columns into runs. In each, some sequences that use all of it share their pages.
void Batch::share_pages(RandomCase& test) {
  for (Index first = 0, end; first < table_width_; first = end) {
    end = std::min(table_width_, first + test.size(table_width_));
    const Range keys{first * page_size, end * page_size};
    const std::int32_t* leader = nullptr;
    for (Index i = 0; i < Index(sequences.size()); ++i) {
      std::int32_t* const row = &table_[i * table_width_];
      if (row[first] < 0 || row[end - 1] < 0 || keys.end > sequences[i].old_keys() ||
          test.one_in(5))
        continue;
      if (leader) std::copy(leader + first, leader + end, row + first);
      for (Index key = keys.begin; !leader && key < keys.end; ++key)
        locations.push_back(location(i, key));
      leader = row;
      shared.push_back({i, keys, first});
      test.note("sequence, its shared keys", {i, keys.begin, keys.end});
    }
  }
}

Plan Batch::plan() const {
  return {guarded_[0]->as<Sequence>(),
          Index(sequences.size()),
          guarded_[1]->as<std::int32_t>(),
          guarded_[2]->as<std::int32_t>(),
          table_.empty() ? nullptr : guarded_[3]->as<std::int32_t>(),
          Index(table_.size())};
}

Index Batch::location(Index sequence, Index key) const {
  if (table_.empty()) return sequences[sequence].key_start + key;
  return table_[sequence * table_width_ + key / page_size] * page_size + key % page_size;
}

}  // namespace attnmux::testing
