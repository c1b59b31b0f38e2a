//! The order in which pages give up their frames.
//!
//! First in, first out would evict each page of a loop just before its turn. So only some frames
//! are for *passing* pages. The rest *keep* theirs for as long as they are used, as in LIRS.
//!
//! The GPU has no accessed bits. So kept pages are now and then hidden from the kernel, and one
//! that nobody asks for stays *dormant*. When a passing page is loaded a second time, and a kept
//! page has been dormant since before the first, that one is the worse of the two, and goes.

use std::collections::BTreeMap;
use std::mem;

use foldhash::HashMap;

use super::Page;

/// Loads are remembered for this many times the capacity.
pub(super) const REMEMBERED_TURNOVERS: u64 = 2;
/// Small pages are forgotten sooner, as if they had this size, so that the memory of them stays in
/// the processor's cache.
const LEAST_WEIGHT: u64 = 256 << 10;
const LEAST_REMEMBERED: u64 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Rank {
    /// It was kept, and is no longer.
    Stale,
    Passing,
    Dormant,
    Kept,
    Precious,
}

/// A time, in bytes loaded.
pub(super) type Clock = u64;

/// Where a page stands in line.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub(super) rank: Rank,
    turn: u64,
}

#[derive(Default)]
pub(super) struct Ranks {
    /// For each rank, its pages by turn, with the time at which they joined.
    lines: [BTreeMap<u64, (Page, Clock)>; 5],
    turns: u64,
    clock: Clock,
    /// When pages were last loaded: lately, and before that.
    loads: [HashMap<Page, Clock>; 2],
    lately_began: Clock,
}

impl Ranks {
    pub(super) fn is_empty(&self) -> bool {
        self.lines.iter().all(BTreeMap::is_empty)
    }

    pub(super) fn join(&mut self, rank: Rank, page: Page) -> Place {
        self.turns += 1;
        self.lines[rank as usize].insert(self.turns, (page, self.clock));
        Place { rank, turn: self.turns }
    }

    pub(super) fn leave(&mut self, place: Place) {
        self.lines[place.rank as usize].remove(&place.turn);
    }

    /// The first page of the first of these ranks that has one.
    pub(super) fn first_of(&self, ranks: &[Rank]) -> Option<Page> {
        ranks.iter().find_map(|&rank| self.first(rank)).map(|(page, _)| page)
    }

    /// The first page of a rank, if it joined before `time`.
    pub(super) fn first_since(&self, rank: Rank, time: Clock) -> Option<Page> {
        self.first(rank).filter(|&(_, joined)| joined < time).map(|(page, _)| page)
    }

    /// The time when the last `bytes` began to be loaded.
    pub(super) fn before(&self, bytes: u64) -> Clock {
        self.clock.saturating_sub(bytes)
    }

    pub(super) fn last_load(&self, page: Page) -> Option<Clock> {
        self.loads.iter().find_map(|loads| loads.get(&page)).copied()
    }

    /// Notes a load, and gives the time of the page's previous one.
    pub(super) fn note_load(&mut self, page: Page, capacity: u64) -> Option<Clock> {
        let [lately, earlier] = &mut self.loads;
        let remembered = REMEMBERED_TURNOVERS * capacity;
        let most = (remembered / LEAST_WEIGHT).max(LEAST_REMEMBERED);
        if self.clock - self.lately_began > remembered || lately.len() as u64 >= most {
            mem::swap(lately, earlier);
            lately.clear();
            self.lately_began = self.clock;
        }
        self.clock += page.size;
        lately.insert(page, self.clock).or_else(|| earlier.get(&page).copied())
    }

    fn first(&self, rank: Rank) -> Option<(Page, Clock)> {
        self.lines[rank as usize].first_key_value().map(|(_, &first)| first)
    }
}
