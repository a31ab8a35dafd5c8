// Selection of the splits that pruning keeps. The counterpart of backends/cpu/pruning.py.
#include "levels.cuh"
#include "ordered_bits.cuh"

// A binary heap of splits. The top has the highest priority, and among ties the lowest index.
struct Frontier {
    i32* splits;
    const f64* priority;
    i32 size;

    __device__ __forceinline__ bool precedes(i32 split, i32 other) const {
        const f64 first = priority[split], second = priority[other];
        return first > second || (first == second && split < other);
    }
    __device__ __forceinline__ void push(i32 split) {
        i32 position = size++;
        for (; position > 0 && precedes(split, splits[(position - 1) / 2]);
             position = (position - 1) / 2)
            splits[position] = splits[(position - 1) / 2];
        splits[position] = split;
    }
    __device__ __forceinline__ i32 pop() {
        const i32 top = splits[0], last = splits[--size];
        i64 position = 0;
        for (i64 child = 1; child < size; child = 2 * position + 1) {
            child += child + 1 < size && precedes(splits[child + 1], splits[child]);
            if (!precedes(splits[child], last)) break;
            splits[position] = splits[child];
            position = child;
        }
        splits[position] = last;
        return top;
    }
};

// Returns how many of `count` keys exceed `threshold`. All threads of the block must call it.
__device__ __forceinline__ i32 count_above(const i64* keys, i32 count, i64 threshold) {
    __shared__ i32 total;
    __syncthreads();
    if (threadIdx.x == 0) total = 0;
    __syncthreads();
    i32 thread_total = 0;
    for (i64 index = threadIdx.x; index < count; index += blockDim.x)
        thread_total += keys[index] > threshold;
    if (thread_total) atomicAdd(&total, thread_total);
    __syncthreads();
    return total;
}

// Best-first growth takes splits in the order of their bottleneck: the lowest priority on the path
// from the root. The block finds the bottleneck of the first rejected split by bisection, and one
// thread runs the sequential algorithm only on the splits that tie with it.
extern "C" __global__ void __launch_bounds__(LEVEL_THREADS)
    select_best_first(Levels levels, const f64* priority, i32 max_splits, i64* bottleneck,
                      i32* heap, u8* keep_mask) {
    __shared__ i32 tied_count;
    const Tree tree = get_tree(levels);
    priority += tree.first_split;
    bottleneck += tree.first_split;
    heap += tree.first_split;
    keep_mask += tree.first_split;
    if (tree.n_splits <= max_splits) {
        for (i64 split = threadIdx.x; split < tree.n_splits; split += blockDim.x)
            keep_mask[split] = 1;
        return;
    }
    visit_top_down(levels, tree, [&](i32 split, i32 depth) {
        const i64 key = max(to_ordered(priority[split]), 0LL);
        bottleneck[split] = depth ? min(bottleneck[split], key) : key;
        for (i32 direction = 0; direction < 2; direction++) {
            const i32 child = tree.get_child(split, direction);
            if (child >= 0) bottleneck[child] = bottleneck[split];
        }
    });
    i64 threshold = 0;
    for (i64 upper = bottleneck[0]; threshold < upper;) {
        const i64 midpoint = threshold + (upper - threshold) / 2;
        if (count_above(bottleneck, tree.n_splits, midpoint) <= max_splits) upper = midpoint;
        else threshold = midpoint + 1;
    }
    if (threadIdx.x == 0) {
        tied_count = bottleneck[0] == threshold;
        heap[0] = 0;
    }
    const i32 kept_count = count_above(bottleneck, tree.n_splits, threshold);
    for (i64 split = threadIdx.x; split < tree.n_splits; split += blockDim.x) {
        keep_mask[split] = bottleneck[split] > threshold;
        for (i32 direction = 0; bottleneck[split] > threshold && direction < 2; direction++) {
            const i32 child = tree.get_child((i32)split, direction);
            if (child >= 0 && bottleneck[child] == threshold)
                heap[atomicAdd(&tied_count, 1)] = child;
        }
    }
    __syncthreads();
    if (threadIdx.x > 0) return;
    Frontier frontier{heap, priority, 0};
    while (frontier.size < tied_count) frontier.push(heap[frontier.size]);
    for (i32 count = kept_count; count < max_splits; count++) {
        const i32 split = frontier.pop();
        keep_mask[split] = 1;
        for (i32 direction = 0; direction < 2; direction++) {
            const i32 child = tree.get_child(split, direction);
            if (child >= 0 && bottleneck[child] == threshold) frontier.push(child);
        }
    }
}

// Arrays of shape (splits,). A branch is a split with the descendants that are pruned with it.
struct Branches {
    f64* gain;
    f64* alpha;
    i32* size;
    i32* first;  // the children in a skew heap
    i32* second;
};

// Returns the root of the union of two skew max-heaps. -1 is the empty heap.
__device__ __forceinline__ i32 meld_heaps(i32 heap, i32 other, const f64* key, i32* first,
                                          i32* second) {
    if (heap < 0 || other < 0) return max(heap, other);
    const i32 root = key[heap] < key[other] ? other : heap;
    other = root == heap ? other : heap;
    for (heap = root; other >= 0;) {
        i32 child = second[heap];
        second[heap] = first[heap];
        if (child < 0 || key[child] < key[other]) {
            const i32 smaller = child;
            child = other;
            other = smaller;
        }
        first[heap] = child;
        heap = child;
    }
    return root;
}

// The heaps of disjoint subtrees are independent, so a level's splits are merged concurrently.
extern "C" __global__ void __launch_bounds__(LEVEL_THREADS)
    select_by_alpha(Levels levels, const f64* split_gain, const f64* weight, f64 ccp_alpha,
                    Branches branches, u8* keep_mask) {
    const Tree tree = get_tree(levels);
    f64* gain = branches.gain + tree.first_split;
    f64* alpha = branches.alpha + tree.first_split;
    i32* size = branches.size + tree.first_split;
    i32* first = branches.first + tree.first_split;
    i32* second = branches.second + tree.first_split;
    keep_mask += tree.first_split;
    visit_bottom_up(levels, tree, [&](i32 split, i32) {
        const i32 left = max(tree.get_child(split, 0), -1);
        i32 heap = meld_heaps(left, max(tree.get_child(split, 1), -1), alpha, first, second);
        gain[split] = split_gain[tree.first_split + split] / weight[tree.first_split];
        alpha[split] = gain[split];
        size[split] = 1;
        while (heap >= 0 && alpha[heap] >= alpha[split]) {
            gain[split] += gain[heap];
            size[split] += size[heap];
            alpha[split] = gain[split] / size[split];
            alpha[heap] = __longlong_as_double(INFINITY_64);
            heap = meld_heaps(first[heap], second[heap], alpha, first, second);
        }
        first[split] = heap;
        second[split] = -1;
    });
    visit_top_down(levels, tree, [&](i32 split, i32 depth) {
        keep_mask[split] = (depth == 0 || keep_mask[split]) && alpha[split] > ccp_alpha;
        for (i32 direction = 0; direction < 2; direction++) {
            const i32 child = tree.get_child(split, direction);
            if (child >= 0) keep_mask[child] = keep_mask[split];
        }
    });
}
