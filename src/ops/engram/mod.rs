//! A read-only table that is sharded over the ranks, and fetched from by index.

pub(crate) mod relay;

use std::{fmt, marker::PhantomData, sync::Arc};

use self::relay::Relay;
use super::{MAX_EXTENT, Work, rules::Name};
use crate::{
    DType, Group, Result, Stream, TensorView,
    device::{Argument, RawSymmetric},
    error::require,
    group::Region,
    jit::Variant,
    runtime::{Named, arguments},
    template::builtin,
};

/// As in gather.cuh.
const THREADS: usize = 256;
const VECTORS_OF_BLOCK: usize = 4 * THREADS;

/// Where a table lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Memory {
    /// In host memory that a node's ranks map, and that their GPUs read over PCIe.
    Host,
    /// Each shard on its rank's GPU.
    Gpu,
}

/// One rank's access to the table. Index `i` is row `i % rows` of rank `i / rows`.
///
/// On one node a fetch is one-sided: the other ranks take no part, and need not be running. On
/// several it is collective: all ranks make it, each with the same number of indices.
pub struct Table {
    group: Group,
    region: Arc<Region>,
    dtype: DType,
    /// Of one shard.
    shape: [usize; 2],
    /// For fetches that overlap other work.
    side: Option<Arc<Stream>>,
    /// If there are several nodes.
    relay: Option<Relay>,
}

/// The arguments of a fetch.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Fetch<'a> {
    indices: TensorView<'a>,
    out: TensorView<'a>,
    scales: Option<[TensorView<'a>; 2]>,
    invalid: Option<TensorView<'a>>,
}

impl<'a> Fetch<'a> {
    /// Writes the rows of int32 or int64 `indices` `[tokens, entries]` side by side into `out`
    /// `[tokens, entries × columns]`. Both are contiguous. An index outside the table gives zeros.
    pub fn new(indices: impl Into<TensorView<'a>>, out: impl Into<TensorView<'a>>) -> Self {
        Self { indices: indices.into(), out: out.into(), scales: None, invalid: None }
    }

    /// Also gathers from `table` `[ranks × rows, words]`, which this rank holds whole, into `out`
    /// `[tokens, entries × words]`. Both are fp32 or int32, with any strides.
    pub fn scales(self, table: impl Into<TensorView<'a>>, out: impl Into<TensorView<'a>>) -> Self {
        Self { scales: Some([table.into(), out.into()]), ..self }
    }

    /// One int32, which gains the number of indices outside the table.
    pub fn invalid_indices(self, counter: impl Into<TensorView<'a>>) -> Self {
        Self { invalid: Some(counter.into()), ..self }
    }
}

pub(crate) fn variant(row_bytes: usize) -> Variant {
    Variant::new(&builtin::ENGRAM_FETCH, vec![("ROW_BYTES", row_bytes.into())])
}

impl Table {
    /// A table of zeros with `[rows, columns]` on each rank. A row has a multiple of 4 bytes, up to
    /// 1 MiB. If the arguments differ or one rank fails, all get an error.
    pub fn new(
        group: &Group,
        stream: &Stream,
        dtype: DType,
        shape: [usize; 2],
        memory: Memory,
    ) -> Result<Self> {
        Self::with_boxes(group, stream, dtype, shape, memory, relay::BOX_BYTES)
    }

