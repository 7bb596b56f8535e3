//! A backend's settings, and what each accepts.

use std::fmt::Display;
use std::ops::RangeInclusive;

use super::overrides::Entry;
use super::setting::Given;
use super::{
    BUCKET_BYTES, COLLECTIVE_TIMEOUT, DEFAULT_BUCKET_BYTES, DEFAULT_TIMEOUT_SECONDS, FIRST_USE_CHECK, FORBID,
    FORCE, GRADIENT_COLLECTIVE, GradientCollective, Origin, Overrides, Policy, Setting, UNSAFE_PREFIX, Value,
    nearest,
};
use crate::{Error, Result};

/// The settings that a backend has, each with its default and the reason for that.
///
/// `force` and `forbid` are always among them. A key that a backend does not list is an error in its section.
///
/// ```
/// use kernary_core::backend::{PolicyDefaults, compiler_options};
/// use kernary_core::policy::Overrides;
///
/// let defaults = PolicyDefaults::new("mine").options("flags", &["-O#"], "The compiler's own are the fastest.");
/// let policy = defaults.resolve(&Overrides::new().set("mine", "flags", ["-O2"]))?;
/// assert_eq!(compiler_options(&policy, "flags"), ["-O2"]);
/// # Ok::<(), kernary_core::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct PolicyDefaults {
    backend: &'static str,
    settings: Vec<(Setting, Rule)>,
}

#[derive(Clone, Debug)]
enum Rule {
    Word(&'static [&'static str]),
    /// A number in the range, or the default if that is a word.
    Count(RangeInclusive<usize>),
    Options(&'static [&'static str]),
    UncheckedOptions,
    /// Checked by the target, which knows their names.
    Kernels,
}

impl PolicyDefaults {
    /// `backend` names the section that overrides them.
    pub fn new(backend: &'static str) -> Self {
        Self { backend, settings: Vec::new() }
            .add(FORCE, [].into(), Rule::Kernels, "Each call takes the first kernel that accepts it.")
            .add(FORBID, [].into(), Rule::Kernels, "A kernel refuses by itself the calls that it cannot run.")
    }

    fn add(mut self, key: &str, default: Value, rule: Rule, reason: &'static str) -> Self {
        let given = Given::new(default.clone(), Origin::Default);
        self.settings.push((Setting { key: key.into(), given, default, reason }, rule));
        self
    }

    /// A setting that is one of `words`.
    pub fn word(
        self,
        key: &str,
        default: &str,
        words: &'static [&'static str],
        reason: &'static str,
    ) -> Self {
        self.add(key, default.into(), Rule::Word(words), reason)
    }

    /// A number in `range`. The default may be a word, such as `auto`.
    pub fn count(
        self,
        key: &str,
        default: impl Into<Value>,
        range: RangeInclusive<usize>,
        reason: &'static str,
    ) -> Self {
        self.add(key, default.into(), Rule::Count(range), reason)
    }

    /// Two lists of options for a compiler, both empty by default, which [`compiler_options`] joins.
    ///
    /// `key` takes only those in `safe`, where a last `#` stands for a number. None of them may let a kernel touch
    /// more than its operands. `unsafe_` and then `key` takes any.
    pub fn options(self, key: &str, safe: &'static [&'static str], reason: &'static str) -> Self {
        let warning = "These reach the compiler unchecked, and can make kernels that break memory safety.";
        self.add(key, [].into(), Rule::Options(safe), reason).add(
            &format!("{UNSAFE_PREFIX}{key}"),
            [].into(),
            Rule::UncheckedOptions,
            warning,
        )
    }

    /// `gradient_collective` and `bucket_bytes`, for a backend whose devices can be ranks.
    pub fn collective(self, default: GradientCollective, reason: &'static str) -> Self {
        let why_this_size = "25 MiB, as in PyTorch's DDP. It has not been tuned on several devices.";
        self.word(GRADIENT_COLLECTIVE, default.name(), &GradientCollective::NAMES, reason).count(
            BUCKET_BYTES,
            DEFAULT_BUCKET_BYTES,
            4..=isize::MAX as usize,
            why_this_size,
        )
    }

    /// [`collective`](Self::collective), for a backend with no evidence against reduce-scatter.
    pub fn usual_collective(self) -> Self {
        let reason = "A rank needs only its shard of the sum, which takes half the traffic of an all-reduce.";
        self.collective(GradientCollective::ReduceScatter, reason)
    }

    /// `collective_timeout_seconds`, for a backend that lends its queue to a vendor's collectives.
    #[doc(hidden)]
    pub fn collective_timeout(self) -> Self {
        let reason = "Ten minutes, as in PyTorch. A rank that has died often looks like one that is slow.";
        self.count(COLLECTIVE_TIMEOUT, DEFAULT_TIMEOUT_SECONDS, 1..=i32::MAX as usize, reason)
    }

    /// `first_use_check`, for a backend that the `kernary` crate opens.
    #[doc(hidden)]
    pub fn first_use_check(self) -> Self {
        let reason =
            "A kernel proves itself on a small case, unless it has passed the tests on such hardware.";
        self.word(FIRST_USE_CHECK, "auto", &["auto", "always", "never"], reason)
    }

    /// The defaults with the backend's section of `overrides`, or the first mistake in that.
    pub fn resolve(mut self, overrides: &Overrides) -> Result<Policy> {
        for entry in overrides.entries.iter().filter(|entry| entry.backend == self.backend) {
            let Some((setting, rule)) = self.settings.iter_mut().find(|(known, _)| known.key == entry.key)
            else {
                let keys = Vec::from_iter(self.settings.iter().map(|(setting, _)| setting.key()));
                let (Entry { backend, key, given, .. }, hint) = (entry, nearest(&entry.key, keys.clone()));
                let message = format!("{backend} has no setting `{key}`, only {keys:?}{hint}");
                return Err(given.origin.error(message));
            };
            rule.check(entry, &setting.default)?;
            setting.given = entry.given.clone();
        }
        Ok(self.unchanged())
    }

    pub(crate) fn unchanged(self) -> Policy {
        Policy {
            backend: self.backend,
            settings: self.settings.into_iter().map(|(setting, _)| setting).collect(),
        }
    }
}

