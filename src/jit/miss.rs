//! Says why a kernel was missed, by comparing it with the nearest one that is cached.

use crate::{
    cache::{Description, Wanted},
    template::Value,
};

pub(super) fn explain(wanted: &Wanted<'_>, cached: &[Description]) -> String {
    let (name, target) = (wanted.bound.template.name(), wanted.platform.target.name());
    let differences = |other: &'_ Description| -> Vec<(&String, &Value, Option<Value>)> {
        let pairs = wanted.bound.values.iter();
        let compared =
            pairs.map(|(name, value)| (name, value, other.parameters.get(name).cloned()));
        compared.filter(|(_, value, theirs)| Some(*value) != theirs.as_ref()).collect()
    };
    let distance = |other: &&Description| {
        let differences = differences(other);
        let apart = differences.iter().map(|difference| match *difference {
            (_, &Value::Int(ours), Some(Value::Int(theirs))) => ours.abs_diff(theirs),
            _ => 0,
        });
        let apart = apart.fold(0, u64::saturating_add);
        (other.id != *wanted.id, differences.len(), other.target != target, apart)
    };
    let is_variant = |it: &&Description| it.kernel == name && it.compiler != Description::AUTOTUNER;
    let Some(nearest) = cached.iter().filter(is_variant).min_by_key(distance) else {
        return format!("no variant of {name} is cached");
    };

    let mut parts: Vec<String> = differences(nearest)
        .into_iter()
        .map(|(name, ours, theirs)| match theirs {
            Some(theirs) => format!("{name} ({theirs}, not {ours})"),
            None => format!("{name} (which it lacks)"),
        })
        .collect();
    parts.extend(
        (nearest.target != target)
            .then(|| format!("its target ({}, not {target})", nearest.target)),
    );
    let maker = &nearest.compiler;
    if !parts.is_empty() {
        format!("the nearest cached variant differs in {}", parts.join(", "))
    } else if nearest.id != *wanted.id {
        "these parameters are cached for other source, as from another release or for the emulator"
            .into()
    } else if !wanted.platform.loads(nearest.min_driver) {
        format!("it is cached from {maker}, which is too new for this driver")
    } else if !wanted.refused.is_empty() {
        "the driver refused the cached code".into()
    } else {
        format!(
            "it is cached from {maker}, but damaged or not by this machine's compiler; a bundle would serve any"
        )
    }
}
