//! Device `nv` from an embedder's side, with a channel that nothing reads.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use uopc::backends::nv::{Channel, Gpu, Nv, Properties};
use uopc::encode::QueueKind;
use uopc::exec::{HostMemory, Memory};
use uopc::uop::Program;
use uopc::{CompileOptions, Compiled, ErrorKind, Registry, Result};

use crate::common::{named, needing};
use crate::support::{Trial, program, test};

const TOKEN: u32 = 0x77;

/// A ring of four entries, the USERD and the doorbell, in that order.
#[repr(align(8))]
struct Words([AtomicU32; 8 + 128 + 1]);

struct Idle {
    channel: Channel,
    words: Box<Words>,
    /// Where all of its memory is said to be.
    address: u64,
}

impl Idle {
    fn new(address: u64) -> Self {
        let words = Box::new(Words(std::array::from_fn(|_| AtomicU32::new(0))));
        let start = NonNull::from(&words.0).cast::<u32>();
        // SAFETY: the words last as long as the channel.
        let channel = unsafe { Channel::new(start.cast(), 4, start.add(8), start.add(136), TOKEN) }.unwrap();
        Self { channel, words, address }
    }
}

struct Placed(HostMemory, u64);

// SAFETY: it owns the host's bytes, and nothing uses the handle.
unsafe impl Memory for Placed {
    fn handle(&self) -> u64 {
        self.1
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn host(&self) -> Option<NonNull<u8>> {
        self.0.host()
    }
}

// SAFETY: nothing runs.
unsafe impl Gpu for Idle {
    fn properties(&self) -> Properties {
        Properties::new(86, 2)
    }

    fn channel(&self, _: QueueKind) -> &Channel {
        &self.channel
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(Placed(HostMemory::new(bytes)?, self.address)))
    }

    fn allocate_shared(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.allocate(bytes)
    }
}

/// A program that passes one buffer to a kernel of raw PTX.
fn compile(address: u64, declarations: &str, params: &str, body: &str) -> Result<Compiled> {
    let source = format!(
        ".version 8.1\n.target sm_80\n.address_size 64\n{declarations}\n.visible .entry raw({params}) {{ .reg .b64 a; {body} ret; }}"
    );
    let text = format!("output y: i32[1]\ncall(code<entry \"raw\" [write] {source:?}>(1, 1, 1, 1, 1, 1), y)");
    let mut options = CompileOptions::default();
    options.allow_code = true;
    let device = Registry::new().register(Nv::new().with_gpu(Arc::new(Idle::new(address)))).open("nv")?;
    device.compile_with(&Program::parse("raw", &text)?, &options)
}

fn arguments_are_held_to_the_cubin() {
    let refusal = |declarations, params, body| match compile(1 << 20, declarations, params, body) {
        Ok(compiled) => compiled.instantiate().err().map(|error| error.to_string()),
        Err(error) => Some(error.to_string()),
    };
    assert_eq!(refusal("", ".param .u64 p", ""), None);
    for (declarations, params, body, cause) in [
        ("", ".param .u32 p", "", "of 8 bytes each"),
        ("", ".param .u64 p, .param .u64 q", "", "takes 2 arguments, and its call has 1"),
        (".global .u64 g;", ".param .u64 p", "mov.u64 a, g; st.global.u64 [a], a;", "no global variables"),
    ] {
        let error = refusal(declarations, params, body).unwrap();
        assert!(error.contains(cause), "{error}");
    }
}

fn memory_that_a_channel_cannot_reach_is_refused() {
    let unaligned = compile(64, "", ".param .u64 p", "").unwrap_err();
    assert!(unaligned.to_string().contains("at a multiple of 256"), "{unaligned}");
    let far = compile(1 << 40, "", ".param .u64 p", "").unwrap().instantiate().unwrap_err();
    assert!(far.to_string().contains("below 2^40"), "{far}");
}

fn own_entries_fill_all_but_one_place_of_the_ring() {
    let Idle { channel, words, .. } = &Idle::new(0);
    let [get, put, doorbell] = [8 + 0x22, 8 + 0x23, 136].map(|word| &words.0[word]);
    // SAFETY: nothing reads the entries.
    let push = |entry| unsafe { channel.push(entry, Duration::ZERO) };
    (1..=3).for_each(|entry| push(entry).unwrap());
    assert_eq!(push(4).unwrap_err().kind(), ErrorKind::Timeout);
    assert_eq!([put.load(SeqCst), doorbell.load(SeqCst)], [3, TOKEN]);
    get.store(2, SeqCst);
    (4..=5).for_each(|entry| push(entry).unwrap());
    assert_eq!([0, 2, 4, 6].map(|word| words.0[word].load(SeqCst)), [5, 2, 3, 4]);
    get.store(u32::MAX, SeqCst);
    assert!(push(6).unwrap_err().to_string().contains("GPGet is"));
}

pub fn trials() -> Vec<Trial> {
    let own = named![arguments_are_held_to_the_cubin, memory_that_a_channel_cannot_reach_is_refused];
    let mut trials = needing("nv_embedder", &program(&["ptxas"]).map(drop), &own);
    trials.push(test(
        "nv_embedder::own_entries_fill_all_but_one_place_of_the_ring",
        own_entries_fill_all_but_one_place_of_the_ring,
    ));
    trials
}
