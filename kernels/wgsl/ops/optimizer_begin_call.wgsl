fn run(workgroup: u32) { begin(0u); }
