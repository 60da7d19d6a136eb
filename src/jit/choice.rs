//! An autotuner's verdict. It is stored as an entry with no code, so caches and bundles carry it.

use serde_json::json;

use super::identify;
use crate::{
    Result, Target,
    cache::{Description, Entry, Id},
    compiler::Resources,
    platform::{Output, Platform},
    template::Bound,
};

/// What a choice holds for, beside its template and the parameters that are not tuned.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Occasion {
    /// The model's name.
    pub gpu: String,
    /// The values of the key's integers, and the shapes of its tensors.
    pub key: Vec<i64>,
}

impl Occasion {
    /// It is the same for all candidates, and changes with the source or the configurations.
    pub fn id(&self, candidate: &Bound<'_>, target: Target) -> Result<Id> {
        let autotune = candidate.template.header.autotune.as_ref();
        let candidates = autotune.map(|it| it.candidates(candidate)).unwrap_or_default();
        let platform = Platform { target, output: Output::MachineCode, driver: None };
        let (_, first) = identify(candidates.first().unwrap_or(candidate), platform)?;
        let table = autotune.map(|it| ([&it.key[..], &it.buckets].concat(), &it.configurations));
        let terms = json!([first, table, self.gpu, self.key]).to_string();
        Ok(Id::from_bytes(blake3::derive_key("warpsmith choice id, version 1", terms.as_bytes())))
    }

    pub fn entry(&self, chosen: &Bound<'_>, target: Target) -> Result<Entry> {
        let description = Description {
            id: self.id(chosen, target)?,
            kernel: chosen.template.name().into(),
            parameters: chosen.values.clone(),
            target: target.to_string(),
            compiler: Description::AUTOTUNER.into(),
            compiler_fingerprint: "0".into(),
            min_driver: 0,
            dynamic_shared_bytes: 0,
            resources: Resources::default(),
            warnings: Vec::new(),
        };
        Ok(Entry { description, binary: Vec::new() })
    }
}
