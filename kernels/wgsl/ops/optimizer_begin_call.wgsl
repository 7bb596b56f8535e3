// Advances the call's count of steps.
//
// Imports: ops/optimizer_begin

fn run(workgroup: u32) { begin(0u); }
