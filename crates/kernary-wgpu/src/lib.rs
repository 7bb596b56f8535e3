//! The wgpu backend of kernary.
