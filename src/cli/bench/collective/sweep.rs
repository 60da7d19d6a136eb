//! A finished sweep, as a report and as entries of a tuning table.

use serde_json::json;

use super::Arguments;
use crate::{
    Group,
    bench::collective::{Job, Timing},
    cli::{Report, options::describe},
    collective::{
        table::{Entry, Hardware, Table},
        tuned::GATHER_ALGORITHM,
    },
};

pub(super) struct Sweep<'a> {
    pub arguments: &'a Arguments,
    pub job: &'a Job,
    pub group: &'a Group,
    pub timings: Vec<Timing>,
}

impl Sweep<'_> {
    fn entries(&self) -> impl Iterator<Item = Entry> {
        self.timings.iter().zip(&self.job.counts).map(|(timing, count)| Entry {
            bytes: count * self.job.dtype.size(),
            algorithm: match self.job.gathers {
                true => GATHER_ALGORITHM.into(),
                false => format!("default_allreduce_{}", timing.choice.algorithm),
            },
            geometry: timing.choice.geometry,
            is_symmetric: self.job.is_symmetric,
            microseconds: timing.microseconds.map(|time| (time * 100.0).round() / 100.0),
        })
    }

    pub fn added_to(&self, mut table: Table) -> Table {
        let hardware = Hardware::new(&self.group.device().facts().name, self.group.size());
        for entry in self.entries().filter(|_| self.arguments.autotune) {
            table.set(&hardware, &self.arguments.collective, entry);
        }
        table
    }

    pub fn report(&self, scratch_bytes: usize) -> Report {
        let (Arguments { collective, dtype, .. }, ranks) = (self.arguments, self.group.size());
        let hops = if self.job.gathers { 1.0 } else { 2.0 };
        let bus_factor = if ranks == 1 { 1.0 } else { hops * (ranks - 1) as f64 / ranks as f64 };
        let mut rows = vec![
            "batch msg total algorithm nblocks nthreads time_us algBW_GB/s busBW_GB/s check max_diff mean_diff mismatch"
                .split(' ')
                .map(String::from)
                .collect::<Vec<_>>(),
        ];
        let mut records = Vec::new();
        for ((entry, timing), batch) in
            self.entries().zip(&self.timings).zip(&self.arguments.batch_sizes.0)
        {
            let total = if self.job.gathers { entry.bytes * ranks } else { entry.bytes };
            let speed = timing.microseconds.map(|time| total as f64 / time / 1e3);
            let bus_speed = speed.map(|speed| speed * bus_factor);
            let differences = timing.differences;
            let check =
                differences.map_or("SKIP", |it| if it.mismatches == 0 { "PASS" } else { "FAIL" });
            let (largest, mean) =
                differences.map(|it| (it.largest, it.sum / it.compared as f64)).unzip();
            let count = |count: Option<usize>| count.map_or("auto".into(), |it| it.to_string());
            let fixed = |value: Option<f64>| value.map_or("-".into(), |it| format!("{it:.2}"));
            rows.push(vec![
                batch.to_string(),
                human_size(entry.bytes),
                human_size(total),
                entry.algorithm.clone(),
                count(entry.geometry.blocks),
                count(entry.geometry.threads),
                fixed(timing.microseconds),
                fixed(speed),
                fixed(bus_speed),
                check.into(),
                largest.map_or("-".into(), six_digits),
                mean.map_or("-".into(), six_digits),
                differences.map_or("-".into(), |it| format!("{}/{}", it.mismatches, it.compared)),
            ]);
            records.push(json!({
                "batch": batch, "message_bytes": entry.bytes, "total_bytes": total,
                "algorithm": entry.algorithm, "nblocks": entry.geometry.blocks,
                "nthreads": entry.geometry.threads, "microseconds": timing.microseconds,
                "algorithm_gb_per_second": speed, "bus_gb_per_second": bus_speed, "check": check,
                "max_diff": largest, "mean_diff": mean, "mismatches": differences.map(|it| it.mismatches),
            }));
        }

        let device = self.group.device().to_string();
        let shares = self.group.sharers() > 1;
        let heading = format!(
            "{collective} of {dtype} with {} of scratch, on {}",
            human_size(scratch_bytes),
            describe(self.group)
        );
        let json = json!({
            "device": device, "ranks": ranks, "shares_gpu": shares, "collective": collective,
            "dtype": dtype.name(), "scratch_bytes": scratch_bytes, "timings": records,
        });
        Report::new([heading].into_iter().chain(ruled(&rows)), json)
    }
}

/// The first row is the heading.
fn ruled(rows: &[Vec<String>]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    let widths: Vec<usize> = (0..rows[0].len()).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}"));
        cells.collect::<Vec<_>>().join(" | ").trim_end().to_owned()
    };
    let mut lines: Vec<String> = rows.iter().map(line).collect();
    lines.insert(1, widths.iter().map(|&width| "-".repeat(width)).collect::<Vec<_>>().join("-+-"));
    lines
}

fn human_size(bytes: usize) -> String {
    let power = (bytes.max(1).ilog2() / 10).min(3);
    let unit = ["B", "KiB", "MiB", "GiB"][power as usize];
    format!("{:.1} {unit}", bytes as f64 / 1024f64.powi(power as i32))
}

fn six_digits(value: f64) -> String {
    format!("{value:.5e}").parse().unwrap_or(value).to_string()
}