    pub(crate) fn with_boxes(
        group: &Group,
        stream: &Stream,
        dtype: DType,
        shape: [usize; 2],
        memory: Memory,
        box_bytes: usize,
    ) -> Result<Self> {
        let (step, device) = ("making a table", group.device());
        let (rows, row_bytes) = (shape[0], shape[1].saturating_mul(dtype.size()));
        let prepare = || {
            group.check_stream(stream)?;
            require!(
                (1..=i32::MAX as usize / group.size()).contains(&rows),
                "rows",
                "must be at least 1, and under 2^31 on all ranks together, not {rows}"
            );
            require!(
                row_bytes.is_multiple_of(4) && (4..=1 << 20).contains(&row_bytes),
                "columns",
                "must make a multiple of 4 bytes up to 1 MiB, not {row_bytes}"
            );
            let of_nodes = relay::variants(row_bytes).into_iter().filter(|_| group.nodes() > 1);
            let variants = Vec::from_iter(of_nodes.chain([variant(row_bytes)]));
            device.kernels().get(device.backend(), variants.iter())?;
            Ok(Stream::beside_others(device)?.map(Arc::new))
        };
        let side = group.together(step, prepare())?;
        let terms = [
            ("dtype", dtype.to_string()),
            ("shape", format!("{shape:?}")),
            ("memory", format!("{memory:?}")),
        ];
        group.agree(step, &terms)?;
        let region = match memory {
            Memory::Host => group.allocate_on_host(rows * row_bytes),
            Memory::Gpu => group.allocate(stream, rows * row_bytes, false, false),
        }?;
        let relay = (group.nodes() > 1).then(|| Relay::new(group, stream, row_bytes, box_bytes));
        Ok(Self { group: group.clone(), region, dtype, shape, side, relay: relay.transpose()? })
    }

    fn row_bytes(&self) -> usize {
        self.shape[1] * self.dtype.size()
    }

