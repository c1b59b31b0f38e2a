//! The programs that run the workloads. They live from row to row, as starting one takes longer than
//! most measurements, and one that fails is replaced.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use dragon_tests::{Hosts, libexec, prefix};
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;

use crate::contest::Entrant;
use crate::options::Options;
use crate::remote;
use crate::report::Reading;
use crate::tenants::{Tenants, without_panics};

/// The budget of [`Who::Roomy`], in ordinary budgets.
pub(crate) const ROOMY_BUDGETS: u64 = 6;
/// How long a program that is told to end may take.
const GRACE: Duration = Duration::from_secs(3);
/// A shell's script that starts `$0` afresh for each request.
const LAUNCHER: &str = r#"while IFS= read -r request; do echo "$request" | "$0" || exit; done"#;

/// Where a workload runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Who {
    /// On NVIDIA's libraries.
    Native,
    /// On ours, over the socket.
    Served,
    /// The same, with a larger budget.
    Roomy,
    /// The same, on a daemon that lasts for one row, so that its peaks are that row's.
    Untouched,
    /// On ours, in a guest.
    Guest,
    /// In `peers.py`, with this library.
    Python(&'static str),
    /// In `arrays.py`, on NVIDIA's libraries.
    NativeArrays,
    /// The same with our package, in direct mode.
    DirectArrays,
    /// On ours, in a new program whose daemon is up and serves no other. The time runs from the
    /// program's start to its answer.
    Newcomer,
    /// The same, on NVIDIA's libraries.
    NativeNewcomer,
    /// In several VMs of a supervisor: see [`Tenants`].
    Tenants,
    /// On ours, in a VM whose GPU is behind TLS on loopback.
    Remote,
    /// In this process, as a TLS stream on loopback.
    PlainTls,
}

impl Who {
    /// How long the driver stays busy after its answer, which must not fall in the next side's time.
    fn settling(self) -> Duration {
        match self {
            // It ends, and our daemon starts its next worker too.
            Self::Newcomer => Duration::from_millis(1200),
            Self::NativeNewcomer => Duration::from_millis(400),
            // It has just freed gigabytes.
            Self::Python(_) => Duration::from_millis(100),
            _ => Duration::ZERO,
        }
    }
}

/// A peer's library is not installed.
#[derive(Debug, Deserialize, thiserror::Error)]
#[error("{missing}")]
pub(crate) struct Missing {
    missing: String,
}

pub(crate) struct Programs<'a> {
    options: &'a Options,
    dir: PathBuf,
    running: HashMap<Who, Program>,
    tenants: Tenants<'a>,
    /// Of [`Who::Remote`]. They are started by its first request, so a failure is only its row's.
    hosts: Option<Hosts>,
}

impl<'a> Programs<'a> {
    pub(crate) fn new(options: &'a Options, dir: &Path) -> Self {
        Self {
            options,
            dir: dir.into(),
            running: HashMap::new(),
            tenants: Tenants::new(options, dir),
            hosts: None,
        }
    }

    /// Starts a program ahead of its first request, so that boots and imports overlap.
    pub(crate) fn prepare(&mut self, entrant: &Entrant) -> anyhow::Result<()> {
        match entrant.who {
            Who::Untouched | Who::Remote | Who::PlainTls => Ok(()),
            Who::Tenants => self.tenants.prepare(&entrant.workload),
            who => self.program(who).map(drop),
        }
    }

    pub(crate) fn end_row(&mut self) {
        self.running.remove(&Who::Untouched);
    }

    pub(crate) fn ask(
        &mut self,
        who: Who,
        request: &str,
        by: Instant,
    ) -> anyhow::Result<Vec<Reading>> {
        match who {
            Who::Tenants => return self.tenants.ask(request, by),
            Who::PlainTls => return without_panics(|| remote::plain_stream(request, by)),
            Who::Remote if self.hosts.is_none() => {
                self.hosts = Some(without_panics(|| remote::start_hosts(self.options, &self.dir))?);
            }
            _ => {}
        }
        let started = Instant::now();
        let mut readings = self.program(who)?.ask(request, by).inspect_err(|error| {
            if !error.is::<Missing>() {
                self.running.remove(&who).inspect(Program::terminate);
            }
        })?;
        if matches!(who, Who::Newcomer | Who::NativeNewcomer) {
            readings
                .iter_mut()
                .for_each(|reading| reading.seconds = started.elapsed().as_secs_f64());
        }
        if !self.options.emulated {
            thread::sleep(who.settling());
        }
        Ok(readings)
    }

