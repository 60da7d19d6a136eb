//! The command, as a user runs it.

mod basics;
mod bench;
mod bundles;
mod collective;
mod faults;
mod gpu;
mod prewarm;
mod remote;
mod s3;
mod serve;
mod spills;
mod support;
