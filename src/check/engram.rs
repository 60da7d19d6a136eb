//! Cases for fetching from a sharded table.

use fastrand::Rng;

use super::{
    Case, Outcome, ensure,
    host::Host,
    placed::{Placed, Placement},
    ranks::describe,
    ranks::{self, on_nodes},
};
use crate::{
    DType, Device, Tensor,
    engram::{Fetch, Memory, Table},
    group::Topology,
};

const ROWS: usize = 101;
const WORDS: usize = 2;
/// So few that a fetch between nodes goes in parts.
const BOX_BYTES: usize = 64 << 10;

pub(super) fn cases() -> Vec<Case> {
    let case = |(memory, dtype, columns): (Memory, DType, usize)| {
        let name = format!("engram {columns} {dtype} in {memory:?} memory");
        Case::new(name, move |stream, rng| {
            run(stream.device(), rng, Topology::one_node(3), memory, dtype, columns)
        })
        .alone_on_gpu()
    };
    [
        (Memory::Host, DType::Bf16, 128),
        (Memory::Gpu, DType::E4m3fn, 256),
        (Memory::Host, DType::E4m3fn, 12),
    ]
    .map(case)
    .into()
}

pub(super) fn cases_on_nodes() -> [Case; 2] {
    [(3, 2, Memory::Host, DType::E4m3fn, 12), (2, 2, Memory::Gpu, DType::Bf16, 128)].map(
        |(nodes, node_size, memory, dtype, columns)| {
            let topology = Topology { nodes, node_size };
            let name = format!("{} engram in {memory:?} memory", describe(topology));
            Case::new(name, move |stream, rng| {
                run(stream.device(), rng, topology, memory, dtype, columns)
            })
        },
    )
}

fn run(
    device: &Device,
    rng: &mut Rng,
    topology: Topology,
    memory: Memory,
    dtype: DType,
    columns: usize,
) -> Outcome {
    let (row_bytes, seed) = (columns * dtype.size(), rng.u64(..));
    let all_rows = topology.ranks() * ROWS;
    let mut rows = vec![0; all_rows * row_bytes];
    rng.fill(&mut rows);
    let scales = Host::normal(rng, DType::Fp32, &[all_rows, WORDS], 1.0);
    on_nodes(device, topology, ranks::deadlines(device), |group, stream| {
        let table = Table::with_boxes(group, stream, dtype, [ROWS, columns], memory, BOX_BYTES)?;
        let shard = Tensor::zeros(stream, dtype, &[ROWS, columns])?;
        shard.write_bytes(stream, &rows[group.rank() * ROWS * row_bytes..][..ROWS * row_bytes])?;
        for part in [0..group.rank() % 3 * 40, group.rank() % 3 * 40..ROWS] {
            table.write(stream, part.start, shard.view().slice(0, part)?)?;
        }
        let all_scales = Placed::new(stream, &scales, Placement::Padded)?;

        let mut rng = Rng::with_seed(seed ^ group.rank() as u64);
        for (tokens, entries, index_type) in
            [(37, 5, DType::Int32), (0, 2, DType::Int32), (200, 1, DType::Int64)]
        {
            let far = if index_type == DType::Int64 { 2f64.powi(32) } else { i32::MAX.into() };
            let indices = Host::generate(index_type, &[tokens, entries], || {
                match rng.usize(..all_rows + 30) {
                    index if index <= all_rows => index as f64,
                    other => [-1.0, far][other % 2],
                }
            });
            let placed = Placed::new(stream, &indices, Placement::Dense)?;
            let out =
                Placed::poisoned(stream, dtype, &[tokens, entries * columns], Placement::Dense)?;
            let by_column = Placed::poisoned(
                stream,
                DType::Fp32,
                &[entries * WORDS, tokens],
                Placement::Padded,
            )?;
            let invalid = Tensor::zeros(stream, DType::Int32, &[1])?;
            let fetch = Fetch::new(placed.view(), out.view())
                .scales(all_scales.view(), by_column.view().transposed())
                .invalid_indices(&invalid);
            match index_type {
                DType::Int32 => table.fetch(stream, &fetch)?,
                _ => {
                    stream.capture(|| table.issue(stream, &fetch)?.wait(stream))?.replay(stream)?
                }
            }

            let found =
                |index: f64| (0.0..all_rows as f64).contains(&index).then_some(index as usize);
            let row = |index| {
                found(index)
                    .map_or(vec![0; row_bytes], |it| rows[it * row_bytes..][..row_bytes].into())
            };
            ensure!(
                out.read_bytes(stream)? == Vec::from_iter(indices.iter().flat_map(row)),
                "the rows differ"
            );
            let expected = indices
                .iter()
                .flat_map(|index| found(index).map_or(vec![0.0; WORDS], |it| scales.row(0, it)));
            ensure!(by_column.read(stream)?.transposed().iter().eq(expected), "the scales differ");
            let outside = indices.iter().filter(|&index| found(index).is_none()).count();
            ensure!(
                invalid.to_values(stream)? == [outside as f64],
                "the invalid indices are miscounted"
            );
        }
        // Freeing the table waits for the device, which no capture on it survives.
        Ok(group.together("finishing", Ok(()))?)
    })
    .map(drop)
}
