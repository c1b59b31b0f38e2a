//! Shares one GPU's time among its VMs, by answering each pager's reports with a standing.

mod scheduler;
#[cfg(test)]
mod simulation;
mod streamers;

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::Instant;

use dragon_protocol::Result;
use parking_lot::Mutex;

use self::scheduler::{Key, Scheduler};
use self::streamers::Streamers;
use crate::engine::timekeeper::{Ruling, Usage};
use crate::link;

#[derive(Default)]
pub(super) struct TimeShares {
    scheduler: Arc<Mutex<Scheduler>>,
    streamers: Arc<Mutex<Streamers>>,
}

/// One VM's. Dropping it ends the pager's line, and with that any hold.
pub(super) struct TimeShare {
    scheduler: Arc<Mutex<Scheduler>>,
    key: Key,
    line: Arc<UnixStream>,
}

impl TimeShares {
    pub(super) fn grant(&self, line: UnixStream, weight: u32) -> Result<TimeShare> {
        let (scheduler, streamers) = (self.scheduler.clone(), self.streamers.clone());
        let (key, line) = (scheduler.lock().add(weight), Arc::new(line));
        let share = TimeShare { scheduler: scheduler.clone(), key, line: line.clone() };
        thread::Builder::new().name("time".into()).spawn(move || {
            while let Ok(Usage { load, streams }) = link::receive(&line) {
                let standing = scheduler.lock().report(key, load, Instant::now());
                let ruling = streams.map_or(Ruling::Bare(standing), |streams| {
                    let rivals = streamers.lock().report(key, streams, Instant::now());
                    Ruling::Whole { standing, rivals }
                });
                if link::send(&line, &ruling).is_err() {
                    break;
                }
            }
        })?;
        Ok(share)
    }
}

impl TimeShare {
    pub(super) fn set_weight(&self, weight: u32) {
        self.scheduler.lock().set_weight(self.key, weight);
    }
}

impl Drop for TimeShare {
    fn drop(&mut self) {
        let _ = self.line.shutdown(Shutdown::Both);
        self.scheduler.lock().remove(self.key);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn only_a_pager_that_tells_of_its_streaming_hears_of_others() {
        let (shares, (ours, theirs)) = (TimeShares::default(), UnixStream::pair().unwrap());
        let _share = shares.grant(theirs, 1).unwrap();
        let ask = |usage| link::send(&ours, &usage).and_then(|()| link::receive::<Value>(&ours));
        assert_eq!(ask(json!({ "load": 1 })), Ok(json!("Free")));
        let whole = json!({ "standing": "Free", "rivals": 0 });
        assert_eq!(ask(json!({ "load": 1, "streams": true })), Ok(whole));
    }
}
