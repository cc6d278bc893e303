// For the kernels that read what a sequence keeps: its recurrent state, or its keys and values.

// The number of channels, out of `size`, that each of a SIMD group's lanes holds.
#define PER_LANE(size) (((size) + 31) / 32)
