// Draws a token from each row of logits, with one threadgroup for a row. It sorts nothing.
//
// The token is the one with the best score, which is its logit over the temperature plus Gumbel noise, among those that
// pass the filters. The best of all is the first candidate. One pass tells whether it passes top-k and top-p, by
// counting and weighing the tokens above it. If it fails, so does everything below it, and the best of those above is
// the next candidate. The first usually passes; at worst, each pass drops half of the tokens on average.
//
//   logits [rows, vocabulary]   settings [rows, 8], as sampling.py packs them   ->   tokens [rows] of uint

threadgroup uint shared[4 * 32];

uint row = threadgroup_position_in_grid.y;
float coldness = as_type<float>(settings[8 * row]);
float top_p = as_type<float>(settings[8 * row + 1]);
float least_gap = as_type<float>(settings[8 * row + 2]);
uint top_k = settings[8 * row + 3];
uint2 key = uint2(settings[8 * row + 4], settings[8 * row + 5]);
uint vocabulary = settings[8 * row + 6];

const device T *own_logits = logits + size_t(row) * vocabulary;
uint start = 4 * thread_index_in_threadgroup;
uint stride = 4 * threads_per_threadgroup.x;
uint group = simdgroup_index_in_threadgroup;
uint groups = simdgroups_per_threadgroup;
uint lane = thread_index_in_simdgroup;

sampling::Findings found = {-INFINITY, NO_TOKEN, 0u, 0.0f};
for (uint first = start; first < vocabulary; first += stride) {
    float4 values = sampling::four_logits(own_logits, first, vocabulary);
    for (uint i = 0; i < 4; i++) {
        if (values[i] > found.score) {
            found.score = values[i];
            found.token = first + i;
        }
    }
}
found = sampling::over_threads(found, shared, group, groups, lane);
float top = found.score;
uint chosen = min(found.token, vocabulary - 1);

// The first round has no candidate, so every token is above it, and their mass is the total.
bool has_candidate = false;
float candidate_logit = -INFINITY;
float total = 0.0f;
bool is_done = top_k == 1 || !(abs(top) <= LARGEST_FLOAT);
while (!is_done) {
    found = {LEAST_NOISE, NO_TOKEN, 0u, 0.0f}; // the likeliest token always scores more
    for (uint first = start; first < vocabulary; first += stride) {
        float4 values = sampling::four_logits(own_logits, first, vocabulary);
        for (uint i = 0; i < 4; i++) {
            uint token = first + i;
            bool is_likelier = values[i] > candidate_logit;
            if (!is_likelier && !(has_candidate && values[i] == candidate_logit && token < chosen)) continue;
            float gap = values[i] - top;
            found.count += 1;
            if (is_likelier) found.mass += exp(gap);
            if (gap < least_gap || gap * coldness + MOST_NOISE < found.score) continue;
            float score = gap * coldness + sampling::noise(token, key);
            if (score > found.score) {
                found.score = score;
                found.token = token;
            }
        }
    }
    found = sampling::over_threads(found, shared, group, groups, lane);
    if (!has_candidate) total = found.mass;
    bool passes = has_candidate && found.count < top_k && (found.mass == 0.0f || found.mass < top_p * total);
    if (passes || found.token == NO_TOKEN) break;
    chosen = found.token;
    candidate_logit = float(own_logits[chosen]);
    has_candidate = true;
    is_done = top_k >= vocabulary && top_p > 1.0f; // neither filter is on
}
if (thread_index_in_threadgroup == 0) tokens[row] = chosen;
