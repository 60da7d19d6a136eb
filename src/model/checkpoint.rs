//! Finds the tensors of one layer's MoE block.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use safetensors::{Dtype, tensor::TensorInfo};

use super::{
    files::{Files, refuse_adapter},
    names::{ROOTS, Tensors},
    shard::Shard,
};
use crate::{DType, Error, Result, error::one_of};

pub(super) struct Checkpoint {
    path: PathBuf,
    /// What the names of the block's experts start with.
    prefix: String,
    shards: Vec<Shard>,
    /// By its name within the block, each tensor's whole name and its shard.
    tensors: BTreeMap<String, (String, usize)>,
}

/// A tensor whose type and shape have been checked.
#[derive(Clone, Copy)]
pub(super) struct Stored<'a> {
    pub dtype: DType,
    shard: &'a Shard,
    offset: usize,
}

impl Stored<'_> {
    /// The same memory, as elements of another type.
    pub fn as_type(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }

    /// From the element `first` on.
    pub fn read(&self, first: usize, bytes: &mut [u8]) -> Result<()> {
        self.shard.read(self.offset + first * self.dtype.size(), bytes)
    }
}

/// A tensor's layer, and the rest of its name.
fn place_of(name: &str) -> Option<(usize, &str)> {
    let rest = ROOTS.iter().find_map(|root| name.strip_prefix(root))?;
    let (number, rest) = rest.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

/// The name within the block, of what follows a layer's number.
fn within_block<'n>(rest: &'n str, names: &Tensors) -> Option<&'n str> {
    let is_beside = names.beside.iter().any(|prefix| rest.starts_with(prefix));
    names.blocks.iter().find_map(|block| rest.strip_prefix(block)).or(is_beside.then_some(rest))
}

/// Of the `holders` of a tensor, the one to read it from. transformers takes the last, whatever the
/// index says, and engines take the one that is `indexed`; so those two must agree.
fn choose(
    name: &str,
    shards: &[Shard],
    holders: &[usize],
    indexed: Option<&PathBuf>,
) -> Result<usize> {
    let last = holders[holders.len() - 1];
    let mut rivals = holders
        .iter()
        .filter(|&&it| indexed.is_none_or(|file| *file == shards[it].path))
        .peekable();
    if let (Some(file), None) = (indexed, rivals.peek()) {
        return Err(Error::file(
            file,
            format!("lacks the tensor {name:?}, which its index puts there"),
        ));
    }
    for rival in rivals.filter(|&&it| it != last).map(|&it| &shards[it]) {
        if !rival.has_same(name, &shards[last])? {
            let other = shards[last].path.display();
            return Err(Error::file(
                &rival.path,
                format!(
                    "has the tensor {name:?}, and {other} has another of that name; remove the stale one"
                ),
            ));
        }
    }
    Ok(last)
}

impl Checkpoint {
    /// Of the files that an index names, only those that hold this layer's block need be there.
    pub fn open(
        path: &Path,
        named: Option<&str>,
        layer: usize,
        names: &'static Tensors,
    ) -> Result<Self> {
        names
            .blocks
            .iter()
            .chain(names.beside)
            .try_for_each(|it| refuse_adapter(path, layer, it))?;
        let Files { paths, index } = Files::of(path, named)?;
        let mut survey = Survey {
            layer,
            names,
            last_layer: None,
            prefix: None,
            has_experts: false,
            is_dense: false,
            elsewhere: None,
        };
        let mut needed = BTreeMap::new();
        for (name, file) in index.iter().filter(|(name, _)| survey.note(name)) {
            needed.entry(file).or_insert(name);
        }

        let (mut shards, mut holders) = (Vec::new(), BTreeMap::<_, Vec<usize>>::new());
        for file in &paths {
            let shard = match (Shard::open(file), needed.get(file)) {
                (Ok(shard), _) => shard,
                (Err(error), _) if index.is_empty() => return Err(error),
                (Err(_), None) => continue,
                (Err(error), Some(name)) => {
                    let name = name.escape_debug();
                    return Err(Error::file(
                        path,
                        format!("cannot give the tensor {name}: {error}"),
                    ));
                }
            };
            let mut names = shard.header.offset_keys();
            names.retain(|name| survey.note(name));
            for name in &names {
                holders.entry(name.clone()).or_default().push(shards.len());
            }
            shards.extend(Some(shard).filter(|_| !names.is_empty()));
        }

        let prefix = survey.prefix().map_err(|problem| Error::file(path, problem))?;
        let mut tensors = BTreeMap::new();
        for (name, holders) in holders {
            let shard = choose(&name, &shards, &holders, index.get(&name))?;
            let own =
                place_of(&name).and_then(|(_, rest)| within_block(rest, names)).unwrap_or_default();
            if let Some((other, _)) = tensors.insert(own.to_owned(), (name.clone(), shard)) {
                return Err(Error::file(
                    path,
                    format!("has layer {layer} twice, as {other:?} and {name:?}"),
                ));
            }
        }
        Ok(Self { path: path.into(), prefix, shards, tensors })
    }

    /// Like every name here, `name` is that within the block.
    fn find(&self, name: &str) -> Option<(&Shard, &TensorInfo)> {
        let (whole, shard) = self.tensors.get(name)?;
        Some((&self.shards[*shard], self.shards[*shard].header.info(whole)?))
    }

