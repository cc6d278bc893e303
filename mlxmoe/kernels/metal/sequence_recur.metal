// The recurrence of Mamba 2 and of the gated delta rule, for each sequence's next tokens:
//     state = state * decay;  u = beta * (v - state . k), or just v;  state += u * k;  y = state . q
// A SIMD group holds one value channel's row of a head's state.
uint lane = thread_index_in_simdgroup;
uint channel = thread_position_in_grid.y;
uint head = thread_position_in_grid.z % HEADS;
uint sequence = thread_position_in_grid.z / HEADS;
uint tokens = sizes[0];

uint first = thread_position_in_grid.z * KEY_SIZE * VALUE_SIZE + channel * (KEYS_FIRST ? 1 : KEY_SIZE);
uint stride = KEYS_FIRST ? VALUE_SIZE : 1;
float held[PER_LANE(KEY_SIZE)];
for (uint i = 0; i < PER_LANE(KEY_SIZE); i++) {
    uint at = lane + 32 * i;
    held[i] = at < KEY_SIZE ? float(state[first + at * stride]) : 0.0f;
}

for (uint row = sequence * tokens; row < (sequence + 1) * tokens; row++) {
    uint own = row * HEADS + head;
    uint keys = (row * KEY_HEADS + head / (HEADS / KEY_HEADS)) * KEY_SIZE;
    float known = 0;
    for (uint i = 0; i < PER_LANE(KEY_SIZE); i++) {
        uint at = lane + 32 * i;
        if (at >= KEY_SIZE) break;
        held[i] *= decay[DECAYS_BY_CHANNEL ? own * KEY_SIZE + at : own];
        known += held[i] * k[keys + at];
    }
    float update = v[own * VALUE_SIZE + channel];
    if (HAS_BETA) update = (update - simd_sum(known)) * beta[own];

    float total = 0;
    for (uint i = 0; i < PER_LANE(KEY_SIZE); i++) {
        uint at = lane + 32 * i;
        if (at >= KEY_SIZE) break;
        float next = held[i] + update * k[keys + at];
        total += next * q[keys + at];
        held[i] = float(T(next)); // as between two steps, so that a draft gives their bits
    }
    total = simd_sum(total);
    if (lane == 0) y[own * VALUE_SIZE + channel] = total;
}

for (uint i = 0; i < PER_LANE(KEY_SIZE); i++) {
    uint at = lane + 32 * i;
    if (at < KEY_SIZE) next_state[first + at * stride] = T(held[i]);
}
