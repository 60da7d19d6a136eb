//! Shows how far a command has come.

use std::{
    sync::Mutex,
    time::{Duration, Instant},
};

use super::note;
use crate::sync::locked;

/// A bar on a terminal. Elsewhere, as in a build's log, a line every few seconds.
pub(super) fn progress(steps: usize) -> Progress {
    let bar = indicatif::ProgressBar::new(steps as u64);
    Progress { bar, reported: Mutex::new(Instant::now()) }
}

pub(super) struct Progress {
    pub(super) bar: indicatif::ProgressBar,
    reported: Mutex<Instant>,
}

impl Progress {
    pub(super) fn step(&self) {
        self.bar.inc(1);
        let mut reported = locked(&self.reported);
        if self.bar.is_hidden() && reported.elapsed() > Duration::from_secs(5) {
            *reported = Instant::now();
            note(format!("{} of {} done", self.bar.position(), self.bar.length().unwrap_or(0)));
        }
    }

    pub(super) fn note(&self, line: String) {
        self.bar.suspend(|| note(line));
    }

    pub(super) fn finish(self) {
        self.bar.finish_and_clear();
    }
}