    /// A tensor's type, if it is one that any tensor may have, and its shape. Signed bytes and
    /// pairs of four-bit floats count as bytes.
    pub fn describe(&self, name: &str) -> Option<(Option<DType>, Vec<usize>)> {
        let (_, info) = self.find(name)?;
        let mut shape = info.shape.clone();
        let dtype = match info.dtype {
            Dtype::BF16 => Some(DType::Bf16),
            Dtype::F16 => Some(DType::Fp16),
            Dtype::F32 => Some(DType::Fp32),
            Dtype::F8_E4M3 => Some(DType::E4m3fn),
            Dtype::F8_E8M0 => Some(DType::E8m0),
            Dtype::I32 => Some(DType::Int32),
            Dtype::I64 => Some(DType::Int64),
            Dtype::U8 | Dtype::I8 => Some(DType::Uint8),
            Dtype::F4 => shape.last_mut().filter(|codes| **codes % 2 == 0).map(|codes| {
                *codes /= 2;
                DType::Uint8
            }),
            _ => None,
        };
        Some((dtype, shape))
    }

    /// Of the tensors that have any elements.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        let is_filled = |name: &&str| self.find(name).is_some_and(|(_, it)| !it.shape.contains(&0));
        self.tensors.keys().map(String::as_str).filter(is_filled)
    }

    pub fn refuse(&self, name: &str, problem: &str) -> Error {
        let path = self.find(name).map_or(&self.path, |(shard, _)| &shard.path);
        let whole = self
            .tensors
            .get(name)
            .map_or_else(|| format!("{}{name}", self.prefix), |it| it.0.clone());
        Error::file(path, format!("the tensor {} {problem}", whole.escape_debug()))
    }

    /// It must have one of the `shapes`, dimensions of 1 aside.
    pub fn get(&self, name: &str, types: &[DType], shapes: &[&[usize]]) -> Result<Stored<'_>> {
        let lack = || Error::file(&self.path, format!("lacks the tensor {}{name}", self.prefix));
        let ((shard, info), (dtype, shape)) =
            self.find(name).zip(self.describe(name)).ok_or_else(lack)?;
        let dtype = dtype.filter(|dtype| types.contains(dtype)).ok_or_else(|| {
            // Callers of the first release match on the words before the semicolon.
            let wanted = one_of(types.iter().filter(|&&it| it != DType::E8m0));
            let also = if types.contains(&DType::E8m0) { "; e8m0 is taken too" } else { "" };
            self.refuse(name, &format!("must be {wanted}, not {}{also}", info.dtype))
        })?;
        let squeezed =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&it| it != 1));
        if !shapes.iter().any(|wanted| squeezed(wanted) == squeezed(&shape)) {
            return Err(
                self.refuse(name, &format!("must have the shape {:?}, not {shape:?}", shapes[0]))
            );
        }
        // Parsing the header has checked the offsets against the shape.
        Ok(Stored { dtype, shard, offset: info.data_offsets.0 })
    }

    pub fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().try_for_each(Shard::check_unchanged)
    }
}

/// What the names of a whole checkpoint say about one layer.
struct Survey {
    layer: usize,
    names: &'static Tensors,
    last_layer: Option<usize>,
    /// Of the block's experts, or else of its first tensor.
    prefix: Option<String>,
    has_experts: bool,
    is_dense: bool,
    /// A tensor of experts that has another prefix.
    elsewhere: Option<String>,
}

impl Survey {
    /// Whether the tensor is one of the block's.
    fn note(&mut self, name: &str) -> bool {
        let place = place_of(name);
        self.last_layer = self.last_layer.max(place.map(|(layer, _)| layer));
        let rest = place.filter(|(layer, _)| *layer == self.layer).map(|(_, rest)| rest);
        let Some(rest) = rest.and_then(|rest| within_block(rest, self.names)) else {
            let is_of_experts = name.contains("expert") || name.contains("moe");
            if is_of_experts
                && self.elsewhere.is_none()
                && name.contains(&format!(".{}.", self.layer))
                && place.is_none_or(|(layer, _)| layer == self.layer)
            {
                self.elsewhere = Some(name.into());
            }
            return false;
        };
        let is_of_experts =
            ["experts.", "moe.", "input_linear."].iter().any(|it| rest.starts_with(it));
        if self.prefix.is_none() || is_of_experts {
            self.prefix = Some(name[..name.len() - rest.len()].into());
        }
        self.has_experts |= is_of_experts;
        self.is_dense |=
            ["down_proj.", "w2.", "out_proj.", "o_proj."].iter().any(|it| rest.starts_with(it));
        true
    }

    /// That of the block, or why the layer has none.
    fn prefix(self) -> Result<String, String> {
        let (layer, block) = (self.layer, [self.names.blocks, self.names.beside].concat()[0]);
        match self {
            Self { has_experts: true, prefix: Some(prefix), .. } => Ok(prefix),
            Self { is_dense: true, .. } => {
                Err(format!("layer {layer} is dense: it has no experts"))
            }
            Self { elsewhere: Some(name), .. } => Err(format!(
                "has experts under names such as {name:?}, which are not supported; they must start with model.layers.{layer}.{block}"
            )),
            Self { prefix: Some(prefix), .. } => Ok(prefix),
            Self { last_layer: Some(last), .. } if last < layer => {
                Err(format!("has no layer {layer}: its last layer is {last}"))
            }
            Self { .. } => Err(format!(
                "has no tensor of layer {layer} that starts with model.layers.{layer}.{block}"
            )),
        }
    }
}
