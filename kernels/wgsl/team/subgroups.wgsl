// Reductions within subgroups of any size from 4, then through workgroup memory if a team has several.

var<private> subgroup_size: u32;
// Reductions alternate between two boxes, so that one barrier each is enough.
var<private> box: u32;
var<workgroup> mail: array<vec3f, THREADS / 2u>;

// Threads are numbered by their subgroups, which need not follow the local index.
@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_size) size: u32,
    @builtin(subgroup_invocation_id) lane: u32,
) {
    subgroup_size = size;
    thread = subgroup * size + lane;
    start(id, grid);
}

// Over each run of `span` lanes. NVIDIA's driver makes subgroupAdd a call, which waits for every load in flight.
fn butterfly(own: vec3f, span: u32, count: u32, takes_max: bool) -> vec3f {
    var x = own;
    // Turns: 7
    for (var gap = 1u; gap < span; gap *= 2u) {
        var other = vec3(subgroupShuffleXor(x.x, gap), 0.0, 0.0);
        if count > 1u { other.y = subgroupShuffleXor(x.y, gap); }
        if count > 2u { other.z = subgroupShuffleXor(x.z, gap); }
        x = combine(x, other, takes_max);
    }
    return x;
}

fn team_reduce(own: vec3f, count: u32, takes_max: bool) -> vec3f {
    var x = butterfly(own, min(TEAM, subgroup_size), count, takes_max);
    if TEAM <= subgroup_size { return x; }
    if thread % subgroup_size == 0u { mail[box + thread / subgroup_size] = x; }
    workgroupBarrier();
    let subgroups = TEAM / subgroup_size;
    let span = min(subgroups, subgroup_size);
    let first = box + thread / TEAM * subgroups + thread % span;
    x = mail[first];
    // Turns: TEAM / 16u
    for (var i = span; i < subgroups; i += span) { x = combine(x, mail[first + i], takes_max); }
    box = THREADS / 4u - box;
    return butterfly(x, span, count, takes_max);
}
