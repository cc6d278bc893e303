// Orders each row's experts by score. An expert's place is the number of those that come before it, so no step waits
// for another. Equal scores keep their order, as in MLX's merge sort.
//
//   scores [rows, experts]   sizes: experts, at most 1024   ->   order [rows, experts] of uint

threadgroup uint keys[1024];

uint count = sizes[0], step = threads_per_threadgroup.x;
size_t row = size_t(threadgroup_position_in_grid.y) * count;
for (uint own = thread_index_in_threadgroup; own < count; own += step)
    keys[own] = router::key_of(float(scores[row + own]));
threadgroup_barrier(mem_flags::mem_threadgroup);

for (uint own = thread_index_in_threadgroup; own < count; own += step) {
    uint key = keys[own], place = 0;
    for (uint other = 0; other < count; other++) place += uint(keys[other] < key || (keys[other] == key && other < own));
    order[row + place] = own;
}