    fn program(&mut self, who: Who) -> anyhow::Result<&mut Program> {
        let command = self.command(who);
        Ok(match self.running.entry(who) {
            Entry::Occupied(running) => running.into_mut(),
            Entry::Vacant(place) => place.insert(Program::start(command)?),
        })
    }

    fn command(&self, who: Who) -> Command {
        if let Some(hosts) = self.hosts.as_ref().filter(|_| who == Who::Remote) {
            return remote::workloads(hosts);
        }
        let (workloads, script) = (libexec("workloads"), libexec("peers.py"));
        let arrays = libexec("python/arrays.py");
        let words: &[&OsStr] = match &who {
            Who::NativeArrays => &["python3".as_ref(), arrays.as_ref(), "peer".as_ref()],
            Who::DirectArrays => &["python3".as_ref(), arrays.as_ref(), "ours".as_ref()],
            Who::Native => &[workloads.as_ref()],
            Who::Python(library) => &["python3".as_ref(), script.as_ref(), library.as_ref()],
            Who::Newcomer | Who::NativeNewcomer => {
                &["sh".as_ref(), "-c".as_ref(), LAUNCHER.as_ref(), workloads.as_ref()]
            }
            _ => &[workloads.as_ref(), "--paging".as_ref()],
        };
        let is_peer =
            matches!(who, Who::Native | Who::NativeNewcomer | Who::Python(_) | Who::NativeArrays);
        if (is_peer || who == Who::DirectArrays) && !self.options.emulated {
            let mut command = Command::new(words[0]);
            command.args(&words[1..]).env("DRAGON_GPU_MEMORY", self.options.budget().to_string());
            return command;
        }

        let budgets = match who {
            Who::Roomy => ROOMY_BUDGETS,
            // On the emulator, a peer gets more than it ever allocates.
            _ if is_peer => 64,
            _ => 1,
        };
        let mut command = Command::new(prefix().join("bin/dragonctl"));
        let gpu = if self.options.emulated { "emulated" } else { "0" };
        command.args(["run", "--quiet", "--gpu", gpu]);
        command.arg(format!("--gpu-memory={}", budgets * self.options.budget()));
        command.arg("--scratch-dir").arg(&self.dir);
        if who == Who::Guest {
            command.args(["--vm", "--shared-dir"]).arg(&self.dir);
        }
        command.arg("--").args(words).current_dir(&self.dir);
        command
    }
}

impl Drop for Programs<'_> {
    /// Lets them all end at once.
    fn drop(&mut self) {
        self.running.values_mut().for_each(|program| program.process.stdin = None);
    }
}

pub(crate) struct Program {
    process: Child,
    answers: Receiver<String>,
}

impl Program {
    pub(crate) fn start(mut command: Command) -> anyhow::Result<Self> {
        let started = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
        let mut process = started.with_context(|| format!("cannot run {command:?}"))?;
        let output = BufReader::new(process.stdout.take().expect("it is piped"));
        let (sender, answers) = mpsc::channel();
        // A library may print lines of its own.
        let lines = output.lines().map_while(Result::ok);
        let mut lines = lines.filter(|line| line.starts_with("[{") || line.starts_with("{\""));
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
        Ok(Self { process, answers })
    }

    pub(crate) fn ask(&mut self, request: &str, by: Instant) -> anyhow::Result<Vec<Reading>> {
        let input = self.process.stdin.as_mut().expect("it is piped");
        // If it has ended, its output says so.
        let _ = input.write_all(format!("{request}\n").as_bytes());
        let patience = by.saturating_duration_since(Instant::now());
        let line = match self.answers.recv_timeout(patience) {
            Ok(line) => line,
            Err(RecvTimeoutError::Timeout) => bail!("no answer in {:.0} s", patience.as_secs_f64()),
            Err(RecvTimeoutError::Disconnected) => bail!("the program ended"),
        };
        if let Ok(missing) = serde_json::from_str::<Missing>(&line) {
            bail!(missing);
        }
        serde_json::from_str(&line).with_context(|| format!("it answered {line}"))
    }

    /// `dragonctl` passes the signal on, and stops its daemon.
    pub(crate) fn terminate(&self) {
        let _ = kill_process(Pid::from_child(&self.process), Signal::TERM);
    }

    fn ends_within(&mut self, patience: Duration) -> bool {
        let started = Instant::now();
        while let Ok(None) = self.process.try_wait() {
            if started.elapsed() > patience {
                return false;
            }
            thread::sleep(Duration::from_millis(5));
        }
        true
    }
}

impl Drop for Program {
    /// Never waits without bound: a process that is stuck in the GPU's driver outlasts any signal.
    fn drop(&mut self) {
        self.process.stdin = None;
        if !self.ends_within(GRACE) {
            let _ = self.process.kill();
        }
    }
}
