//! The Intel Gaudi backend of kernary.
