//! The kernels that `force` and `forbid` rule out.

use super::{FORBID, FORCE, Origin, Policy, nearest};
use crate::Result;
use crate::backend::KernelDef;

/// Kernels of the first release that a formula has replaced, which a stored policy may still name.
const RETIRED: &str = "
    add_layer_norm/wide add_layer_norm_backward/wide add_rms_norm/wide add_rms_norm_backward/wide
    embedding_backward/owner geglu/fused geglu/quads
    geglu/vector geglu_backward/fused geglu_backward/quads geglu_backward/vector jsd/quads jsd/vector kl_div/quads
    kl_div/vector layer_norm/team layer_norm/wide layer_norm_backward/wide rms_norm/team rms_norm/wide
    rms_norm_backward/wide softmax/narrow softmax_backward/narrow softmax_backward/on_chip softmax_backward/streamed
    swiglu/vector swiglu_backward/vector";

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

/// The kernels that the list `key` names, each with the origin of its item. Every item must name some, or a retired one.
fn named<'a>(
    policy: &'a Policy,
    key: &str,
    target: &str,
    kernels: &'a [KernelDef],
) -> Result<Vec<(&'a KernelDef, &'a Origin)>> {
    let mut found = Vec::new();
    for (item, origin) in policy.get(key).into_iter().flat_map(|setting| setting.given.items()) {
        let (pattern, before) = (glob::Pattern::new(item).ok(), found.len());
        let fits = |name| pattern.as_ref().is_some_and(|pattern| pattern.matches(name));
        found.extend(kernels.iter().filter(|kernel| fits(kernel.name())).map(|kernel| (kernel, origin)));
        if found.len() == before && RETIRED.split_whitespace().any(fits) {
            log::warn!(
                "`{key}` holds {item:?}, which has no effect, since {target} no longer has that kernel ({origin})"
            );
        } else if found.len() == before {
            let hint = nearest(item, kernels.iter().map(KernelDef::name));
            return Err(
                origin.error(format_args!("`{key}` holds {item:?}, but {target} has no such kernel{hint}"))
            );
        }
    }
    Ok(found)
}
