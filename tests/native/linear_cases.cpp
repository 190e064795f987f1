// attend_linear and convolve.
#include <map>

#include "batch.h"
#include "tensor.h"

namespace attnmux::testing {
namespace {

using Sums = std::vector<Sum>;

Sums as_sums(const Values& x) {
  Sums sums;
  for (const double value : x) sums.push_back({value, 0});
  return sums;
}

// Which slot each sequence starts from, and which take its states.
struct Slots {
  std::vector<StateSequence> sequences;
  std::vector<Index> targets, parents;
  Index count = 1;
  bool has_parents = false;

  Slots() = default;
  Slots(Random& random, const std::vector<Range>& queries)
      : targets(queries.back().end, -1), parents(targets), has_parents(random.one_in(2)) {
    constexpr Index kShared = 0;  // Any sequence may start from it, and none writes it.
    for (const Range tokens : queries) {
      const Index first = count;
      const bool snapshots = tokens.size() <= 8 && random.one_in(2);
      const bool is_tree = snapshots && has_parents && !random.one_in(3);
      const int between_checkpoints = random.pick({0, 0, 3, 20});
      for (Index t = tokens.begin; t < tokens.end; ++t) {
        const bool checkpoint = between_checkpoints && random.one_in(between_checkpoints);
        if (snapshots || checkpoint || t == tokens.end - 1) targets[t] = count++;
        parents[t] = is_tree ? random.between(-1, t - tokens.begin - 1) : t - tokens.begin - 1;
      }
      const Index own = is_tree ? count++ : random.between(first, count - 1);
      sequences.push_back(
          {tokens.begin, tokens.size(), random.pick<Index>({-1, kShared, own, own})});
    }
    const std::vector<Index> order = random.permutation(count);
    for (Index& slot : targets) slot = slot < 0 ? -1 : order[slot];
    for (StateSequence& s : sequences) s.source = s.source < 0 ? -1 : order[s.source];
  }
};

// `step(token, state)` advances the state and returns the token's output.
void check(RandomCase& test, const Slots& slots, Tensor& states, Dtype state_dtype, Tensor& out,
           const std::function<Sums(Index, Sums&)>& step,
           const std::function<void(const StatePlan&, const Kernels&)>& call) {
  test.note("targets", slots.targets);
  if (slots.has_parents) test.note("parents", slots.parents);
  std::map<Index, Values> initial;
  std::map<Index, Sums> expected_states, expected_out;
  for (const StateSequence& s : slots.sequences) {
    test.note("first token, tokens, source", {s.query_start, s.query_len, s.source});
    if (s.source >= 0 && !initial.count(s.source)) {
      states.set(s.source, test.values(states.item_size()));
      expected_states[s.source] = as_sums(initial[s.source] = states.get(s.source));
    }
    std::map<Index, Sums> after;  // By a token's index in its sequence, while a child may follow.
    after[-1] = s.source < 0 ? Sums(states.item_size()) : as_sums(initial[s.source]);
    for (Index t = s.query_start; t < s.tokens().end; ++t) {
      const Index parent = slots.parents[t];
      Sums& state = after[t - s.query_start] = after.at(parent);
      if (parent >= 0 && slots.targets[s.query_start + parent] < 0) after.erase(parent);
      expected_out[t] = step(t, state);
      if (slots.targets[t] >= 0) expected_states[slots.targets[t]] = state;
    }
  }
  const Buffer sequences(slots.sequences), targets(slots.targets), parents(slots.parents);
  test.on_each_instruction_set([&](const Kernels& kernels) {
    for (const auto& [slot, state] : initial) states.set(slot, state);
    call({sequences.as<StateSequence>(), Index(slots.sequences.size()), targets.as<Index>(),
          slots.has_parents ? parents.as<Index>() : nullptr},
         kernels);
    for (const auto& [t, sums] : expected_out)
      expect_close(out.take(t), sums, test.dtype, "token", t);
    for (const auto& [slot, sums] : expected_states) {
      expect_close(states.take(slot), sums, state_dtype, "slot", slot);
    }
    out.expect_blank();
    states.expect_blank();
  });
}

Values direction(const LinearProblem& p, const Values& token, Index head, double factor) {
  Values x(token.begin() + head * p.k.dim, token.begin() + (head + 1) * p.k.dim);
  if (p.l2norm) factor /= std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 1e-6));
  for (double& value : x) value *= factor;
  return x;
}

// For one value channel, whose part of the state is column[d * stride].
Sum linear_step(const LinearProblem& p, const Values& q, const Values& k, double v,
                const double* decays, double beta, Sum* column, Index stride) {
  const auto decayed = [&](std::size_t d) {
    return decays[p.channel_gate ? d : 0] * column[d * stride].value;
  };
  double recalled = 0;
  for (std::size_t d = 0; !p.additive && d < k.size(); ++d) recalled += decayed(d) * k[d];
  Sum out;
  for (std::size_t d = 0; d < k.size(); ++d) {
    Sum next;
    for (const double term : {decayed(d), beta * k[d] * v, -beta * k[d] * recalled}) {
      next.add(term);
      out.add(q[d] * term);
    }
    column[d * stride] = next;
  }
  return out;
}

}  // namespace

