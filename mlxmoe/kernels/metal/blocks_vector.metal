// Multiplies each row by the matrix in its slot. A SIMD group makes OUTPUTS outputs of one row. Its lanes take
// neighbouring runs, so that they load neighbouring bytes, and each keeps its 16 inputs for all those outputs.
//
//   x [rows / repeats, inputs]   slots [rows]   weights, gates [slots, height, row bytes]   sizes: outputs, repeats
//   ->   y [rows, outputs] of T
//
// If GATED, y is silu(gate) * up. Up is the first rows of `weights` and gate the last of `gates`, which may be one array.

uint lane = thread_index_in_simdgroup, row = threadgroup_position_in_grid.x, outputs = sizes[0];
uint first = (threadgroup_position_in_grid.y * 2 + simdgroup_index_in_threadgroup) * OUTPUTS;
if (first >= outputs) return;

uint runs = gguf::runs_in(weights_shape[2]), height = uint(weights_shape[1]), row_bytes = uint(weights_shape[2]);
size_t start = (size_t(slots[row]) * height + first) * row_bytes;
const device uchar *up_rows = weights + start;
const device uchar *gate_rows = gates + start + size_t(height - outputs) * row_bytes;
const device T *inputs = x + size_t(row / sizes[1]) * runs * 16;

float up[OUTPUTS], gate[OUTPUTS];
uint offsets[OUTPUTS];
for (uint n = 0; n < uint(OUTPUTS); n++) { // the last group repeats its last output, so that the loop has no branch
    offsets[n] = (first + n < outputs ? n : outputs - 1 - first) * row_bytes;
    up[n] = 0.0f;
    gate[n] = 0.0f;
}
for (uint run = lane; run < runs; run += 32) {
    float4 values[4];
    for (uint k = 0; k < 4; k++) {
        const device T *four = inputs + run * 16 + k * 4;
        values[k] = float4(float(four[0]), float(four[1]), float(four[2]), float(four[3]));
    }
    float total = dot(values[0] + values[1] + values[2] + values[3], float4(1.0f));
#pragma clang loop unroll(full)
    for (int n = 0; n < OUTPUTS; n++) {
        up[n] += gguf::times(gguf::decode(up_rows + offsets[n], run, codebook), values, total);
        if (GATED) gate[n] += gguf::times(gguf::decode(gate_rows + offsets[n], run, codebook), values, total);
    }
}
for (uint n = 0; n < uint(OUTPUTS); n++) {
    float result = simd_sum(up[n]);
    if (GATED) {
        float sum = simd_sum(gate[n]), small = metal::exp(-metal::abs(sum)); // which cannot overflow
        result *= sum * (sum < 0.0f ? small : 1.0f) / (1.0f + small);
    }
    if (lane == 0 && first + n < outputs) y[size_t(row) * outputs + first + n] = static_cast<T>(result);
}
