//! A stand-in for HIP that runs kernel source on the CPU, for tests.
