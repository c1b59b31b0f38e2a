//! Counts the VMs that load pages fast, so that they can share out the buffers on their way.

use std::collections::BTreeMap;
use std::time::Instant;

use super::scheduler::Key;
use crate::engine::timekeeper::LEASE;

/// When each last said that it streams.
#[derive(Default)]
pub(super) struct Streamers(BTreeMap<Key, Instant>);

impl Streamers {
    /// Takes whether a VM streams, and gives how many others have lately.
    pub(super) fn report(&mut self, key: Key, streams: bool, now: Instant) -> usize {
        self.0.extend(streams.then_some((key, now)));
        self.0.retain(|_, heard| now - *heard < LEASE);
        self.0.keys().filter(|&&other| other != key).count()
    }
}

#[cfg(test)]
mod tests {
    use super::super::scheduler::Scheduler;
    use super::*;

    #[test]
    fn a_vm_counts_for_others_through_a_short_pause_and_never_for_itself() {
        let (mut scheduler, mut streamers) = (Scheduler::default(), Streamers::default());
        let ([one, two, three], now) = ([1; 3].map(|weight| scheduler.add(weight)), Instant::now());
        assert_eq!(streamers.report(one, true, now), 0);
        assert_eq!(streamers.report(two, true, now + LEASE / 2), 1);
        assert_eq!(streamers.report(one, false, now + LEASE / 2), 1);
        assert_eq!(streamers.report(three, false, now + LEASE / 2), 2);
        assert_eq!(streamers.report(three, false, now + LEASE), 1);
    }
}