/// The items of the list that [`PolicyDefaults::options`] made for `key`, and then those of its unsafe twin.
pub fn compiler_options(policy: &Policy, key: &str) -> Vec<String> {
    let lists = [key, &format!("{UNSAFE_PREFIX}{key}")].map(|key| policy.get(key)?.value().as_list());
    lists.into_iter().flatten().flatten().cloned().collect()
}

/// The error for a valid setting that this device cannot obey. `why` reads on from "but".
pub fn cannot_apply(setting: &Setting, why: impl Display) -> Error {
    setting.origin().error(format_args!("`{}` is {}, but {why}", setting.key, setting.value()))
}

impl Rule {
    fn check(&self, entry: &Entry, default: &Value) -> Result<()> {
        let Entry { key, given, .. } = entry;
        let value = &given.value;
        let needed = match (self, value) {
            (Self::Word(words), Value::Word(word)) if words.contains(&&**word) => return Ok(()),
            (Self::Word(words), _) => {
                let hint = value.as_word().map(|word| nearest(word, words.iter().copied()));
                format!("one of {words:?}{}", hint.unwrap_or_default())
            }
            (Self::Count(range), Value::Count(count)) if range.contains(count) => return Ok(()),
            (Self::Count(_), _) if value == default => return Ok(()),
            (Self::Count(range), _) => {
                let word = default.as_word().map(|word| format!("{word:?} or ")).unwrap_or_default();
                format!("{word}a number from {} to {}, with no quotes", range.start(), range.end())
            }
            (_, Value::List(_)) => {
                return given.items().try_for_each(|(item, origin)| match self.objection(entry, item) {
                    Some(objection) => Err(origin.error(format_args!("`{key}` holds {item:?}, {objection}"))),
                    None => Ok(()),
                });
            }
            _ => "a list of strings, in square brackets".into(),
        };
        Err(given.origin.error(format_args!("`{key}` is {value}, but must be {needed}")))
    }

    fn objection(&self, entry: &Entry, item: &str) -> Option<String> {
        match self {
            Self::Options(safe) if !safe.iter().any(|pattern| fits(pattern, item)) => Some(format!(
                "which is not an option known to keep kernels memory-safe{}. Any other goes in \
                 `{UNSAFE_PREFIX}{}`, at your own risk",
                nearest(item, safe.iter().copied()).replace('#', "N"),
                entry.key
            )),
            Self::UncheckedOptions if !entry.is_trusted => {
                Some("but may be set only in a file or by the unsafe `Overrides::set_unchecked`".into())
            }
            Self::UncheckedOptions if item.trim().is_empty() || item.contains(char::is_control) => {
                Some("but an option must not be empty or hold a control character".into())
            }
            _ => None,
        }
    }
}

fn fits(pattern: &str, option: &str) -> bool {
    match pattern.strip_suffix('#') {
        Some(start) => option.strip_prefix(start).is_some_and(|number| number.parse::<u16>().is_ok()),
        None => pattern == option,
    }
}
