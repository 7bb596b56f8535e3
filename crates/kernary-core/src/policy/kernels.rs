//! The kernels that `force` and `forbid` rule out.

use super::{FORBID, FORCE, Origin, Policy, nearest};
use crate::Result;
use crate::backend::KernelDef;

/// For each of `kernels`, the refusal that `policy` makes it give, if any.
pub(crate) fn exclusions(
    policy: &Policy,
    target: &str,
    kernels: &[KernelDef],
) -> Result<Vec<Option<String>>> {
    let (forced, forbidden) =
        (named(policy, FORCE, target, kernels)?, named(policy, FORBID, target, kernels)?);
    let exclusion = |kernel: &KernelDef| {
        let name = kernel.name();
        let [own_force, own_ban] =
            [&forced, &forbidden].map(|list| list.iter().find(|(listed, _)| listed.name() == name));
        match (own_force, own_ban) {
            (Some(_), Some((_, origin))) => {
                Err(origin.error(format_args!("{name} is in both `{FORCE}` and `{FORBID}`")))
            }
            (Some(_), None) => Ok(None),
            (None, Some((_, origin))) => Ok(Some(format!("is forbidden by the policy ({origin})"))),
            (None, None) => {
                let rival = forced.iter().find(|(rival, _)| rival.op() == kernel.op());
                Ok(rival.map(|(rival, origin)| {
                    format!("gives way to {}, which the policy forces ({origin})", rival.name())
                }))
            }
        }
    };
    kernels.iter().map(exclusion).collect()
}

/// The kernels that the list `key` names, each with the origin of its item. Every item must name some.
fn named<'a>(
    policy: &'a Policy,
    key: &str,
    target: &str,
    kernels: &'a [KernelDef],
) -> Result<Vec<(&'a KernelDef, &'a Origin)>> {
    let mut found = Vec::new();
    for (item, origin) in policy.get(key).into_iter().flat_map(|setting| setting.given.items()) {
        let (pattern, before) = (glob::Pattern::new(item).ok(), found.len());
        let fitting =
            kernels.iter().filter(|kernel| pattern.as_ref().is_some_and(|p| p.matches(kernel.name())));
        found.extend(fitting.map(|kernel| (kernel, origin)));
        if found.len() == before {
            let hint = nearest(item, kernels.iter().map(KernelDef::name));
            return Err(
                origin.error(format_args!("`{key}` holds {item:?}, but {target} has no such kernel{hint}"))
            );
        }
    }
    Ok(found)
}
