// The entry point of a kernel that uses no subgroups.
//
// Imports: start
// Host: THREADS

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) id: vec3u,
    @builtin(num_workgroups) grid: vec3u,
    @builtin(local_invocation_index) index: u32,
) {
    thread = index;
    start(id, grid);
}
