//! A VM's turns on a GPU that it shares: the time that its contexts take, and holding them back.

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::{Duration, Instant};

use dragon_protocol::Result;
use parking_lot::{Condvar, Mutex};

use crate::time_sheet::{Standing, TimeSheet};

/// A kernel that waits for a page keeps its time slices, which nobody then uses. So pages are held
/// back only from kernels that outlast the start of a hold by this much.
const TIME_TO_LEAVE: Duration = Duration::from_millis(200);

/// The time of all of a VM's contexts on one GPU.
#[derive(Default)]
pub struct Turns {
    state: Mutex<State>,
    joined: Condvar,
    withholds_pages: AtomicBool,
    loaded_bytes: AtomicU64,
    rivals: AtomicUsize,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    standing: Standing,
    held_since: Option<Instant>,
    kernel_time: Option<Duration>,
    tallied_at: Option<Instant>,
    tally: Tally,
}

/// A context's sheet, and how it last read.
struct Entry {
    sheet: Arc<TimeSheet>,
    running: Duration,
    stalled: Duration,
}

/// What a VM has taken of the GPU.
#[derive(Clone, Copy, Debug, Default)]
pub struct Tally {
    /// The time that it has had work there, by the clock.
    pub busy: Duration,
    /// Summed over its contexts, as each gets time slices, and without their waits for held pages.
    pub charged: Duration,
    /// In the pages that have set out for its frames.
    pub loaded_bytes: u64,
}

/// One context's place among them.
pub(crate) struct Turn<'a> {
    turns: &'a Turns,
    sheet: Arc<TimeSheet>,
}

impl Turns {
    /// What the VM has taken so far.
    pub fn tally(&self) -> Tally {
        Tally { loaded_bytes: self.loaded_bytes.load(Relaxed), ..self.state.lock().tally() }
    }

    /// Says how many other VMs keep the GPU's link busy.
    pub fn set_rivals(&self, rivals: usize) {
        self.rivals.store(rivals, Relaxed);
    }

    /// Returns once the VM has a context, or else after a time.
    pub fn await_context(&self, patience: Duration) {
        let is_empty = |state: &mut State| state.entries.is_empty();
        self.joined.wait_while_for(&mut self.state.lock(), is_empty, patience);
    }

    /// It lasts until the next call. A hold that is renewed for long enough holds back pages too.
    pub fn set_standing(&self, standing: Standing) {
        let mut state = self.state.lock();
        let since = state.held_since.unwrap_or_else(Instant::now);
        (state.standing, state.held_since) =
            (standing, (standing == Standing::Held).then_some(since));
        let is_overdue = state.held_since.is_some_and(|since| since.elapsed() > TIME_TO_LEAVE);
        self.withholds_pages.store(is_overdue, Relaxed);
        state.post();
    }

    /// Limits how long a kernel may run, also one that is running.
    pub fn set_kernel_time(&self, limit: Option<Duration>) {
        let mut state = self.state.lock();
        state.kernel_time = limit;
        state.post();
    }

    /// Gives a new context's place, and the descriptor of its time sheet.
    pub(crate) fn join(&self) -> Result<(Turn<'_>, OwnedFd)> {
        let (sheet, descriptor) = TimeSheet::create()?;
        let (sheet, mut state) = (Arc::new(sheet), self.state.lock());
        state.tally();
        let (running, stalled) = Default::default();
        state.entries.push(Entry { sheet: sheet.clone(), running, stalled });
        state.post();
        self.joined.notify_all();
        Ok((Turn { turns: self, sheet }, descriptor))
    }
}

impl State {
    fn post(&self) {
        self.entries.iter().for_each(|entry| entry.sheet.post(self.standing, self.kernel_time));
    }

    fn tally(&mut self) -> Tally {
        let now = Instant::now();
        let passed = now - self.tallied_at.replace(now).unwrap_or(now);
        // A worker can write anything in its sheet.
        let growth = |last: &mut Duration, reading: Duration| {
            reading.saturating_sub(std::mem::replace(last, reading)).min(passed)
        };
        let mut busy = Duration::ZERO;
        for Entry { sheet, running, stalled } in &mut self.entries {
            let ran = growth(running, sheet.running().read());
            self.tally.charged += ran.saturating_sub(growth(stalled, sheet.stalled().read()));
            busy += ran;
        }
        self.tally.busy += busy.min(passed);
        self.tally
    }
}

impl Turn<'_> {
    /// Whether the context's faults must wait.
    pub(crate) fn stalls(&self, has_faults: impl FnOnce() -> bool) -> bool {
        let stalls = self.turns.withholds_pages.load(Relaxed) && has_faults();
        self.sheet.stalled().set_running(stalls);
        stalls
    }

    pub(crate) fn count_load(&self, bytes: u64) {
        self.turns.loaded_bytes.fetch_add(bytes, Relaxed);
    }

    /// The other VMs that keep the GPU's link busy.
    pub(crate) fn rivals(&self) -> usize {
        self.turns.rivals.load(Relaxed)
    }

    /// Stops charging for a context whose kernels will never run again.
    pub(crate) fn end(&self) {
        let mut state = self.turns.state.lock();
        state.tally();
        state.entries.retain(|entry| !Arc::ptr_eq(&entry.sheet, &self.sheet));
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.end();
    }
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsFd;
    use std::thread::sleep;

    use dragon_gpu::SharedMemory;

    use super::*;

    const MOMENT: Duration = Duration::from_millis(5);

    #[test]
    fn contexts_are_charged_singly_and_busy_together() {
        let (turns, started) = (Turns::default(), Instant::now());
        let both = [(); 2].map(|()| turns.join().unwrap().0);
        both.iter().for_each(|turn| turn.sheet.running().set_running(true));
        let before = turns.tally();
        sleep(MOMENT);
        both[0].sheet.running().set_running(false);
        both[1].end();
        let after = turns.tally();
        assert!(after.charged - before.charged >= 2 * MOMENT);
        assert!((MOMENT..=started.elapsed()).contains(&after.busy));
        sleep(MOMENT);
        assert_eq!(turns.tally().charged, after.charged);
    }

    #[test]
    fn only_a_hold_that_lasts_stalls_pages_and_that_is_free() {
        let turns = Turns::default();
        turns.set_standing(Standing::Held);
        let (turn, _) = turns.join().unwrap();
        assert!(turn.sheet.standing() == Standing::Held && !turn.stalls(|| true));
        sleep(TIME_TO_LEAVE + MOMENT);
        turns.set_standing(Standing::Held);
        assert!(!turn.stalls(|| false) && turn.stalls(|| true));
        turn.sheet.running().set_running(true);
        sleep(MOMENT);
        turn.sheet.running().set_running(false);
        assert_eq!(turns.tally().charged, Duration::ZERO);
        turns.set_standing(Standing::Paced);
        assert!(!turn.stalls(|| true));
    }

    #[test]
    fn a_scribbled_sheet_counts_for_no_more_than_the_time_that_passed() {
        let (turns, started) = (Turns::default(), Instant::now());
        let (_turn, descriptor) = turns.join().unwrap();
        let memory = SharedMemory::open(descriptor.as_fd()).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..1000 {
            memory.words()[..4].iter().for_each(|word| word.store(random.u64(..), Relaxed));
            assert!(turns.tally().charged <= started.elapsed());
        }
    }
}
