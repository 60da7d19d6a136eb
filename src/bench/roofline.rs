//! A sweep's points, their CSV file, and the limits of the device that they are set against.

use std::path::Path;

use serde::{Deserialize, Serialize};

use super::{gemm, median};
use crate::{
    DType, Error, Result, Stream, Tensor,
    check::{Machine, Outcome},
    device::Rows,
    ops::{Format, Scaling, gemm::shape::Grouping},
    text,
    view::DeviceId,
};

const MAX_CSV_BYTES: usize = 1 << 20;

/// A line of triton_kernels' CSV.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Point {
    /// The batch, for each expert.
    pub x: f64,
    pub flops: f64,
    pub bytes: f64,
    #[serde(alias = "time")]
    pub time_ns: f64,
}

impl Point {
    pub fn teraflops(&self) -> f64 {
        self.flops / self.time_ns / 1e3
    }

    pub fn terabytes_per_second(&self) -> f64 {
        self.bytes / self.time_ns / 1e3
    }
}

pub(crate) fn to_csv(points: &[Point]) -> String {
    let line = |Point { x, flops, bytes, time_ns }: &Point| {
        format!("{x},{flops:.0},{bytes:.0},{time_ns:.0}\n")
    };
    ["x,flops,bytes,time_ns\n".into()].into_iter().chain(points.iter().map(line)).collect()
}

/// In the order of `x`.
pub(crate) fn read_csv(path: &Path) -> Result<Vec<Point>> {
    let text = text::read(path, MAX_CSV_BYTES)?.to_ascii_lowercase();
    // Spreadsheets choose their own separator, and write rows that hold nothing else.
    let is_blank = |line: &str| line.trim_matches([',', ';', '\t', ' ']).is_empty();
    let text =
        Vec::from_iter(text.lines().map(|line| if is_blank(line) { "" } else { line })).join("\n");
    let separator = text.bytes().find(|byte| b",;\t".contains(byte)).unwrap_or(b',');
    // Where the comma does not part the fields, a spreadsheet writes it for the decimal point.
    let is_grouped = |field: &str| field.contains(',') && field.matches([',', '.']).count() > 1;
    if separator != b','
        && let Some(field) = text.split([';', '\t', '\n']).find(|it| is_grouped(it))
    {
        return Err(Error::file(
            path,
            format!("has {field:.40?}; save its numbers without commas between thousands"),
        ));
    }
    let text = if separator == b',' { text } else { text.replace(',', ".") };
    let mut reader = csv::ReaderBuilder::new()
        .delimiter(separator)
        .trim(csv::Trim::All)
        .from_reader(text.as_bytes());
    let refuse =
        |why: String| Error::file(path, format!("must be a table of x,flops,bytes,time_ns: {why}"));
    let points: Result<Vec<Point>, _> = reader.deserialize().collect();
    let mut points = points.map_err(|error| {
        let advice = if separator == b',' && text.contains('"') {
            "; a number may hold no comma, and needs a decimal point"
        } else {
            ""
        };
        refuse(format!("{error}{advice}"))
    })?;
    let is_sound = |it: &Point| {
        [it.x, it.flops, it.bytes, it.time_ns].iter().all(|n| (1e-9..1e30).contains(n))
    };
    if let Some(row) = points.iter().position(|point| !is_sound(point)) {
        return Err(refuse(format!(
            "row {} has a number that is not positive and finite",
            row + 1
        )));
    }
    points.sort_by(|a, b| a.x.total_cmp(&b.x));
    if points.is_empty() { Err(refuse("it has no rows".into())) } else { Ok(points) }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) struct Roofs {
    pub teraflops: f64,
    pub terabytes_per_second: f64,
}

impl Roofs {
    /// The bytes that are filled, and the side of the GEMM. The emulator's speed means nothing,
    /// so it gets sizes that it can finish.
    pub fn sizes(stream: &Stream) -> (usize, usize) {
        let is_emulated = matches!(stream.device().facts().id, DeviceId::Emulator(_));
        if is_emulated { (1 << 20, 16) } else { (4 << 30, 8192) }
    }

    /// As the script does: by filling memory, and by a square GEMM of the activations' type.
    pub fn measure(stream: &Stream, dtype: DType) -> Outcome<Self> {
        let (bytes, side) = Self::sizes(stream);
        let memory = Tensor::unfilled(stream, DType::Uint8, &[bytes])?;
        let (backend, rows) = (stream.device().backend(), Rows::one(memory.view().address, bytes));
        // SAFETY: the rows are the tensor, and timing waits for the stream.
        let fill = || unsafe { backend.fill(stream.handle(), rows, 1) };
        let times = (0..7).map(|_| stream.time(fill)).collect::<Result<_>>()?;
        drop(memory);

        let mut size =
            gemm::Size::new(Machine::of(stream), dtype, Grouping::Dense, [1, side, side, side]);
        if dtype.is_fp8() {
            (size.shape.a_scaling, size.shape.format) = (Scaling::Row, Format::TENSOR);
        }
        Ok(Self {
            teraflops: gemm::run(stream, size, 0)?[0].teraflops,
            terabytes_per_second: bytes as f64 / median(times).as_secs_f64() / 1e12,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::assert_refused;

    #[test]
    fn a_table_reads_back_however_it_was_saved_or_says_what_is_wrong() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let read =
            |text: String| std::fs::write(&file, text).map(|()| read_csv(file.path())).unwrap();
        let points = [4.0, 8.0].map(|x| Point { x, flops: 3e15 * x, bytes: 7e11, time_ns: 123.0 });
        let text = to_csv(&points);
        let saved = format!(
            "\u{feff}{}",
            text.replace("time_ns", "Time").replace(',', ", ").replace('\n', "\r\n")
        );
        assert_eq!([read(text.clone()).unwrap(), read(saved).unwrap()], [points; 2]);
        assert_eq!(read(text.replace(',', ";") + ";;;\n  \n").unwrap(), points);
        let halves = points.map(|point| Point { time_ns: 123.5, ..point });
        assert_eq!(read(text.replace(',', ";").replace("123", "123,5")).unwrap(), halves);
        assert_refused(read(text.replace(',', ";").replace("123", "1.234,5")), "/", "thousands");
        assert_refused(read(text.replace("123", "\"123,5\"")), "/", "needs a decimal point");
        assert_refused(read(text.replace("123", "0")), "/", "row 1 has a number");
        assert_refused(read(text.replace("flops", "ops")), "/", "missing field `flops`");
    }
}
