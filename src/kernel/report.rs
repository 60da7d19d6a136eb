//! Reads what a kernel's `print` and `assert` have written. language/report.cuh is the other side.

use std::{
    fmt::Write as _,
    sync::atomic::{AtomicBool, Ordering},
};

use bytemuck::{Pod, Zeroable};
use memmap2::MmapMut;

use crate::{
    Device, Error, Result,
    device::{
        RawView,
        sharing::{Mapping, host_failure},
    },
};

const ASSERTIONS: usize = 64;
const PRINTS: usize = 16384;
/// The counts lie in front, in the room of one record.
const BYTES: usize = (1 + ASSERTIONS + PRINTS) * size_of::<Record>();

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    line: i32,
    block: [i32; 3],
    thread: i32,
    row: i32,
    column: i32,
    kinds: u32,
    values: [u64; 6],
    text: [[u8; 16]; 11],
}

impl Record {
    fn block(&self) -> String {
        let [x, y, z] = self.block;
        format!("block ({x}, {y}, {z})")
    }

    fn element(&self) -> Option<String> {
        match (self.row, self.column) {
            (_, ..0) => None,
            (..0, column) => Some(format!("element [{column}]")),
            (row, column) => Some(format!("element [{row}, {column}]")),
        }
    }

    fn message(&self) -> String {
        let text = self.text.as_flattened().split(|&byte| byte == 0).next().unwrap_or_default();
        let mut message = String::from_utf8_lossy(text).into_owned();
        for (index, &bits) in self.values.iter().enumerate() {
            let _ = match self.kinds >> (4 * index) & 15 {
                1 => write!(message, " {}", bits as i64),
                2 => write!(message, " {:?}", f32::from_bits(bits as u32)),
                3 => write!(message, " {}", bits != 0),
                4 => write!(message, " {bits}"),
                _ => break,
            };
        }
        message
    }
}

/// Host memory that kernels write, so that it can be read even after one has faulted.
pub(super) struct Log {
    host: usize,
    mapping: Option<Mapping>,
    /// A graph may then write it for as long as the process lives.
    is_captured: AtomicBool,
}

impl Log {
    pub fn new(device: &Device) -> Result<Self> {
        let mut memory = MmapMut::map_anon(BYTES).map_err(host_failure)?;
        let (host, backend) = (memory.as_mut_ptr() as usize, device.backend());
        let (mut memory, mut mapping) = (Some(memory), None);
        backend.beside_capture(&mut || mapping = memory.take().map(|it| backend.register(it)));
        Ok(Self { host, mapping: mapping.transpose()?, is_captured: AtomicBool::new(false) })
    }

    pub fn view(&self) -> RawView {
        let address = self.mapping.as_ref().map_or(0, |mapping| mapping.address);
        RawView { address, strides: [0; 3], span: BYTES as u64 }
    }

    pub fn keep_for_graph(&self) {
        self.is_captured.store(true, Ordering::Relaxed);
    }

    /// What has been printed, and the first assertion that failed. The kernels have ended.
    pub fn take(&self, file: &str) -> (String, Result<()>) {
        // SAFETY: the mapping keeps these bytes, and every value of them is a valid count or record.
        let ([failed, printed], records) = unsafe {
            let counts = (self.host as *mut [u32; 2]).replace([0; 2]).map(|it| it as usize);
            let records = (self.host as *const Record).add(1);
            (counts, std::slice::from_raw_parts(records, ASSERTIONS + PRINTS))
        };
        let mut text = lines(&records[ASSERTIONS..][..printed.min(PRINTS)]);
        if printed > PRINTS {
            let _ = writeln!(text, "{} more were printed than the log holds", printed - PRINTS);
        }
        let first = records[..failed.min(ASSERTIONS)]
            .iter()
            .min_by_key(|it| (it.line, it.block, it.row, it.column, it.thread));
        let failure = first.map(|it| {
            let place = it.element().unwrap_or(format!("thread {}", it.thread));
            let (line, what, block) = (it.line, it.message(), it.block());
            let more =
                if failed > 1 { format!(", and {} more times", failed - 1) } else { "".into() };
            Error::Assertion(format!(
                "{file}, line {line}: `{what}` failed in {block}, {place}{more}"
            ))
        });
        (text, failure.map_or(Ok(()), Err))
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        if *self.is_captured.get_mut() {
            std::mem::forget(self.mapping.take());
        }
    }
}

/// By block, and then by where each text first came. Threads that print the same share a line.
fn lines(records: &[Record]) -> String {
    let mut grouped = indexmap::IndexMap::<_, indexmap::IndexMap<_, Vec<&Record>>>::new();
    for record in records {
        let [x, y, z] = record.block;
        let place = (record.row, record.column, record.message());
        grouped.entry(([z, y, x], record.text)).or_default().entry(place).or_default().push(record);
    }
    grouped.sort_by(|(a, _), _, (b, _), _| a.cmp(b));
    let mut text = String::new();
    for mut places in grouped.into_values() {
        places.sort_by(|a, _, b, _| (a.0, a.1).cmp(&(b.0, b.1)));
        for ((.., message), same) in places {
            let threads = same.iter().map(|it| it.thread);
            let (low, high) = (threads.clone().min().unwrap_or(0), threads.max().unwrap_or(0));
            let who = same[0].element().unwrap_or(match low == high {
                true => format!("thread {low}"),
                false => format!("threads {low} to {high}"),
            });
            let _ = writeln!(text, "{}, {who}: {message}", same[0].block());
        }
    }
    text
}
