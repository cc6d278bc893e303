// Multiplies rows that are sorted by slot. A threadgroup makes 16 outputs for a tile of up to 16 rows of one slot, and
// decodes each weight once for all of them. Its SIMD groups divide the inputs between them (split-K).
//
//   x [rows, inputs]   slots [rows]   weights [slots, outputs, row bytes]   sizes: rows   ->   y [rows, outputs] of T
//
// The products are 8 by 8: weights [output][input] times x [input][row]. A lane holds two neighbouring elements of one
// line of each, and fills them from its own registers. The order of the inputs is free, so the four lanes of a line
// each decode one run, and product `k` takes weights `k` and `k + 8` of all four runs.
//
// A slot's tiles start at its own first row. These threads do the tiles that start in their window of 16 rows.

threadgroup float partial[4 * 16 * 16]; // [SIMD group][row][output]

uint lane = thread_index_in_simdgroup;
uint line = lane / 16 * 4 + lane / 2 % 4; // where this lane's two elements are, as in MLX's steel/gemm/mma.h
uint column = lane / 8 % 2 * 4 + lane % 2 * 2;

uint rows = sizes[0];
uint outputs = uint(weights_shape[1]);
uint runs = gguf::runs_in(weights_shape[2]);
uint first_output = threadgroup_position_in_grid.y * 16;

uint splits = simdgroups_per_threadgroup;
uint share = (runs + 4 * splits - 1) / (4 * splits) * 4; // runs for each SIMD group
uint first_run = simdgroup_index_in_threadgroup * share;
uint end_run = metal::min(first_run + share, runs);

uint window = threadgroup_position_in_grid.x * 16;
uint start = 0; // of the slot that the window opens with
for (uint end = window; start < end;) {
    uint middle = (start + end) / 2;
    if (slots[middle] < slots[window]) start = middle + 1;
    else end = middle;
}
uint taken = start + (window - start + 15) / 16 * 16; // an earlier window's tile may reach this far
uint first = window;
while (first < rows && first < taken && slots[first] == slots[window]) first++;

while (first < rows && first < window + 16) {
    uint slot = slots[first];
    uint count = 1;
    while (count < 16 && first + count < rows && slots[first + count] == slot) count++;

    simdgroup_float8x8 sums[2][2]; // [eight rows][eight outputs]
    for (uint m = 0; m < 2; m++)
        for (uint n = 0; n < 2; n++) sums[m][n] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);

    // Past the last output, row or run, a lane repeats the last. Such a run is scaled to zero.
    for (uint done = first_run; done < end_run; done += 4) {
        uint own_run = done + column / 2;
        float4 decoded[2][4];
#pragma clang loop unroll(full)
        for (uint n = 0; n < 2; n++) {
            size_t weight_row = size_t(slot) * outputs + metal::min(first_output + n * 8 + line, outputs - 1);
            const device uchar *blocks = weights + weight_row * size_t(weights_shape[2]);
            gguf::Run run = gguf::decode(blocks, metal::min(own_run, runs - 1), codebook);
            float scale = own_run < runs ? run.scale : 0.0f;
            float bias = own_run < runs ? run.bias : 0.0f;
            for (uint k = 0; k < 4; k++) decoded[n][k] = run.codes[k] * scale + bias;
        }

        uint input = metal::min(done + line / 2, runs - 1) * 16 + line % 2 * 8;
#pragma clang loop unroll(full)
        for (uint m = 0; m < 2; m++) {
            if (m * 8 >= count) continue;
            const device T *even = x + size_t(first + metal::min(m * 8 + column, count - 1)) * runs * 16 + input;
            const device T *odd = x + size_t(first + metal::min(m * 8 + column + 1, count - 1)) * runs * 16 + input;
#pragma clang loop unroll(full)
            for (uint k = 0; k < 8; k++) {
                simdgroup_float8x8 left, right;
                right.thread_elements()[0] = float(even[k]);
                right.thread_elements()[1] = float(odd[k]);
#pragma clang loop unroll(full)
                for (uint n = 0; n < 2; n++) {
                    left.thread_elements()[0] = decoded[n][k / 4][k % 4];
                    left.thread_elements()[1] = decoded[n][k / 4 + 2][k % 4];
                    simdgroup_multiply_accumulate(sums[m][n], left, right, sums[m][n]);
                }
            }
        }
    }

#pragma clang loop unroll(full)
    for (uint m = 0; m < 2; m++) {
#pragma clang loop unroll(full)
        for (uint n = 0; n < 2; n++) {
            uint place = simdgroup_index_in_threadgroup * 256 + (m * 8 + column) * 16 + n * 8 + line;
            partial[place] = sums[m][n].thread_elements()[0];
            partial[place + 16] = sums[m][n].thread_elements()[1];
        }
    }
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint place = thread_index_in_threadgroup; place < count * 16; place += splits * 32) {
        float sum = 0.0f;
        for (uint split = 0; split < splits; split++) sum += partial[split * 256 + place];
        uint output = first_output + place % 16;
        if (output < outputs) y[size_t(first + place / 16) * outputs + output] = static_cast<T>(sum);
    }
    threadgroup_barrier(mem_flags::mem_threadgroup); // before the next tile writes over the sums
    first += count;
}
