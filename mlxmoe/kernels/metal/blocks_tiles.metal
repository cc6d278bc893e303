// Multiplies many rows, sorted by slot. 128 threads make 64 outputs for a tile of up to 32 rows of one slot, 32 inputs
// at a time: each thread decodes one run, and each SIMD group multiplies all the rows by 16 of the outputs.
//
//   x [rows, inputs]   slots [rows]   weights [slots, outputs, row bytes]   sizes: rows   ->   y [rows, outputs] of T
//
// A slot's tiles start at its own first row, so its matrix is decoded once for each 32 of its rows. These threads do
// the tiles that start in their window of 32 rows.

threadgroup float inputs[32 * 32];  // [row][input]
threadgroup float decoded[32 * 64]; // [input][output], and at the end [row][output]

uint own = thread_index_in_threadgroup, team = simdgroup_index_in_threadgroup;
uint rows = sizes[0], outputs = uint(weights_shape[1]), runs = gguf::runs_in(weights_shape[2]);
uint window = threadgroup_position_in_grid.x * 32, column = own % 64, part = own / 64;
uint output = threadgroup_position_in_grid.y * 64 + column;

uint start = 0; // of the slot that the window opens with
for (uint end = window; start < end;) {
    uint middle = (start + end) / 2;
    if (slots[middle] < slots[window]) start = middle + 1;
    else end = middle;
}
uint first = window, taken = start + (window - start + 31) / 32 * 32; // an earlier window's tile may reach this far
while (first < rows && first < taken && slots[first] == slots[window]) first++;

while (first < rows && first < window + 32) {
    uint slot = slots[first], count = 1;
    while (count < 32 && first + count < rows && slots[first + count] == slot) count++;
    size_t weight_row = size_t(slot) * outputs + (output < outputs ? output : outputs - 1);
    const device uchar *blocks = weights + weight_row * size_t(weights_shape[2]);
    const device T *eight = x + size_t(first + (own / 4 < count ? own / 4 : count - 1)) * runs * 16 + own % 4 * 8;

    simdgroup_float8x8 sums[4][2];
    for (uint m = 0; m < 4; m++)
        for (uint n = 0; n < 2; n++) sums[m][n] = make_filled_simdgroup_matrix<float, 8, 8>(0.0f);

    for (uint done = 0; done < runs; done += 2) {
        gguf::Run run = gguf::decode(blocks, done + part, codebook);
        threadgroup_barrier(mem_flags::mem_threadgroup);
#pragma clang loop unroll(full)
        for (uint k = 0; k < 16; k++)
            decoded[(part * 16 + k) * 64 + column] = run.codes[k / 4][k % 4] * run.scale + run.bias;
        for (uint k = 0; k < 8; k++) inputs[own * 8 + k] = float(eight[done * 16 + k]);
        threadgroup_barrier(mem_flags::mem_threadgroup);

        for (uint k = 0; k < 32; k += 8) {
            simdgroup_float8x8 left, right[2];
            for (uint n = 0; n < 2; n++) simdgroup_load(right[n], decoded + k * 64 + team * 16 + n * 8, 64);
#pragma clang loop unroll(full)
            for (uint m = 0; m < 4; m++) {
                if (m * 8 < count) {
                    simdgroup_load(left, inputs + m * 8 * 32 + k, 32);
                    for (uint n = 0; n < 2; n++) simdgroup_multiply_accumulate(sums[m][n], left, right[n], sums[m][n]);
                }
            }
        }
    }

    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint m = 0; m < 4; m++)
        for (uint n = 0; n < 2; n++) simdgroup_store(sums[m][n], decoded + m * 8 * 64 + team * 16 + n * 8, 64);
    threadgroup_barrier(mem_flags::mem_threadgroup);
    for (uint r = part; r < count && output < outputs; r += 2)
        y[size_t(first + r) * outputs + output] = static_cast<T>(decoded[r * 64 + column]);
    first += count;
}
