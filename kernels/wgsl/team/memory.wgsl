// Reductions as a tree in workgroup memory.
//
// Imports: team/team
// Host: TEAM, THREADS

var<workgroup> partials: array<vec3f, THREADS>;

fn reduce_in_memory(own: vec3f, takes_max: bool) -> vec3f {
    workgroupBarrier();
    partials[thread] = own;
    workgroupBarrier();
    // Iterations: 10
    for (var gap = TEAM / 2u; gap > 0u; gap /= 2u) {
        if member() < gap { partials[thread] = combine(partials[thread], partials[thread + gap], takes_max); }
        workgroupBarrier();
    }
    return partials[thread - member()];
}
