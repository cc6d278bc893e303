// Decodes chosen rows of a stack, counted through all its matrices. A thread does one run.
//
//   numbers [rows]   weights [slots, height, row bytes]   ->   y [rows, inputs] of T

uint at = thread_position_in_grid.x, row = thread_position_in_grid.y;
uint number = numbers[row], last = uint(weights_shape[0]) * uint(weights_shape[1]) - 1;

gguf::Run run = gguf::decode(weights + size_t(number < last ? number : last) * size_t(weights_shape[2]), at, codebook);
size_t start = (size_t(row) * gguf::runs_in(weights_shape[2]) + at) * 16;
for (uint k = 0; k < 16; k++) y[start + k] = static_cast<T>(run.codes[k / 4][k % 4] * run.scale + run.bias);
