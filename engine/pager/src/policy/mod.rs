//! Decides what to load and what to evict. It does no I/O and reads no clock.
//!
//! It is told what happened, and is asked for its [`next`](Policy::next) action. A page's life:
//!
//! ```text
//! demanded or guessed ─► Load ─► present ─► Evict ─► WriteBack, if dirty ─► gone
//!                                   ▲         │          │
//!                                   └─ Restore ◄─ wanted again, or unwritable
//! ```
//!
//! A present page may be *hidden*: it has a frame but no entry, so that its next use is a fault.

mod page_map;
mod ranks;
mod seats;
#[cfg(test)]
mod simulation;
mod victims;

use std::collections::VecDeque;
use std::ops::Range;
use std::time::{Duration, Instant};

use dragon_gpu::Buddy;
use dragon_protocol::GpuAddress;
use foldhash::HashSet;

use self::page_map::PageMap;
use self::ranks::{Clock, Place, REMEMBERED_TURNOVERS, Rank, Ranks};
pub(crate) use self::victims::Workload;

/// Beyond this many waiting guesses, the oldest is dropped.
const MOST_GUESSES: usize = 16384;
/// Pages on their way in at once, however small.
const MOST_ARRIVING: usize = 4096;
/// A context has had a time slice within this, unless more than a dozen share its GPU.
const LONGEST_ABSENCE: Duration = Duration::from_millis(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Page {
    pub(crate) address: GpuAddress,
    pub(crate) size: u64,
    /// It is evicted last.
    pub(crate) precious: bool,
}

/// A frame's offset in bytes. It is as large as the page that it holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Frame(pub(crate) u64);

#[derive(Debug)]
pub(crate) enum Action {
    /// Fill the frame, and publish it unless it is to be hidden. Ends in `arrived` or `load_failed`.
    Load { page: Page, frame: Frame, hidden: bool },
    /// Clear these pages' entries. One runs at a time.
    Evict(Eviction),
    /// Ends in `written` or `write_failed`.
    WriteBack(Page, Frame),
    /// Publish a frame that already holds its page. Ends in `arrived`.
    Restore(Page, Frame),
}

#[derive(Debug, Default)]
pub(crate) struct Eviction {
    /// Each ends in `evicted`.
    pub(crate) victims: Vec<(Page, Frame)>,
    /// These keep their frames. Each ends in `hid`.
    pub(crate) hidden: Vec<Page>,
}

struct Guess {
    page: Page,
    hidden: bool,
    made: Clock,
}

/// A page that has a frame.
struct Tenancy {
    frame: Frame,
    /// A thread has asked for it since it last began to move.
    wanted: bool,
    /// It was guessed while it moved hidden, and is to be shown. No thread need be waiting.
    expected: bool,
    /// It is being loaded, hidden, evicted, written or restored.
    moving: bool,
    hidden: bool,
    kept: bool,
    pinned: bool,
    unwritable: bool,
    /// It is to be expelled as soon as it is at rest.
    dismissed: bool,
    arrival: Option<Instant>,
    /// `None` if it is moving, pinned, unwritable or expelled.
    place: Option<Place>,
}

impl Tenancy {
    fn moving(frame: Frame) -> Self {
        let (wanted, expected, hidden, kept, pinned, unwritable, dismissed) = Default::default();
        let (moving, arrival, place) = (true, None, None);
        Self {
            frame,
            wanted,
            expected,
            moving,
            hidden,
            kept,
            pinned,
            unwritable,
            dismissed,
            arrival,
            place,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Whereabouts {
    /// Its backing has its bytes.
    Absent,
    Moving,
    /// Its frame has its bytes.
    In(Frame),
}

#[derive(Default)]
pub(crate) struct Policy {
    /// How long a page stays at least, so that those who waited for it get to use it.
    least_stay: Duration,
    most_arriving_bytes: u64,
    /// The bytes to evict at a time, if the program has chosen.
    batch: Option<u64>,
    workload: Workload,
    capacity: u64,
    free: Buddy,
    tenants: PageMap<Tenancy>,

    /// Those that are not in `demanded` have been dismissed.
    demands: VecDeque<Page>,
    demanded: HashSet<Page>,
    guesses: VecDeque<Guess>,
    /// When it was last asked for an action.
    polled_at: Option<Instant>,
    /// The last such time after which the context has shown that it runs.
    ran_after: Option<Instant>,

    ranks: Ranks,
    /// When kept pages last went because others had to be loaded twice.
    yielded_at: Option<Clock>,
    /// Present pages that must go, whether or not their frames are needed.
    expelled: VecDeque<Page>,
    /// Present pages that stay until they are expelled, as their write-back failed.
    unwritable: Vec<Page>,

    decided: VecDeque<Action>,
    arriving: usize,
    arriving_bytes: u64,
    evicting: usize,
    /// In frames that are being evicted or written back.
    leaving_bytes: u64,
    precious_bytes: u64,
    kept_bytes: u64,
    pinned_bytes: u64,
    /// Frames in use that reach past the capacity.
    outside: usize,
}

impl Policy {
    /// It loads nothing until it has [frames](Self::resize) and [a limit](Self::set_most_arriving).
    pub(crate) fn new(least_stay: Duration) -> Self {
        Self { least_stay, ..Self::default() }
    }

    pub(crate) fn capacity(&self) -> u64 {
        self.capacity
    }

    pub(crate) fn waiting_demands(&self) -> usize {
        self.demands.len()
    }

    pub(crate) fn arriving(&self) -> usize {
        self.arriving
    }

    pub(crate) fn has_unwritable(&self) -> bool {
        !self.unwritable.is_empty()
    }

    pub(crate) fn has_expelled(&self) -> bool {
        !self.expelled.is_empty()
    }

    pub(crate) fn set_most_arriving(&mut self, bytes: u64) {
        self.most_arriving_bytes = bytes;
    }

    pub(crate) fn set_batch(&mut self, bytes: u64) {
        self.batch = Some(bytes);
    }

    pub(crate) fn set_workload(&mut self, workload: Workload) {
        self.workload = workload;
    }

    pub(crate) fn whereabouts(&self, page: Page) -> Whereabouts {
        match self.tenants.get(&page) {
            None => Whereabouts::Absent,
            Some(tenancy) if tenancy.moving => Whereabouts::Moving,
            Some(tenancy) => Whereabouts::In(tenancy.frame),
        }
    }

    /// The frame of a page that has one, and whether it reaches past the capacity.
    pub(crate) fn frame_of(&self, page: Page) -> (Frame, bool) {
        let frame = self.tenants[&page].frame;
        (frame, self.is_outside(page, frame))
    }

    pub(crate) fn is_moving(&self, page: Page) -> bool {
        self.whereabouts(page) == Whereabouts::Moving
    }

    /// Whether a page has a frame, or waits for one.
    pub(crate) fn is_in_use(&self, page: Page) -> bool {
        self.tenants.contains_key(&page) || self.demanded.contains(&page)
    }

    /// Whether any of these pages, which are in order, is guessed or moving.
    pub(crate) fn expects_any(&self, pages: &[Page]) -> bool {
        let is_among = |guess: &Guess| {
            pages.binary_search_by_key(&guess.page.address, |page| page.address).is_ok()
        };
        (self.capacity > 0 && self.guesses.iter().any(is_among))
            || pages.iter().any(|&page| self.is_moving(page))
    }

    /// The pages among these addresses that have a frame, and whether each is pinned.
    pub(crate) fn pages_in(
        &self,
        addresses: &Range<GpuAddress>,
    ) -> impl Iterator<Item = (Page, bool)> + use<'_> {
        let addresses = addresses.clone();
        let among = self.tenants.iter().filter(move |(page, _)| addresses.contains(&page.address));
        among.map(|(&page, tenancy)| (page, tenancy.pinned))
    }

    /// Whether no frame in use reaches past the capacity.
    pub(crate) fn fits(&self) -> bool {
        self.outside == 0
    }

    /// Whether no action is under way, or due for any reason but a demand or a guess.
    pub(crate) fn is_settled(&self) -> bool {
        self.arriving + self.evicting == 0 && self.leaving_bytes == 0 && self.expelled.is_empty()
    }

    /// Whether nothing is under way or due.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.is_settled() && self.demands.is_empty() && self.guesses.is_empty()
    }

    /// Whether unwritable pages keep a demand from ever getting a frame. Ask after [`Self::next`].
    pub(crate) fn is_stuck(&self) -> bool {
        !self.demanded.is_empty()
            && self.has_unwritable()
            && self.ranks.is_empty()
            && self.is_settled()
    }

    /// A thread waits for this page.
    pub(crate) fn demand(&mut self, page: Page) {
        self.ran_after = self.polled_at;
        self.queue_demand(page);
    }

    fn queue_demand(&mut self, page: Page) {
        if self.tenants.contains_key(&page) {
            self.want(page);
        } else if self.demanded.insert(page) {
            self.demands.push_back(page);
        }
    }

    /// A thread will probably want this page. If it has to be loaded, it may be left `hidden`.
    pub(crate) fn guess(&mut self, page: Page, hidden: bool) {
        self.ran_after = self.polled_at;
        if self.guesses.len() == MOST_GUESSES {
            self.guesses.pop_front();
        }
        self.guesses.push_back(Guess { page, hidden, made: self.ranks.before(0) });
    }

    /// No thread waits for anything any more.
    pub(crate) fn forget_requests(&mut self) {
        self.demands.clear();
        self.demanded.clear();
        self.guesses.clear();
        if !self.is_settled() {
            self.tenants.iter_mut().for_each(|(_, tenancy)| tenancy.wanted = false);
        }
    }

    /// Has every present page among these addresses evicted, the pinned and unwritable too.
    pub(crate) fn expel(&mut self, addresses: &Range<GpuAddress>) {
        self.unpin_if(|page, _| addresses.contains(&page.address));
        self.expel_unpinned(addresses);
    }

    pub(crate) fn expel_unpinned(&mut self, addresses: &Range<GpuAddress>) {
        self.expel_if(|page, _| addresses.contains(&page.address));
    }

    pub(crate) fn expel_unwritable(&mut self) {
        self.expelled.extend(self.unwritable.drain(..));
    }

    /// Forgets who waits for a page, and has it evicted even if it is still on its way in.
    pub(crate) fn dismiss(&mut self, page: Page) {
        self.demanded.remove(&page);
        if let Some(tenancy) = self.tenants.get_mut(&page) {
            (tenancy.wanted, tenancy.expected, tenancy.dismissed) = (false, false, true);
            if self.step_out_of_line(page) {
                self.expelled.push_back(page);
            }
        }
    }

    /// Sets the bytes of frames. Those past the end stay in use until it [`fits`](Self::fits).
    pub(crate) fn resize(&mut self, capacity: u64) {
        let used: Vec<_> =
            self.tenants.iter().map(|(page, tenancy)| (tenancy.frame.0, page.size)).collect();
        self.capacity = capacity;
        self.outside = used.iter().filter(|(start, size)| start + size > capacity).count();
        self.free = seats::free_among(used, capacity);
        self.unpin_if(|page, frame| frame.0 + page.size > capacity);
        self.expel_if(|page, frame| frame.0 + page.size > capacity);
    }

    pub(crate) fn next(&mut self, now: Instant) -> Option<Action> {
        // A kernel that waits for a time slice has yet to use what came since its last fault.
        let seen = self.ran_after.unwrap_or(now).max(now - LONGEST_ABSENCE);
        self.polled_at = Some(now);
        let next = self.next_request();
        if let Some(action) = self.decided.pop_front() {
            return Some(action);
        }
        let Some(page) = next else { return self.evict(0, now) };

        // Evicting ahead of need keeps grace periods off the path of a fault.
        let batch = self.batch_for(page.size);
        let running_low = self.free.free_bytes() + self.leaving_bytes < batch;
        if let Some(eviction) = self.evict(if running_low { batch } else { 0 }, seen) {
            return Some(eviction);
        }
        if self.arriving >= MOST_ARRIVING || self.arriving_bytes >= self.most_arriving_bytes {
            return None;
        }
        // Nothing overtakes a page that finds no frame, or small pages could starve a large one.
        match self.free.allocate(page.size) {
            Some(offset) => Some(self.load(page, Frame(offset))),
            None if self.leaving_bytes > 0 => None,
            // A thread that waits for this page may be what keeps the others from faulting.
            None => self.evict(batch, if self.demands.is_empty() { seen } else { now }),
        }
    }

    pub(crate) fn arrived(&mut self, page: Page, now: Instant) {
        self.end_arrival(page);
        self.tenancy(page).arrival = Some(now);
        self.come_to_rest(page);
    }

    /// Gives whether a thread waits for the page. A failed guess is nobody's loss.
    pub(crate) fn load_failed(&mut self, page: Page) -> bool {
        self.end_arrival(page);
        self.release(page)
    }

    pub(crate) fn hid(&mut self, page: Page) {
        self.evicting -= 1;
        self.tenancy(page).hidden = true;
        self.come_to_rest(page);
    }

    /// Gives whether the page loses its frame.
    pub(crate) fn evicted(&mut self, page: Page, dirty: bool) -> bool {
        self.evicting -= 1;
        let Tenancy { frame, wanted, dismissed, .. } = self.tenants[&page];
        // If it jumped the queue, spinners would keep their lock's page and its holder would starve.
        if wanted && !dismissed && self.demanded.is_empty() && !self.is_outside(page, frame) {
            self.leaving_bytes -= page.size;
            self.restore(page);
            return false;
        }
        if dirty {
            self.decided.push_back(Action::WriteBack(page, frame));
        } else {
            self.written(page);
        }
        true
    }

    pub(crate) fn written(&mut self, page: Page) {
        self.leaving_bytes -= page.size;
        if self.release(page) {
            self.queue_demand(page);
        }
    }

    pub(crate) fn write_failed(&mut self, page: Page) {
        self.leaving_bytes -= page.size;
        self.tenancy(page).unwritable = true;
        self.restore(page);
    }

    /// The next page to load. On the way it shows the guessed pages that are merely hidden.
    fn next_request(&mut self) -> Option<Page> {
        while self.demands.front().is_some_and(|page| !self.demanded.contains(page)) {
            self.demands.pop_front();
        }
        while let Some(&Guess { page, made, .. }) = self.guesses.front() {
            match self.tenants.get_mut(&page) {
                Some(tenancy) if tenancy.hidden && tenancy.moving => tenancy.expected = true,
                Some(tenancy) if tenancy.hidden => self.want(page),
                Some(_) => {}
                // A demand overtook the guess, and the page has come and gone.
                None if self.ranks.last_load(page) > Some(made) => {}
                // It has waited so long that the same may have happened, and been forgotten.
                None if made < self.ranks.before(REMEMBERED_TURNOVERS * self.capacity) => {}
                None => break,
            }
            self.guesses.pop_front();
        }
        self.demands.front().or(self.guesses.front().map(|guess| &guess.page)).copied()
    }

    fn want(&mut self, page: Page) {
        let tenancy = self.tenancy(page);
        tenancy.wanted = true;
        if tenancy.hidden && !tenancy.moving && self.step_out_of_line(page) {
            self.restore(page);
        }
    }

    fn load(&mut self, page: Page, frame: Frame) -> Action {
        let wanted = self.demanded.remove(&page);
        let hidden = !wanted && self.guesses.pop_front().is_some_and(|guess| guess.hidden);
        let kept = self.judge(page);
        self.admit(page, Tenancy { wanted, hidden, kept, ..Tenancy::moving(frame) });
        Action::Load { page, frame, hidden }
    }

    fn admit(&mut self, page: Page, tenancy: Tenancy) {
        self.precious_bytes += u64::from(page.precious) * page.size;
        self.pinned_bytes += u64::from(tenancy.pinned) * page.size;
        self.kept_bytes += u64::from(tenancy.kept) * page.size;
        self.tenants.insert(page, tenancy);
        self.begin_arrival(page);
    }

    fn restore(&mut self, page: Page) {
        self.begin_arrival(page);
        let tenancy = self.tenancy(page);
        (tenancy.moving, tenancy.hidden) = (true, false);
        let action = Action::Restore(page, tenancy.frame);
        self.decided.push_back(action);
    }

    fn begin_arrival(&mut self, page: Page) {
        self.arriving += 1;
        self.arriving_bytes += page.size;
    }

    fn end_arrival(&mut self, page: Page) {
        self.arriving -= 1;
        self.arriving_bytes -= page.size;
    }

    fn come_to_rest(&mut self, page: Page) {
        let tenancy = self.tenancy(page);
        tenancy.moving = false;
        let Tenancy { frame, wanted, hidden, pinned, unwritable, dismissed, .. } = *tenancy;
        tenancy.wanted = false;
        let expected = std::mem::take(&mut tenancy.expected);
        if hidden && (wanted || expected) {
            self.restore(page);
        } else if unwritable {
            self.unwritable.push(page);
        } else if dismissed || self.is_outside(page, frame) {
            self.expelled.push_back(page);
        } else if !pinned {
            self.stand_in_line(page, self.rank_of(page));
        }
    }

    /// Marks a page whose entry is about to be cleared.
    fn set_out(&mut self, page: Page) -> Frame {
        self.step_out_of_line(page);
        let tenancy = self.tenancy(page);
        // Whoever waits for a hidden page asks again once the entry has been cleared.
        (tenancy.moving, tenancy.wanted, tenancy.unwritable) = (true, false, false);
        tenancy.frame
    }

    /// Frees a page's frame, and gives whether the page is wanted.
    fn release(&mut self, page: Page) -> bool {
        let Tenancy { frame, wanted, pinned, kept, .. } = self.tenants[&page];
        self.tenants.remove(&page);
        self.pinned_bytes -= u64::from(pinned) * page.size;
        self.kept_bytes -= u64::from(kept) * page.size;
        self.precious_bytes -= u64::from(page.precious) * page.size;
        self.outside -= usize::from(self.is_outside(page, frame));
        self.free.add(frame.0..(frame.0 + page.size).min(self.capacity));
        wanted
    }

    fn expel_if(&mut self, must_go: impl Fn(Page, Frame) -> bool) {
        let must_go = |page: &Page| must_go(*page, self.tenants[page].frame);
        self.expelled.extend(self.unwritable.extract_if(.., |page| must_go(page)));
        let in_line = self.tenants.iter().filter(|(_, tenancy)| tenancy.place.is_some());
        let mut going: Vec<_> = in_line.map(|(&page, _)| page).filter(must_go).collect();
        // Files are written fastest in order.
        going.sort_unstable_by_key(|page| page.address);
        for page in going {
            self.step_out_of_line(page);
            self.expelled.push_back(page);
        }
    }

    fn stand_in_line(&mut self, page: Page, rank: Rank) {
        self.tenancy(page).place = Some(self.ranks.join(rank, page));
    }

    /// Gives whether the page stood in line.
    fn step_out_of_line(&mut self, page: Page) -> bool {
        self.tenancy(page).place.take().map(|place| self.ranks.leave(place)).is_some()
    }

    fn stop_keeping(&mut self, page: Page) {
        self.kept_bytes -= u64::from(std::mem::take(&mut self.tenancy(page).kept)) * page.size;
    }

    fn tenancy(&mut self, page: Page) -> &mut Tenancy {
        self.tenants.get_mut(&page).expect("the page has a frame")
    }

    fn is_outside(&self, page: Page, frame: Frame) -> bool {
        frame.0 + page.size > self.capacity
    }
}
