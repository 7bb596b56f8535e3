//! What a policy sets on Gaudi.

use kernary_core::Result;
use kernary_core::backend::{PolicyDefaults, cannot_apply};
use kernary_core::policy::{GradientCollective, Overrides, Policy};

use crate::configuration::Configuration;

const GRAPH_COMPILER: &str = "graph_compiler";
const UNSAFE_GRAPH_COMPILER: &str = "unsafe_graph_compiler";

/// Switches of optimization passes, from `habana_global_conf.cpp` in Synapse 1.16. Each has one default for every
/// generation, so the value that is read before a compilation is the right one to put back.
const SAFE_SETTINGS: &[&str] = &[
    "RUN_TPC_FUSER=true",
    "RUN_TPC_FUSER=false",
    "ENABLE_MAX_PATH_SCHEDULE=true",
    "ENABLE_MAX_PATH_SCHEDULE=false",
    "ENABLE_REMOVE_REDUNDANT_MEMCPY=true",
    "ENABLE_REMOVE_REDUNDANT_MEMCPY=false",
    "DISABLE_PARALLELISM=true",
    "DISABLE_PARALLELISM=false",
    "DETERMINISTIC_MODE=0",
    "DETERMINISTIC_MODE=1",
    "DETERMINISTIC_MODE=2",
];

pub(crate) fn resolve(overrides: &Overrides) -> Result<(Policy, Configuration)> {
    let why_none = "Synapse keeps Intel's own settings, since no other has been measured on a card.";
    let why_all_reduce = "Intel turned reduce-scatter off for Flan-T5 under ZeRO-3 on 8 cards, where it was slower \
                          (optimum-habana #908, Synapse 1.16). That is one workload: `auto` measures yours.";
    let policy = PolicyDefaults::new("hpu")
        .options(GRAPH_COMPILER, SAFE_SETTINGS, why_none)
        .collective(GradientCollective::AllReduce, why_all_reduce)
        .collective_timeout()
        .first_use_check()
        .resolve(overrides)?;
    let mut configuration = Configuration::default();
    for setting in [GRAPH_COMPILER, UNSAFE_GRAPH_COMPILER].into_iter().filter_map(|key| policy.get(key)) {
        for item in setting.value().as_list().unwrap_or_default() {
            configuration.add(item).map_err(|why| cannot_apply(setting, why))?;
        }
    }
    Ok((policy, configuration))
}
