//! The parts that drivers are made of, used from outside the crate.
#![allow(unsafe_code)]

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use uopc::exec::kit::{
    CopyEngine, DriverMemory, EventTimeline, LastError, Library, ScratchDir, StagedCopier, StagedMemory, Staging,
    StatusCodes, Tool, Transfer, event_times, function_table,
};
use uopc::exec::{HostMemory, Memory};
use uopc::{Error, ErrorKind, Result};

use crate::common::fails;
use crate::support::{Trial, tests};

pub fn trials() -> Vec<Trial> {
    tests![
        staged_copies_of_any_length_arrive,
        staging_is_opened_by_the_first_copy_that_can,
        a_stalled_copy_is_waited_for_by_the_next,
        staging_buffers_that_a_device_may_write_are_not_freed,
        a_timeline_rises_in_order,
        event_times_count_back_from_the_latest,
        statuses_and_errors_map_both_ways,
        a_table_binds_or_names_what_is_missing,
        a_tool_that_fails_or_is_missing_says_why,
    ]
}

const STAGING_BYTES: usize = 8;

#[derive(Default)]
struct Probe {
    is_stalled: AtomicBool,
    opened: AtomicUsize,
    freed: AtomicUsize,
}

/// It copies only when it is waited for, so a missing wait shows as wrong bytes.
struct LateEngine([Option<Transfer>; 2], Arc<Probe>);

// SAFETY: `wait` makes the copy.
unsafe impl CopyEngine for LateEngine {
    unsafe fn start(&mut self, transfer: Transfer) -> Result<()> {
        assert!((1..=STAGING_BYTES).contains(&transfer.bytes));
        assert!(self.0[transfer.stage].replace(transfer).is_none(), "its staging buffer is in use");
        Ok(())
    }

    fn wait(&mut self, stage: usize) -> Result<()> {
        if self.0[stage].is_some() && self.1.is_stalled.load(SeqCst) {
            return Err(Error::new(ErrorKind::Timeout, "stalled"));
        }
        if let Some(Transfer { to, from, bytes, .. }) = self.0[stage].take() {
            // SAFETY: whoever started it has vouched for the spans, which are on the host.
            unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes) };
        }
        Ok(())
    }
}

fn driver_memory(bytes: usize, probe: &Arc<Probe>) -> DriverMemory {
    let (block, probe) = (HostMemory::new(bytes).unwrap(), probe.clone());
    // SAFETY: the block lasts until the release.
    unsafe {
        DriverMemory::new(block.handle(), bytes, move || {
            drop(block);
            probe.freed.fetch_add(1, SeqCst);
        })
    }
}

fn staged(bytes: usize) -> (StagedMemory, Arc<Probe>) {
    let probe = Arc::new(Probe::default());
    let own = probe.clone();
    let copier = StagedCopier::new(move || {
        if own.is_stalled.load(SeqCst) {
            return Err(Error::new(ErrorKind::OutOfMemory, "nothing to pin"));
        }
        own.opened.fetch_add(1, SeqCst);
        // SAFETY: the bytes are the host's.
        let buffer = || Box::new(unsafe { driver_memory(STAGING_BYTES, &own).shared_with_host() });
        Staging::new(Box::new(LateEngine([None; 2], own.clone())), [buffer(), buffer()])
    });
    // SAFETY: the engine copies between the host's addresses.
    (unsafe { StagedMemory::new(Box::new(driver_memory(bytes, &probe)), &copier) }, probe)
}

fn staged_copies_of_any_length_arrive() {
    let (memory, mut expected) = (staged(48).0, [0u8; 48]);
    assert!(memory.host().is_none());
    memory.write(0, &expected).unwrap();
    for length in 0..=5 * STAGING_BYTES + 1 {
        let (offset, data) = (length % 7, (0..length).map(|at| (at + 3 * length) as u8).collect::<Vec<_>>());
        memory.write(offset, &data).unwrap();
        expected[offset..][..length].copy_from_slice(&data);
        let (mut part, mut whole) = (vec![0; length], [0; 48]);
        memory.read(offset, &mut part).and_then(|()| memory.read(0, &mut whole)).unwrap();
        assert_eq!((part, whole), (data, expected));
    }
    fails(memory.write(41, &[0; 8]), "past the end");
    fails(memory.read(usize::MAX, &mut [0]), "past the end");
}

fn staging_is_opened_by_the_first_copy_that_can() {
    let (memory, probe) = staged(4);
    assert_eq!(probe.opened.load(SeqCst), 0);
    probe.is_stalled.store(true, SeqCst);
    fails(memory.write(0, &[1]), "nothing to pin");
    probe.is_stalled.store(false, SeqCst);
    memory.write(0, &[1]).and_then(|()| memory.write(1, &[2])).unwrap();
    drop(memory);
    assert_eq!([probe.opened.load(SeqCst), probe.freed.load(SeqCst)], [1, 3]);
}

