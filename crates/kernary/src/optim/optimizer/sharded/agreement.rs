//! What the ranks must have in common.

use crate::collective::Communicator;
use crate::optim::optimizer::Settings;
use crate::optim::{Builder, Config};
use crate::{Result, View};

/// The `outcome` of work that each rank did alone, unless it failed on any. So none waits for one that has given up.
pub(super) fn together<C: Config, T>(ranks: &Communicator, work: &str, outcome: Result<T>) -> Result<T> {
    let verdict =
        outcome.as_ref().map_or_else(|error| format!("a failure ({error})"), |_| "a success".into());
    let agreed = ranks.agree(C::OP.name(), [(work, verdict)]);
    outcome.and_then(|value| agreed.map(|()| value))
}

/// On all that decides the buckets and the state.
pub(super) fn on_set_up<C: Config>(
    ranks: &Communicator,
    builder: &Builder<C>,
    params: &[(View<'_>, usize)],
) -> Result<()> {
    let Builder { configs, pure_bf16, rounding_seed, amsgrad, names } = builder.clone();
    let mut facts = vec![
        ("optimizer".into(), C::OP.name().into()),
        ("pure_bf16".into(), pure_bf16.to_string()),
        ("amsgrad".into(), amsgrad.to_string()),
    ];
    let described = |(param, group): &(View<'_>, usize)| format!("{} in group {group}", param.layout());
    facts.extend((0..).map(|index| format!("params[{index}]")).zip(params.iter().map(described)));
    facts.extend((0..).map(|index| format!("names[{index}]")).zip(names.unwrap_or_default()));
    facts.extend(of_settings(&Settings { configs, loss_scale: 1.0, skip_non_finite: false, rounding_seed }));
    let policy = ranks.device().target().policy().settings();
    facts.extend(policy.iter().map(|setting| (setting.key().into(), setting.value().to_string())));
    ranks.agree(C::OP.name(), facts)
}

pub(super) fn on_settings<C: Config>(ranks: &Communicator, settings: &Settings<C>) -> Result<()> {
    ranks.agree(C::OP.name(), of_settings(settings))
}

fn of_settings<C: Config>(settings: &Settings<C>) -> Vec<(String, String)> {
    let Settings { configs, loss_scale, skip_non_finite, rounding_seed } = settings;
    let mut facts = vec![
        ("loss_scale".into(), loss_scale.to_string()),
        ("skip_non_finite".into(), skip_non_finite.to_string()),
        ("stochastic_rounding".into(), rounding_seed.map_or("off".into(), |seed| seed.to_string())),
    ];
    for (index, config) in configs.iter().enumerate() {
        // Field by field, so that an error names the one that differs.
        let record = config.to_record().ok().and_then(|record| serde_json::to_value(record).ok());
        let fields = record.iter().filter_map(|record| record.as_object()).flatten();
        facts.extend(fields.map(|(field, value)| (format!("configs[{index}].{field}"), value.to_string())));
    }
    facts
}
