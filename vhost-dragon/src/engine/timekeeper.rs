//! The pager's end of its line to the supervisor about [time](crate::link::Topic::Time).
//!
//! While the VM has work, the pager sends its [`Usage`] and gets a [`Ruling`]. That is a lease: it
//! ends with the line, or when an answer is late.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use dragon_pager::{Standing, Turns};
use dragon_protocol::Result;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use serde::{Deserialize, Serialize};

use crate::link;

/// The time between reports, while other VMs have work and while none has.
pub(crate) const SHARED_TICK: Duration = Duration::from_millis(5);
pub(crate) const LONE_TICK: Duration = Duration::from_millis(100);
/// How long either side goes by what the other last said.
pub(crate) const LEASE: Duration = Duration::from_millis(250);
/// A VM without programs wakes only to see whether the line has ended.
const DORMANT_TICK: Duration = Duration::from_secs(10);
/// A VM *streams* if it loads this many bytes a second.
const STREAMING: f64 = 1e9;

#[derive(Serialize, Deserialize)]
pub(crate) struct Usage {
    /// How many of the VM's contexts had work on the GPU, on average over the last tick.
    pub(crate) load: f64,
    /// A pager of an earlier release does not say.
    pub(crate) streams: Option<bool>,
}

#[derive(Serialize, Deserialize)]
#[serde(untagged)]
pub(crate) enum Ruling {
    /// `rivals` are the GPU's other VMs that stream.
    Whole { standing: Standing, rivals: usize },
    /// If either side is of an earlier release.
    Bare(Standing),
}

pub(super) fn start(turns: Arc<Turns>, line: UnixStream) {
    let keep_time = move || {
        let _ = converse(&turns, &line);
        turns.set_rivals(0);
        turns.set_standing(Standing::Free);
    };
    if let Err(error) = thread::Builder::new().name("timekeeper".into()).spawn(keep_time) {
        log::error!("the VM's weight has no effect: {error}");
    }
}

fn converse(turns: &Turns, line: &UnixStream) -> Result<()> {
    let (mut standing, mut last) = (Standing::Free, (turns.tally(), Instant::now()));
    // The supervisor never speaks first, so a line that is readable has ended.
    while !is_readable(line, if standing == Standing::Free { LONE_TICK } else { SHARED_TICK }) {
        let now = (turns.tally(), Instant::now());
        let tick = now.1 - last.1;
        let load = (now.0.charged - last.0.charged).div_duration_f64(tick);
        let streams =
            (now.0.loaded_bytes - last.0.loaded_bytes) as f64 > STREAMING * tick.as_secs_f64();
        last = now;
        if load == 0.0 && standing == Standing::Free {
            turns.set_rivals(0);
            turns.await_context(DORMANT_TICK);
            last.1 = Instant::now();
            continue;
        }
        link::send(line, &Usage { load, streams: Some(streams) })?;
        if !is_readable(line, LEASE) {
            turns.set_standing(Standing::Free);
        }
        let rivals;
        (standing, rivals) = match link::receive(line)? {
            Ruling::Whole { standing, rivals } => (standing, rivals),
            Ruling::Bare(standing) => (standing, 0),
        };
        turns.set_rivals(rivals);
        turns.set_standing(standing);
    }
    Ok(())
}

fn is_readable(line: &UnixStream, within: Duration) -> bool {
    let within = Timespec::try_from(within).ok();
    retry_on_intr(|| poll(&mut [PollFd::new(line, PollFlags::IN)], within.as_ref())) != Ok(0)
}
