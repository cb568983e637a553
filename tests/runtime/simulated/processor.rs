//! The simulated command processor. Whatever order the packets leave open, it takes the least likely: the reverse.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use uopc::Result;
use uopc::encode::kernel_variables;
use uopc::exec::{HostTimeline, Kernel, Queue, QueueRequest};
use uopc::uop::eval::Evaluator;
use uopc::uop::{Access, Graph, Id, verify_kernel};

use super::Panel;

const NAP: Duration = Duration::from_micros(50);

pub struct Loaded {
    evaluator: Mutex<Evaluator>,
    /// The bytes of each, and whether they are written.
    params: Vec<(usize, bool)>,
    variables: Vec<Id>,
}

impl Loaded {
    pub fn new(graph: &Graph, kernel: Id) -> Result<Self> {
        let param = |(id, access)| (graph.size(id) as usize * graph.dtype(id).bytes(), access != Access::Read);
        let params = verify_kernel(graph, kernel)?.into_iter().map(param).collect();
        Ok(Self {
            evaluator: Mutex::new(Evaluator::new(graph, kernel)?),
            params,
            variables: kernel_variables(graph, kernel),
        })
    }

    fn run(&self, mut arguments: Reader) {
        let addresses = arguments.list();
        let values: Vec<u64> = self.variables.iter().map(|_| arguments.word()).collect();
        let mut copies: Vec<Vec<u8>> = self.params.iter().map(|&(bytes, _)| vec![0; bytes]).collect();
        copies
            .iter_mut()
            .zip(&addresses)
            .for_each(|(copy, &from)| move_bytes(copy.as_mut_ptr() as u64, from, copy.len() as u64));
        let mut memory: Vec<&mut [u8]> = copies.iter_mut().map(Vec::as_mut_slice).collect();
        let variable = |id| Some(vec![values[self.variables.iter().position(|&known| known == id)?]]);
        self.evaluator.lock().unwrap().run(&mut memory, &(0..addresses.len()).collect::<Vec<_>>(), variable).unwrap();
        for ((copy, &to), _) in copies.iter().zip(&addresses).zip(&self.params).filter(|(_, param)| param.1) {
            move_bytes(to, copy.as_ptr() as u64, copy.len() as u64);
        }
    }
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

fn move_bytes(to: u64, from: u64, bytes: u64) {
    // SAFETY: the packets name regions of this size.
    unsafe { (to as *mut u8).copy_from(from as *const u8, bytes as usize) }
}

#[derive(Clone, Copy)]
struct Reader(u64);

impl Reader {
    fn word(&mut self) -> u64 {
        self.0 += 8;
        // SAFETY: the packets are whole, and stay until their replay has finished.
        unsafe { *((self.0 - 8) as *const u64) }
    }

    fn list(&mut self) -> Vec<u64> {
        (0..self.word() / 8).map(|_| self.word()).collect()
    }

    /// Runs the launch or the copy that it points to.
    fn work(mut self) {
        match [self.word(), self.word(), self.word()] {
            // SAFETY: an entry is a `Loaded`.
            [1, kernel, arguments] => unsafe { &*(kernel as *const Loaded) }.run(Reader(arguments)),
            [2, to, from] => move_bytes(to, from, self.word()),
            other => panic!("{other:?} is no work"),
        }
    }
}

struct Registers {
    ring: [AtomicU64; 2],
    written: AtomicU64,
    read: AtomicU64,
    timeline: HostTimeline,
    closed: AtomicBool,
}

pub struct Processor(Arc<Registers>, Option<JoinHandle<()>>);

impl Processor {
    pub fn start(request: &QueueRequest, panel: Arc<Panel>) -> Self {
        let (ring, written, read, closed) = Default::default();
        let registers =
            Arc::new(Registers { ring, written, read, timeline: HostTimeline::new(request.timeline_start), closed });
        let own = registers.clone();
        Self(registers, Some(thread::spawn(move || own.serve(&panel))))
    }
}

impl Registers {
    fn serve(&self, panel: &Panel) {
        let mut open = Vec::new();
        while !self.closed.load(SeqCst) {
            let read = self.read.load(SeqCst);
            if read == self.written.load(SeqCst) || panel.paused.load(SeqCst) {
                thread::sleep(NAP);
                continue;
            }
            self.decode(Reader(self.ring[read as usize % 2].load(SeqCst)), &mut open);
            self.read.store(read + 1, SeqCst);
        }
    }

    /// `open` is the work that nothing has forced to finish yet.
    fn decode(&self, mut packets: Reader, open: &mut Vec<Reader>) {
        let mut signalled = None;
        loop {
            let (start, kind) = (packets, packets.word());
            // The packets may be gone once the last signal is seen, so it waits until the end mark has been read.
            signalled.take().into_iter().for_each(|value| self.timeline.raise(value));
            if kind == 3 || kind == 5 {
                open.drain(..).rev().for_each(Reader::work);
            }
            match kind {
                0 => return,
                1 | 2 => {
                    open.push(start);
                    packets.0 += 8 * (kind + 1);
                }
                3 => {}
                4 => {
                    // SAFETY: the symbol `timeline` is a `HostTimeline`.
                    let timeline = unsafe { &*(packets.word() as *const HostTimeline) };
                    timeline.wait(packets.word(), Duration::from_secs(600));
                }
                5 => signalled = Some(packets.word()),
                6 => run_tasks(packets.list()),
                _ => panic!("{kind} is no packet"),
            }
        }
    }
}

fn run_tasks(mut tasks: Vec<u64>) {
    let mut done = HashSet::new();
    while let Some(ready) =
        tasks.iter().rposition(|&task| Reader(task + 8).list().iter().all(|before| done.contains(before)))
    {
        let task = tasks.remove(ready);
        let mut reader = Reader(task + 8);
        reader.list();
        reader.work();
        done.insert(task);
    }
    assert!(tasks.is_empty());
}

impl Queue for Processor {
    fn handle(&self) -> u64 {
        0
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        Some(match name {
            "ring" => self.0.ring.as_ptr() as u64,
            "written" => self.0.written.as_ptr() as u64,
            "read" => self.0.read.as_ptr() as u64,
            "timeline" => &raw const self.0.timeline as u64,
            _ => return None,
        })
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        Ok(self.0.timeline.wait(value, timeout))
    }

    fn drain(&self, _: Duration) -> bool {
        self.0.read.load(SeqCst) == self.0.written.load(SeqCst)
    }
}

impl Drop for Processor {
    fn drop(&mut self) {
        self.0.closed.store(true, SeqCst);
        self.1.take().unwrap().join().unwrap();
    }
}
