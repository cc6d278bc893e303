namespace sampling {

#define LARGEST_FLOAT 3.4028234e38f
#define NO_TOKEN 0xffffffffu
#define LEAST_NOISE -3.0f // `noise` lies between these
#define MOST_NOISE 23.0f

// MurmurHash3's last step, which gives each input bit a say in every output bit.
inline uint mixed(uint bits) {
    bits = (bits ^ (bits >> 16)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13)) * 0xc2b2ae35u;
    return bits ^ (bits >> 16);
}

// Gumbel noise for a token, as in sampling.py. Near 0 a series replaces the logarithm, which would round the tail away.
inline float noise(uint token, uint2 key) {
    uint bits = mixed(mixed(token + key.x) ^ key.y);
    float share = min((float(bits) + 0.5f) / 4294967296.0f, 0.99999994f);
    float series = share * (1.0f + share * (0.5f + share / 3.0f));
    return -precise::log(share < 0.01f ? series : -precise::log(1.0f - share));
}

// Four logits at once, so that their loads overlap. Past the end they are minus infinity.
template <typename T> inline float4 four_logits(const device T *row, uint first, uint vocabulary) {
    float4 values;
    for (uint i = 0; i < 4; i++) values[i] = first + i < vocabulary ? float(row[first + i]) : -INFINITY;
    return values;
}

// What a pass over the logits finds.
struct Findings {
    float score; // the best, and the first token that has it
    uint token;
    uint count; // of tokens that rank above the candidate
    float mass; // of those that are likelier than it
};

inline Findings over_lanes(Findings own) {
    float score = simd_max(own.score);
    uint token = simd_min(own.score == score ? own.token : NO_TOKEN);
    uint count = simd_sum(own.count);
    float mass = simd_sum(own.mass);
    return {score, token, count, mass};
}

// Every thread gets the findings of all. `shared` has four words for each of the `groups` SIMD groups.
inline Findings over_threads(Findings own, threadgroup uint *shared, uint group, uint groups, uint lane) {
    Findings found = over_lanes(own);
    if (lane == 0) {
        shared[4 * group] = as_type<uint>(found.score);
        shared[4 * group + 1] = found.token;
        shared[4 * group + 2] = found.count;
        shared[4 * group + 3] = as_type<uint>(found.mass);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    found = {-INFINITY, NO_TOKEN, 0u, 0.0f};
    if (lane < groups) {
        found.score = as_type<float>(shared[4 * lane]);
        found.token = shared[4 * lane + 1];
        found.count = shared[4 * lane + 2];
        found.mass = as_type<float>(shared[4 * lane + 3]);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    return over_lanes(found);
}

} // namespace sampling
