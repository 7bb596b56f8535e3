// Reductions within subgroups of any size from 4, then through workgroup memory if a team has several.
//
// A subgroup may have fewer threads than its size, and wgpu cannot ask for full ones. They are all full just when their
// sizes add up to the workgroup's. Otherwise the workgroup does without them.
//
// Imports: start, team/memory
// Host: TEAM, THREADS

var<private> subgroup_size: u32;
var<private> subgroups_are_full: bool;
// Reductions alternate between two regions of `partials`, so that one barrier each is enough.
var<private> region: u32;

// Threads are numbered by their subgroups, which need not follow the local index.
@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) index: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    subgroup_size = size;
    subgroups_are_full = subgroups * size == THREADS;
    thread = select(index, subgroup * size + lane, subgroups_are_full);
    start(id, grid);
}

// Over each run of `span` lanes. NVIDIA's driver makes subgroupAdd a call, which waits for every load in flight.
fn butterfly(own: vec3f, span: u32, count: u32, takes_max: bool) -> vec3f {
    var x = own;
    // Iterations: 7
    for (var gap = 1u; gap < span; gap *= 2u) {
        var other = vec3(subgroupShuffleXor(x.x, gap), 0.0, 0.0);
        if count > 1u { other.y = subgroupShuffleXor(x.y, gap); }
        if count > 2u { other.z = subgroupShuffleXor(x.z, gap); }
        x = combine(x, other, takes_max);
    }
    return x;
}

fn team_reduce(own: vec3f, count: u32, takes_max: bool) -> vec3f {
    if !subgroups_are_full { return reduce_in_memory(own, takes_max); }
    var x = butterfly(own, min(TEAM, subgroup_size), count, takes_max);
    if TEAM <= subgroup_size { return x; }
    if thread % subgroup_size == 0u { partials[region + thread / subgroup_size] = x; }
    workgroupBarrier();
    let subgroups = TEAM / subgroup_size;
    let span = min(subgroups, subgroup_size);
    let first = region + thread / TEAM * subgroups + thread % span;
    x = partials[first];
    // Iterations: TEAM / 16u
    for (var i = span; i < subgroups; i += span) { x = combine(x, partials[first + i], takes_max); }
    region = THREADS / 4u - region;
    return butterfly(x, span, count, takes_max);
}