void try_attend_linear(RandomCase& test) {
  Slots slots;
  Index tokens, key_heads, heads, key_dim, value_dim;
  do {
    slots = Slots(test, draw_tokens(test, 70));
    tokens = Index(slots.targets.size());
    key_heads = test.size(4);
    heads = key_heads * test.size(4);
    key_dim = test.size(kMaxHeadDim);
    value_dim = test.size(kMaxHeadDim);
  } while ((tokens + 4 * slots.count) * heads * key_dim * value_dim * 4 > test.budget);

  const bool l2norm = test.one_in(2), transposed = test.one_in(3);
  const bool additive = test.one_in(2), channel_gate = test.one_in(2);
  const Index gates = channel_gate ? key_dim : 1;
  test.note("l2norm, transposed, additive, channel_gate",
            {l2norm, transposed, additive, channel_gate});
  Tensor q(test, "q", test.dtype, {tokens, key_heads, key_dim}, Strides::repeating);
  Tensor k(test, "k", test.dtype, {tokens, key_heads, key_dim});
  Tensor v(test, "v", test.dtype, {tokens, heads, value_dim}, Strides::repeating);
  Tensor out(test, "out", test.dtype, {tokens, heads, value_dim});
  Tensor g(test, "g", Dtype::float32, {tokens, heads, gates}, Strides::dense);
  Tensor beta(test, "beta", Dtype::float32, {tokens, heads}, Strides::dense);
  Tensor states(test, "states", Dtype::float32,
                transposed ? Axes{slots.count, heads, value_dim, key_dim}
                           : Axes{slots.count, heads, key_dim, value_dim});
  q.fill(test);
  k.fill(test, l2norm ? 1 : 1 / std::sqrt(3 * key_dim));  // Longer than 1, the state would grow.
  v.fill(test);
  const double mean_gate = test.pick({0.0, 0.02, 0.5, 40.0});
  g.fill(test, mean_gate / 2, -mean_gate);
  for (Index t = test.one_in(3) ? 0 : tokens; t < tokens; ++t) {
    Values mixed = g.get(t);  // Neighbouring gates may be as far apart as gates can be.
    for (double& gate : mixed) gate = test.pick({gate, gate, gate, 0.0, -90.0, -HUGE_VAL});
    g.set(t, mixed);
  }
  const double most_beta = additive ? test.pick({1.0, 20.0}) : 1;
  beta.fill(test, 0.28 * most_beta, 0.5 * most_beta);
  LinearProblem p{{},
                  test.dtype,
                  q.rows(),
                  k.rows(),
                  v.rows(),
                  out.rows(),
                  g.floats(),
                  beta.floats(),
                  {states.data(), states.stride(2), states.stride(3)},
                  slots.count,
                  states.stride(0),
                  states.stride(1),
                  float(1 / std::sqrt(key_dim)),
                  l2norm,
                  additive,
                  channel_gate};
  if (transposed) std::swap(p.states.key_stride, p.states.value_stride);

  const auto step = [&](Index t, Sums& state) {
    const Values queries = q.get(t), keys = k.get(t), values = v.get(t);
    Values decays = g.get(t);
    for (double& gate : decays) gate = std::exp(gate);
    Sums result;
    for (Index head = 0; head < heads; ++head) {
      const Index key_head = head * key_heads / heads;
      const Values query = direction(p, queries, key_head, p.scale),
                   key = direction(p, keys, key_head, 1);
      const double strength = beta.get(t)[head];
      for (Index c = 0; c < value_dim; ++c) {
        Sum* const column = &state[head * key_dim * value_dim + (transposed ? c * key_dim : c)];
        result.push_back(linear_step(p, query, key, values[head * value_dim + c],
                                     &decays[head * gates], strength, column,
                                     transposed ? 1 : value_dim));
      }
    }
    return result;
  };
  check(test, slots, states, Dtype::float32, out, step,
        [&](const StatePlan& plan, const Kernels& kernels) {
          static_cast<StatePlan&>(p) = plan;
          attend_linear(p, kernels, test.threads);
        });
}

void try_convolve(RandomCase& test) {
  Slots slots;
  Index tokens, width, channels;
  do {
    slots = Slots(test, draw_tokens(test, 40));
    tokens = Index(slots.targets.size());
    width = test.between(1, 6);
    channels = test.size(3100);
  } while ((tokens + slots.count * width) * channels * 32 > test.budget);

  Tensor x(test, "x", test.dtype, {tokens, 1, channels}, Strides::repeating);
  Tensor weight(test, "weight", test.dtype, {1, width, channels}, Strides::repeating);
  Tensor bias(test, "bias", test.dtype, {1, 1, channels}, Strides::repeating);
  Tensor out(test, "out", test.dtype, {tokens, 1, channels});
  Tensor states(test, "states", test.dtype, {slots.count, width - 1, channels});
  for (Tensor* input : {&x, &weight, &bias}) input->fill(test);
  const bool biased = test.one_in(2), silu = test.one_in(2);
  test.note("biased, silu", {biased, silu});

  const Values weights = weight.get(0), biases = biased ? bias.get(0) : Values(channels);
  const auto step = [&](Index t, Sums& inputs) {
    for (const double value : x.get(t)) inputs.push_back({value, 0});
    Sums result(channels);
    for (Index c = 0; c < channels; ++c) {
      Sum& sum = result[c];
      sum.add(biases[c]);
      for (Index i = c; i < width * channels; i += channels) sum.add(weights[i] * inputs[i].value);
      if (silu) sum = sum.times(1 / (1 + std::exp(-sum.value)));
    }
    inputs.erase(inputs.begin(), inputs.begin() + channels);
    return result;
  };
  check(test, slots, states, test.dtype, out, step,
        [&](const StatePlan& plan, const Kernels& kernels) {
          convolve({plan, test.dtype, x.rows(), out.rows(), weight.rows(),
                    biased ? bias.rows() : Rows{}, states.rows(), silu},
                   kernels, test.threads);
        });
}

}  // namespace attnmux::testing