    /// Copies contiguous `values` over this rank's rows from `first` on. All ranks call it, each
    /// with any number of rows. It waits for their streams, before and after.
    pub fn write<'a>(
        &self,
        stream: &Stream,
        first: usize,
        values: impl Into<TensorView<'a>>,
    ) -> Result<()> {
        let values = values.into();
        let idle = self.side.iter().try_for_each(|side| side.synchronize());
        self.group.together("writing a table", idle.and(stream.synchronize()))?;
        let copied = self.group.check_stream(stream).and(Work::run_once(stream, |work| {
            let (rows, columns) = (values.extents()[1], self.shape[1]);
            let values = work.check_flat("values", values)?.of_type(&[self.dtype])?;
            values
                .of_shape(&["rows", "columns"], &[rows, columns])?
                .starting_at_multiple_of(self.vector_bytes())?;
            require!(
                first.saturating_add(rows) <= self.shape[0],
                "values",
                "must fit in the {} rows of a shard, not be {rows} from {first} on",
                self.shape[0]
            );
            let (step, own) = (self.most_rows(), self.region.raw.copies[self.group.local_rank()]);
            for start in (0..rows).step_by(step) {
                let part = values.slice(0, start..rows.min(start + step))?;
                let mut source =
                    RawSymmetric { span: part.span() as u64, ..RawSymmetric::default() };
                source.copies[0] = part.address;
                let mut target = part;
                target.address = own + ((first + start) * self.row_bytes()) as u64;
                let copy =
                    self.arguments(source, [part.shape()[0]; 2], None, Fetch::new(part, target));
                self.launch(work, part.span(), copy);
            }
            Ok(())
        }));
        self.group.together("writing a table", copied.and(stream.synchronize()))
    }

    /// Puts a fetch on `stream`.
    pub fn fetch(&self, stream: &Stream, fetch: &Fetch<'_>) -> Result<()> {
        // All fetches between nodes use the same boxes, so they must be on one stream.
        if self.relay.is_some() && self.side.is_some() {
            return self.issue(stream, fetch)?.wait(stream);
        }
        self.group.check_stream(stream)?;
        let result = Work::run_once(stream, |work| self.plan(work, fetch));
        if self.relay.is_some() { self.group.unless_interrupted(result) } else { result }
    }

    /// Starts a fetch after what is on `stream` now, and beside what comes later. The stream's
    /// limit on multiprocessors applies; for a table in host memory a few are enough.
    pub fn issue<'a>(&self, stream: &Stream, fetch: &Fetch<'a>) -> Result<Pending<'a>> {
        self.group.check_stream(stream)?;
        match &self.side {
            None => self.fetch(stream, fetch)?,
            Some(side) => Work::run_once(side, |work| {
                work.sms = stream.sms();
                self.plan(work, fetch).and_then(|()| side.follow(stream))
            })?,
        }
        Ok(Pending { side: self.side.clone(), tensors: PhantomData })
    }

    fn vector_bytes(&self) -> usize {
        1 << self.row_bytes().trailing_zeros().min(4)
    }

    /// Of one launch, which counts its vectors in 32 bits.
    fn most_rows(&self) -> usize {
        MAX_EXTENT / (self.row_bytes() / self.vector_bytes())
    }

    fn plan(&self, work: &mut Work, fetch: &Fetch<'_>) -> Result<()> {
        let indices =
            work.check_flat("indices", fetch.indices)?.of_type(&[DType::Int32, DType::Int64])?;
        let [_, tokens, entries] = indices.of_rank(&["tokens", "entries"])?.extents();
        let most = self.most_rows();
        require!(tokens * entries <= most, "indices", "may be {most}, not {tokens} x {entries}");
        let out = work
            .check_flat("out", fetch.out)?
            .of_type(&[self.dtype])?
            .of_shape(&["tokens", "entries x columns"], &[tokens, entries * self.shape[1]])?
            .starting_at_multiple_of(self.vector_bytes())?
            .apart_from([indices])?;
        let all_rows = self.shape[0] * self.group.size();
        if let Some([table, scales]) = fetch.scales {
            let words = table.extents()[2];
            require!(tokens * entries * words <= MAX_EXTENT, "scales", "may be 2^30 in a fetch");
            let table = work.check("scales", table)?.of_type(&[DType::Fp32, DType::Int32])?;
            table.of_shape(&["ranks x rows", "words"], &[all_rows, words])?;
            work.check(Name::ScalesOf("out"), scales)?
                .of_type(&[table.dtype()])?
                .of_shape(&["tokens", "entries x words"], &[tokens, entries * words])?
                .writable()?
                .apart_from([indices, out, table])?;
        }
        if let Some(counter) = fetch.invalid {
            let counter = work.check("invalid_indices", counter)?.of_type(&[DType::Int32])?;
            counter.of_one_element()?.apart_from([indices, out])?;
        }
        let flat = TensorView::new(
            indices.device,
            indices.address,
            indices.dtype(),
            &[tokens * entries],
            None,
        )?;
        let arguments =
            self.arguments(self.region.raw, [self.shape[0], all_rows], Some(flat), *fetch);
        match &self.relay {
            None => self.launch(work, out.span(), arguments),
            Some(relay) => {
                self.group.check()?;
                relay.plan(work, tokens * entries, self.vector_bytes(), &arguments);
            }
        }
        Ok(())
    }

    fn launch(&self, work: &mut Work, bytes: usize, arguments: [Named; 12]) {
        let blocks = bytes.div_ceil(self.vector_bytes() * VECTORS_OF_BLOCK);
        work.launch_over(variant(self.row_bytes()), blocks, THREADS, arguments);
    }

    /// Without `indices`, `out` gets the first rows of `table`.
    fn arguments(
        &self,
        table: RawSymmetric,
        [shard_rows, all_rows]: [usize; 2],
        indices: Option<TensorView<'_>>,
        fetch: Fetch<'_>,
    ) -> [Named; 12] {
        let count = fetch.out.span() / self.row_bytes();
        let [scales, out_scales] = fetch.scales.map_or([None; 2], |both| both.map(Some));
        arguments![
            table: RawSymmetric { pitch: self.row_bytes() as u64, ..table },
            shard_rows,
            all_rows,
            indices: indices.map_or(None.into(), |it| Argument::units_of(it, 4)),
            indices_are_wide: indices.is_some_and(|it| it.dtype() == DType::Int64),
            invalid: fetch.invalid,
            out: fetch.out,
            count,
            per_token: fetch.indices.extents()[2],
            scales,
            out_scales,
            scale_words: scales.map_or(0, |it| it.extents()[2]),
        ]
    }
}

impl fmt::Debug for Table {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Table({:?} of {} on {:?})", self.shape, self.dtype, self.group)
    }
}

/// A fetch that has been issued.
#[derive(Debug)]
#[must_use = "the rows are there only after a wait"]
pub struct Pending<'a> {
    side: Option<Arc<Stream>>,
    tensors: PhantomData<&'a ()>,
}

impl Pending<'_> {
    /// Later work on `stream` waits for the fetch. The host does not.
    pub fn wait(self, stream: &Stream) -> Result<()> {
        self.side.map_or(Ok(()), |side| stream.follow(&side))
    }
}
