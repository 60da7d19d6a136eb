use std::{
    fs,
    path::Path,
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use proptest::prelude::*;

use super::{Bundle, Disk, Entry, Id, Maker, bundle::Writer};
use crate::testing::assert_refused;

/// Some 10 KB, under an id of its own.
fn entry(number: u32) -> Entry {
    let mut entry = Entry::decode(include_bytes!("../../tests/data/format-1.kernel")).unwrap();
    entry.description.id = Id::from_bytes(blake3::hash(&number.to_le_bytes()).into());
    entry.binary = number.to_le_bytes().repeat(2500);
    entry
}

fn read(disk: &Disk, number: u32) -> Option<Entry> {
    disk.all(&entry(number).description.id).next()
}

fn bundle_of(path: &Path, entries: &[Entry]) -> Vec<u8> {
    let mut writer = Writer::new(path).unwrap();
    entries.iter().for_each(|entry| writer.add(entry).unwrap());
    writer.finish().unwrap();
    fs::read(path).unwrap()
}

#[test]
fn ten_times_the_cap_is_written_beside_readers_who_never_see_a_bad_entry() {
    const CAP: u64 = 500_000;
    let folder = tempfile::tempdir().unwrap();
    let open = || Disk::new(Some(folder.path().into())).capped(CAP);
    open().pin(&entry(0).description.id).unwrap();
    open().write(&entry(0), Maker::Here).unwrap();
    fs::write(folder.path().join("v1/work/orphan.partial"), "half").unwrap();

    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let disk = open();
                for number in (1..=500).cycle().take_while(|_| !is_done.load(Ordering::Relaxed)) {
                    assert!(read(&disk, number).is_none_or(|found| found == entry(number)));
                }
                assert_eq!(disk.damaged(), 0);
            });
        }
        let write = |first: u32| {
            let disk = open();
            (first..=500).step_by(4).try_for_each(|number| disk.write(&entry(number), Maker::Here))
        };
        let written =
            [1, 2, 3, 4].map(|first| scope.spawn(move || write(first))).map(|it| it.join());
        is_done.store(true, Ordering::Relaxed);
        written.into_iter().for_each(|result| result.unwrap().unwrap());
    });

    let bytes: u64 = open().list().map(|listed| listed.bytes).sum();
    assert!((CAP / 2..=CAP).contains(&bytes), "{bytes}");
    assert_eq!(read(&open(), 0), Some(entry(0)));
    assert_eq!(fs::read_dir(folder.path().join("v1/work")).unwrap().count(), 0);
}

#[test]
fn the_least_recently_used_entry_goes_first() {
    let folder = tempfile::tempdir().unwrap();
    let disk = Disk::new(Some(folder.path().into())).capped(39_000);
    (0..3).for_each(|number| disk.write(&entry(number), Maker::Here).unwrap());
    read(&disk, 0).unwrap();
    disk.write(&entry(3), Maker::Elsewhere).unwrap();
    assert_eq!([0, 1, 2, 3].map(|number| read(&disk, number).is_some()), [true, false, true, true]);
    assert_eq!(disk.evicted(), 1);
}

#[test]
fn a_cache_that_has_lost_its_tally_is_counted_again() {
    let folder = tempfile::tempdir().unwrap();
    let disk = Disk::new(Some(folder.path().into()));
    (0..9).for_each(|number| disk.write(&entry(number), Maker::Here).unwrap());
    fs::remove_file(folder.path().join("v1/tally")).unwrap();
    let disk = disk.capped(39_000);
    disk.write(&entry(9), Maker::Here).unwrap();
    assert_eq!(disk.list().count(), 3);
}

#[test]
fn a_name_that_would_escape_makes_an_entry_malformed_whatever_its_checksums() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("bundle");
    let changes: [fn(&mut Entry); 4] = [
        |entry| entry.description.compiler_fingerprint = "../../../escaped".into(),
        |entry| entry.description.compiler_fingerprint = "/escaped".into(),
        |entry| entry.description.kernel = "../escaped".into(),
        |entry| entry.description.compiler = "\u{1b}[2J".into(),
    ];
    for change in changes {
        let mut hostile = entry(1);
        change(&mut hostile);
        bundle_of(&path, &[hostile]);
        let bundle = Bundle::open(&path).unwrap();
        assert_refused(bundle.read(&bundle.records()[0]), "/", "description is malformed");
    }
    let escaping = format!("\"{}/escaped\"", "/..".repeat(19));
    assert!(serde_json::from_str::<Id>(&escaping).is_err());
}

#[test]
fn a_bundle_of_format_1_opens() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1.bundle");
    let bundle = Bundle::open(Path::new(path)).unwrap();
    let [record] = bundle.records() else { panic!("it has one entry") };
    let stored = Entry::decode(include_bytes!("../../tests/data/format-1.kernel")).unwrap();
    assert_eq!(bundle.read(record).unwrap(), stored);
}

proptest! {
    #![proptest_config(crate::testing::seeded())]
    #[test]
    fn a_bundle_gives_back_its_entries_and_shows_any_damage(
        numbers in prop::collection::vec(0..6u32, 0..5),
        place in prop_oneof![0..400usize, 0..50_000usize],
        bit in prop::option::of(0..8u8),
    ) {
        let folder = tempfile::tempdir().unwrap();
        let (path, entries) = (folder.path().join("bundle"), Vec::from_iter(numbers.into_iter().map(entry)));
        let mut bytes = bundle_of(&path, &entries);
        let bundle = Bundle::open(&path).unwrap();
        for entry in &entries {
            prop_assert_eq!(Vec::from_iter(bundle.all(&entry.description.id)), [entry.clone()]);
        }

        let place = place % bytes.len();
        match bit {
            Some(bit) => bytes[place] ^= 1 << bit,
            None => bytes.truncate(place),
        }
        fs::write(&path, bytes).unwrap();
        let is_whole = |bundle: Bundle| bundle.records().iter().all(|at| bundle.read(at).is_ok());
        prop_assert!(!Bundle::open(&path).is_ok_and(is_whole));
    }
}
