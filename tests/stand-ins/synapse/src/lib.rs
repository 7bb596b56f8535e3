//! A strict stand-in for Synapse, for tests.
