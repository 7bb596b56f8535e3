//! The ROCm backend of kernary.