/// Memory whose last read has timed out.
fn stalled() -> (StagedMemory, Arc<Probe>) {
    let (memory, probe) = staged(20);
    memory.write(0, &[7; 20]).unwrap();
    probe.is_stalled.store(true, SeqCst);
    fails(memory.read(0, &mut [0; 20]), "stalled");
    (memory, probe)
}

fn a_stalled_copy_is_waited_for_by_the_next() {
    let ((memory, probe), mut data) = (stalled(), [0; 20]);
    probe.is_stalled.store(false, SeqCst);
    memory.read(0, &mut data).unwrap();
    drop(memory);
    assert_eq!((data, probe.freed.load(SeqCst)), ([7; 20], 3));
}

fn staging_buffers_that_a_device_may_write_are_not_freed() {
    let (memory, probe) = stalled();
    drop(memory);
    assert_eq!(probe.freed.load(SeqCst), 1);
}

fn a_timeline_rises_in_order() {
    let mut timeline = EventTimeline::new(10);
    [(11, 'a'), (14, 'b'), (15, 'c')].into_iter().for_each(|(value, event)| timeline.signal(value, event));
    assert_eq!(
        [10, 11, 12, 15].map(|value| timeline.event_for(value).copied()),
        [None, Some('a'), Some('b'), Some('c')]
    );
    assert_eq!(timeline.advance(|&event| Ok(event != 'b')).unwrap(), 11);
    assert_eq!(timeline.event_for(11), None);
    fails(timeline.advance(|_| Err(Error::new(ErrorKind::Device, "lost"))), "lost");
    assert_eq!((timeline.retire(|_| Ok(true)).unwrap(), timeline.reached()), (Some('b'), 14));
}

fn event_times_count_back_from_the_latest() {
    let (events, latest) = ([None, Some(1000.0), None, Some(1500.0)], (&Some(4000.0), Duration::from_secs(10)));
    let times = event_times(&events, latest, |&from, &to| Some(to? - from?));
    assert_eq!(times, [0, 7000, 0, 7500].map(Duration::from_millis));
}

fn statuses_and_errors_map_both_ways() {
    struct Codes;
    impl StatusCodes for Codes {
        const OUT_OF_MEMORY: &[i32] = &[2];

        fn explain(&self, status: i32) -> String {
            format!("code {status}")
        }
    }
    let kinds = [0, 1, 2].map(|status| Codes.check("call", status).err().map(|error| error.kind()));
    assert_eq!(kinds, [None, Some(ErrorKind::Device), Some(ErrorKind::OutOfMemory)]);

    let (last, mut result) = (LastError::default(), 0);
    assert_eq!((last.output(Ok(5), &mut result), result), (0, 5));
    let status = last.status(Codes.check("launch", 1));
    assert_eq!([last.explain(status), last.explain(status)], ["launch: code 1", "status -1"]);
    last.status(Codes.check("launch", 1));
    assert_eq!(last.take(700), None);
}

const CC: Tool = Tool { variable: "UOPC_TEST_CC", names: &["no-such-cc", "cc"], package: "gcc" };

fn build(source: &str) -> Result<Vec<u8>> {
    CC.compile("unit.c", source, |cc, input, output| cc.args(["-shared", "-fPIC"]).arg(input).arg("-o").arg(output))
}

fn a_table_binds_or_names_what_is_missing() {
    function_table!(struct Old { fn twice(i32) -> i32; fn double(i32) -> i32 = "twice"; });
    function_table!(#[allow(dead_code)] struct New { fn twice(i32) -> i32; fn reset(); });
    let folder = ScratchDir::new().unwrap();
    let path = folder.write("driver.so", build("int twice(int x) { return 2 * x; }").unwrap()).unwrap();
    let absent = folder.path().join("absent.so");
    // SAFETY: the library was built just now, from that source.
    unsafe {
        let open = || Library::open([&absent, &path], "update it").unwrap();
        let old = Old::bind(open()).unwrap();
        assert_eq!(((old.twice)((old.double)(3)), old.library.name()), (12, path.as_os_str()));
        fails(New::bind(open()).map(drop), "driver.so lacks reset; update it");
        let error = Library::open([&absent], "install it").unwrap_err().to_string();
        assert!(error.starts_with(&format!("cannot open {}", absent.display())) && error.ends_with("; install it"));
    }
}

fn a_tool_that_fails_or_is_missing_says_why() {
    fails(build("#error not today"), "not today");
    fails(
        Tool { names: &["no-such-cc"], ..CC }.find(),
        "no-such-cc is missing; install gcc, or name it in UOPC_TEST_CC",
    );
}
