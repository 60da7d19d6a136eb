//! Finds tensors in safetensors files, which are mapped and not read.

use std::{
    collections::HashMap,
    fs::File,
    path::{Component, Path, PathBuf},
};

use memmap2::Mmap;
use safetensors::{Dtype, tensor::Metadata};

use crate::{DType, Error, Result, error::one_of, text};

const INDEX: &str = "model.safetensors.index.json";
/// For the index, and for a file's header.
const MAX_JSON_BYTES: usize = 100 << 20;

struct Shard {
    path: PathBuf,
    map: Mmap,
    /// Where the tensors' bytes start.
    start: usize,
    header: Metadata,
}

impl Shard {
    fn open(path: PathBuf) -> Result<Self> {
        let refuse = |why: String| Error::file(&path, why);
        // SAFETY: the map is only read. As for any loader, the file must not shrink meanwhile.
        let map = File::open(&path).and_then(|file| unsafe { Mmap::map(&file) });
        let map = map.map_err(|error| refuse(error.to_string()))?;
        let cut_off = || refuse("is cut off inside its header".into());
        let (length, rest) = map.split_first_chunk().ok_or_else(cut_off)?;
        let length = usize::try_from(u64::from_le_bytes(*length)).unwrap_or(usize::MAX);
        if length > MAX_JSON_BYTES {
            return Err(refuse(
                "is not a safetensors file; was it fetched without Git LFS?".into(),
            ));
        }
        let header: Metadata = serde_json::from_slice(rest.get(..length).ok_or_else(cut_off)?)
            .map_err(|error| refuse(format!("has a malformed header: {error}")))?;

        let (start, tensors) = (8 + length, header.tensors());
        let lost = tensors.iter().filter(|(_, info)| info.data_offsets.1 > map.len() - start);
        if let Some((name, _)) = lost.min_by_key(|(_, info)| info.data_offsets) {
            return Err(refuse(format!("is cut off inside the tensor {}", name.escape_debug())));
        }
        Ok(Self { path, map, start, header })
    }
}

/// The tensors of one layer's MoE block.
pub(super) struct Checkpoint {
    path: PathBuf,
    /// What their names start with.
    prefix: String,
    shards: Vec<Shard>,
}

/// A tensor whose type and shape have been checked.
#[derive(Clone, Copy)]
pub(super) struct Stored<'a> {
    pub dtype: DType,
    pub bytes: &'a [u8],
}

impl Checkpoint {
    /// `path` is a file, or a folder with an index or with safetensors files. Only the files that
    /// hold this layer need to be there.
    pub fn open(path: &Path, layer: usize) -> Result<Self> {
        let prefixes = ["model", "model.language_model", "language_model.model"]
            .map(|root| format!("{root}.layers.{layer}.mlp."));
        let prefix_of = |name: &str| prefixes.iter().find(|prefix| name.starts_with(*prefix));
        let shards: Result<Vec<_>> = if !path.is_dir() {
            Shard::open(path.into()).map(|shard| vec![shard])
        } else if path.join(INDEX).exists() {
            let open = |(file, name): (String, String)| {
                Shard::open(path.join(&file)).map_err(|error| {
                    Error::file(
                        path,
                        format!("cannot give the tensor {}: {error}", name.escape_debug()),
                    )
                })
            };
            indexed_files(path, |name| prefix_of(name).is_some())?.into_iter().map(open).collect()
        } else {
            let listing = path.read_dir().map_err(|error| Error::file(path, error))?;
            let mut files: Vec<_> = listing.flatten().map(|file| file.path()).collect();
            files.retain(|file| file.extension().is_some_and(|end| end == "safetensors"));
            files.sort();
            files.into_iter().map(Shard::open).collect()
        };
        let shards = shards?;
        let mut names = shards.iter().flat_map(|shard| shard.header.offset_keys());
        let prefix = names.find_map(|name| prefix_of(&name)).unwrap_or(&prefixes[0]).clone();
        Ok(Self { path: path.into(), prefix, shards })
    }

    pub fn has(&self, name: &str) -> bool {
        let name = format!("{}{name}", self.prefix);
        self.shards.iter().any(|shard| shard.header.info(&name).is_some())
    }

    /// `name` follows the layer's prefix.
    pub fn get(&self, name: &str, types: &[DType], shape: &[usize]) -> Result<Stored<'_>> {
        let name = format!("{}{name}", self.prefix);
        let found = self.shards.iter().find_map(|shard| Some((shard, shard.header.info(&name)?)));
        let (shard, info) =
            found.ok_or_else(|| Error::file(&self.path, format!("lacks the tensor {name}")))?;
        let refuse = |problem| Error::file(&shard.path, format!("the tensor {name} {problem}"));
        let dtype = match info.dtype {
            Dtype::BF16 => Some(DType::Bf16),
            Dtype::F16 => Some(DType::Fp16),
            Dtype::F32 => Some(DType::Fp32),
            Dtype::F8_E4M3 => Some(DType::E4m3fn),
            Dtype::U8 => Some(DType::Uint8),
            _ => None,
        };
        let dtype = dtype
            .filter(|dtype| types.contains(dtype))
            .ok_or_else(|| refuse(format!("must be {}, not {}", one_of(types), info.dtype)))?;
        if info.shape != shape {
            return Err(refuse(format!("must have the shape {shape:?}, not {:?}", info.shape)));
        }
        let bytes = shard.map[shard.start..].get(info.data_offsets.0..info.data_offsets.1);
        let bytes = bytes.filter(|it| it.len() == shape.iter().product::<usize>() * dtype.size());
        Ok(Stored { dtype, bytes: bytes.ok_or_else(|| refuse("has wrong offsets".into()))? })
    }
}

/// The files that hold wanted tensors, each with the name of one.
fn indexed_files(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<Vec<(String, String)>> {
    #[derive(serde::Deserialize)]
    struct Index {
        weight_map: HashMap<String, String>,
    }

    let path = folder.join(INDEX);
    let index: Index = serde_json::from_str(&text::read(&path, MAX_JSON_BYTES)?)
        .map_err(|error| Error::file(&path, format!("is not a valid index: {error}")))?;
    let wanted = index.weight_map.into_iter().filter(|(name, _)| is_wanted(name));
    let mut files: Vec<_> = wanted.map(|(name, file)| (file, name)).collect();
    files.sort();
    files.dedup_by(|later, earlier| later.0 == earlier.0);
    let escapes =
        |file: &str| !Path::new(file).components().all(|it| matches!(it, Component::Normal(_)));
    match files.iter().find(|(file, _)| escapes(file)) {
        Some((file, name)) => Err(Error::file(
            path,
            format!("puts {name:?} in {file:?}, which is outside its folder"),
        )),
        None => Ok(files),
    }
}
