//! A strict stand-in for Intel's `libSynapse.so`, for tests. It interprets graphs on the CPU.
//!
//! Its declarations and arithmetic follow the Synapse 1.21 headers, the runtime's published source and Intel's
//! PyTorch bridge, and share nothing with any backend. It rejects what Synapse is known to reject, and more:
//!
//! - Only the kernels in `kernels/` exist, each with exact operands, dtypes, sizes and parameters.
//! - Work runs only when it is waited for, so a missing wait, or a buffer or recipe freed too early, shows.
//! - Nodes that nothing orders run in a new order at each launch.
//! - The host cannot dereference a device address. New memory and the workspace hold NaN.
//! - Handles and addresses are never reused, and every range and index is checked.
//! - Integer arithmetic that overflows fails the launch, since a card may wrap or saturate.
//! - Deprecated functions are not exported.
//!
//! Each node computes in f64 and rounds once to its output's dtype. As on a card, `div` multiplies by a reciprocal,
//! that and the square roots are not correctly rounded, and Gaudi 2 flushes subnormal numbers. A pass says nothing
//! of a card's last bits, memory use or speed, nor that the real compiler accepts a graph.
//!
//! It also has HCCL's four collectives. Their ranks are threads that share the card, each with its own stream.
//!
//! | Variable | Meaning | Default |
//! | --- | --- | --- |
//! | `SYNAPSE_STAND_IN_TARGET` | `gaudi2` or `gaudi3` | `gaudi2` |
//! | `SYNAPSE_STAND_IN_VERSION` | the version that it reports; before 1.21 it keeps no last error, and before 1.20 HCCL takes no i32 | `1.21.0` |
//! | `SYNAPSE_STAND_IN_CARDS` | how many cards there are | 1 |
//! | `SYNAPSE_STAND_IN_MEMORY` | bytes on a card | 4 GiB |
//! | `SYNAPSE_STAND_IN_FP32_LIMITED` | if set, the card has no f32 product | |
//! | `SYNAPSE_STAND_IN_SATURATES` | if set, a planted fault: the sum of two i32 stops at the range of an i16 | |
//! | `SYNAPSE_STAND_IN_WITHOUT` | kernels that are missing, as prefixes separated by commas | |
//! | `SYNAPSE_STAND_IN_FAIL` | `function:n:status` fails the nth call of a function | |
//! | `GC_KERNEL_PATH` | as in Synapse, there are no vector kernels unless it is set | |

mod abi;
mod array;
mod dtype;
mod exports;
mod graph;
mod handles;
mod kernels;
mod launch;
mod memory;
mod queue;
mod recipe;
mod recipe_file;
mod refusal;
mod runtime;
mod settings;
#[cfg(test)]
mod tests;
