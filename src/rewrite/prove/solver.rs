//! A running `z3`, spoken to in SMT-LIB.

use std::io::{BufRead, BufReader, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

/// How long z3 may overrun its own time-out, or take over a simple question, before it is stopped.
const PATIENCE: Duration = Duration::from_secs(5);
const END_OF_REPLY: &str = "end-of-reply";

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Answer {
    Sat,
    Unsat,
    Unknown,
}

pub(super) struct Solver {
    program: PathBuf,
    child: Child,
    questions: Sender<String>,
    lines: Receiver<String>,
}

impl Solver {
    pub fn start(program: PathBuf) -> Option<Self> {
        let mut command = Command::new(&program);
        command.args(["-in", "-memory:4096"]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
        let mut child = command.spawn().ok()?;
        let (output, (sender, lines)) = (BufReader::new(child.stdout.take()?), channel());
        std::thread::spawn(move || output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        // z3 works on a long script as it reads it, so writing one can block for longer than its time-out.
        let (mut input, (questions, asked)) = (child.stdin.take()?, channel::<String>());
        std::thread::spawn(move || asked.iter().try_for_each(|text| input.write_all(text.as_bytes())));
        let mut solver = Self { program, child, questions, lines };
        solver.ask("(push)", PATIENCE).map(|_| solver)
    }

    fn ask(&mut self, commands: &str, limit: Duration) -> Option<String> {
        self.questions.send(format!("{commands}\n(echo \"{END_OF_REPLY}\")\n")).ok()?;
        let (start, mut reply) = (Instant::now(), String::new());
        loop {
            match self.lines.recv_timeout(limit.saturating_sub(start.elapsed())).ok()? {
                line if line.contains(END_OF_REPLY) => return Some(reply),
                line => reply += &line,
            }
        }
    }

    /// Whether the assertions have a solution. Any reply but a clean `sat` or `unsat` is no answer.
    pub fn check(&mut self, script: &str, tactic: &str, timeout: Duration) -> Answer {
        let millis = timeout.as_millis().clamp(1, i32::MAX as u128);
        let commands = format!("(pop)\n(push)\n{script}(set-option :timeout {millis})\n(check-sat-using {tactic})");
        match self.ask(&commands, timeout.saturating_add(PATIENCE)).as_deref() {
            Some("sat") => Answer::Sat,
            Some("unsat") => Answer::Unsat,
            Some(reply) => {
                tracing::debug!(reply, script, "z3 gave no answer");
                Answer::Unknown
            }
            None => {
                // Left running, it would give its late answer to the next question.
                self.stop();
                if let Some(fresh) = Self::start(self.program.clone()) {
                    *self = fresh;
                }
                Answer::Unknown
            }
        }
    }

    /// The value of a term in the last solution.
    pub fn value(&mut self, term: &str) -> Option<String> {
        self.ask(&format!("(eval {term} :completion true)"), PATIENCE)
    }

    fn stop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Drop for Solver {
    fn drop(&mut self) {
        self.stop();
    }
}
