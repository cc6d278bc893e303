// Attention for one query of each sequence in a batch. Their keys and values lie in slabs [place, head, channel].
// A threadgroup has one head of one sequence. Its SIMD groups take the keys in turn, each with a running softmax.
// With latent attention a key is `keys` and then `values`, and its value is `keys`.
uint lane = thread_index_in_simdgroup;
uint group = simdgroup_index_in_threadgroup;
uint head = threadgroup_position_in_grid.y;
uint sequence = threadgroup_position_in_grid.z;
uint own = sequence * HEADS + head;
constexpr uint QUERY_SIZE = LATENT ? KEY_SIZE + VALUE_SIZE : KEY_SIZE;
constexpr uint OUT_SIZE = LATENT ? KEY_SIZE : VALUE_SIZE;

float query[PER_LANE(QUERY_SIZE)];
for (uint i = 0; i < PER_LANE(QUERY_SIZE); i++) {
    uint at = lane + 32 * i;
    query[i] = at < QUERY_SIZE ? float(q[own * QUERY_SIZE + at]) : 0.0f;
}

// A sink is a key without a value. The least score is finite, so that a group without keys makes no NaN.
bool has_sink = HAS_SINKS && group == 0;
float top = has_sink ? float(sinks[head]) : -3e38f;
float weights = has_sink ? 1.0f : 0.0f;
float sums[PER_LANE(OUT_SIZE)];
for (uint i = 0; i < PER_LANE(OUT_SIZE); i++) sums[i] = 0;

for (uint place = spans[2 * sequence] + group; place < spans[2 * sequence + 1]; place += GROUPS) {
    ulong row = ulong(place) * KEY_HEADS + head / (HEADS / KEY_HEADS);
    float score = 0;
    for (uint i = 0; i < PER_LANE(QUERY_SIZE); i++) {
        uint at = lane + 32 * i;
        if (at < KEY_SIZE) score += query[i] * float(keys[row * KEY_SIZE + at]);
        else if (at < QUERY_SIZE) score += query[i] * float(values[row * VALUE_SIZE + at - KEY_SIZE]);
    }
    score = simd_sum(score);

    float new_top = max(top, score);
    float kept = exp(top - new_top);
    float weight = exp(score - new_top);
    top = new_top;
    weights = weights * kept + weight;
    for (uint i = 0; i < PER_LANE(OUT_SIZE); i++) {
        uint at = lane + 32 * i;
        if (at >= OUT_SIZE) break;
        float value = LATENT ? float(keys[row * OUT_SIZE + at]) : float(values[row * OUT_SIZE + at]);
        sums[i] = sums[i] * kept + weight * value;
    }
}

threadgroup float all_tops[GROUPS];
threadgroup float all_weights[GROUPS];
threadgroup float all_sums[GROUPS * OUT_SIZE];
if (lane == 0) {
    all_tops[group] = top;
    all_weights[group] = weights;
}
for (uint i = 0; i < PER_LANE(OUT_SIZE); i++) {
    uint at = lane + 32 * i;
    if (at < OUT_SIZE) all_sums[group * OUT_SIZE + at] = sums[i];
}
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint other = 0; other < GROUPS; other++) top = max(top, float(all_tops[other]));
for (uint at = thread_index_in_threadgroup; at < OUT_SIZE; at += 32 * GROUPS) {
    float total = 0;
    float divisor = 0;
    for (uint other = 0; other < GROUPS; other++) {
        float share = exp(all_tops[other] - top);
        total += share * all_sums[other * OUT_SIZE + at];
        divisor += share * all_weights[other];
    }
    y[own * OUT_SIZE + at] = T(total / divisor);
}
