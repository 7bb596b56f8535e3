// From an entry point to the kernel.
//
// Imports: prelude
// Host: p.workgroups, view_tensors
// Importer: fn run(workgroup: u32)

// More workgroups than fit one dimension come as several rows of them.
fn start(id: vec3u, grid: vec3u) {
    let workgroup = id.y * grid.x + id.x;
    if workgroup >= p.workgroups { return; }
    view_tensors();
    run(workgroup);
}
