//! Runs the policy against threads, a disk and a GPU that do everything in random order.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;

use super::*;
use crate::geometry::PageNumber;
use crate::read_ahead::{Fault, ReadAhead};

const TICK: Duration = Duration::from_micros(1);
const STAY_TICKS: u32 = 40;
const LARGEST: u64 = 16;

struct World {
    random: Rng,
    now: Instant,
    policy: Policy,
    under_way: Vec<Action>,
    /// A page's content is how often it was incremented.
    disk: HashMap<Page, u32>,
    frames: HashMap<Page, (Frame, u32)>,
    published: HashSet<Page>,
    requested: HashSet<Page>,
    disk_is_full: bool,
    loads: HashMap<Page, u32>,
    read_ahead: ReadAhead,
}

impl World {
    fn new(seed: u64, capacity: u64) -> Self {
        let mut policy = Policy::new(TICK * STAY_TICKS);
        policy.set_most_arriving(4 * LARGEST);
        policy.resize(capacity);
        Self {
            random: Rng::with_seed(seed),
            now: Instant::now(),
            policy,
            under_way: Vec::new(),
            disk: HashMap::new(),
            frames: HashMap::new(),
            published: HashSet::new(),
            requested: HashSet::new(),
            disk_is_full: false,
            loads: HashMap::new(),
            read_ahead: ReadAhead::default(),
        }
    }

    /// Increments a page as a guard would, or asks for it.
    fn increment(&mut self, page: Page) -> bool {
        if self.published.contains(&page) {
            self.frames.get_mut(&page).unwrap().1 += 1;
            return true;
        }
        if self.requested.insert(page) {
            self.policy.demand(page);
        }
        false
    }

    fn tick(&mut self) {
        self.now += TICK;
        while let Some(action) = self.policy.next(self.now) {
            self.begin(&action);
            self.under_way.push(action);
        }
        if !self.under_way.is_empty() && self.random.bool() {
            let action = self.under_way.swap_remove(self.random.usize(..self.under_way.len()));
            self.finish(action);
        }
    }

    fn begin(&mut self, action: &Action) {
        match *action {
            Action::Load { page, frame, .. } => {
                let (start, end) = (frame.0, frame.0 + page.size);
                assert!(end <= self.policy.capacity());
                let apart = |(other, (at, _)): (&Page, &(Frame, _))| {
                    *other != page && (at.0 + other.size <= start || end <= at.0)
                };
                assert!(self.frames.iter().all(apart), "{page:?} got a frame that is in use");
                self.frames.insert(page, (frame, self.stored(page)));
                *self.loads.entry(page).or_default() += 1;
            }
            Action::Evict(Eviction { ref victims, ref hidden }) => {
                assert!(!self.under_way.iter().any(|other| matches!(other, Action::Evict(_))));
                for page in victims.iter().map(|(page, _)| page).chain(hidden) {
                    assert!(self.frames.contains_key(page));
                    self.published.remove(page);
                    self.requested.remove(page);
                }
            }
            Action::WriteBack(page, frame) | Action::Restore(page, frame) => {
                assert_eq!(self.frames[&page].0, frame);
            }
        }
    }

    fn finish(&mut self, action: Action) {
        match action {
            Action::Load { page, hidden: true, .. } => self.policy.arrived(page, self.now),
            Action::Load { page, .. } | Action::Restore(page, _) => {
                self.published.insert(page);
                self.requested.remove(&page);
                self.policy.arrived(page, self.now);
            }
            Action::Evict(Eviction { victims, hidden }) => {
                hidden.into_iter().for_each(|page| self.policy.hid(page));
                for (page, _) in victims {
                    let dirty = self.frames[&page].1 != self.stored(page);
                    if self.policy.evicted(page, dirty) && !dirty {
                        self.frames.remove(&page);
                    }
                }
            }
            Action::WriteBack(page, _) if self.disk_is_full => self.policy.write_failed(page),
            Action::WriteBack(page, _) => {
                self.disk.insert(page, self.frames.remove(&page).unwrap().1);
                self.policy.written(page);
            }
        }
    }

    fn stored(&self, page: Page) -> u32 {
        self.disk.get(&page).copied().unwrap_or(0)
    }

    fn tick_until(&mut self, what: &str, mut done: impl FnMut(&mut Self) -> bool) {
        for _ in 0..1_000_000 {
            self.tick();
            if done(self) {
                return;
            }
        }
        panic!("never happened: {what}");
    }

    /// Increments a page, or asks for it with read-ahead.
    fn touch(&mut self, number: u64) -> bool {
        let is_asked_for = self.requested.contains(&page(number, LARGEST, false));
        let is_present = self.increment(page(number, LARGEST, false));
        if !is_present && !is_asked_for {
            let (mapping, page_size) = (GpuAddress(0), LARGEST);
            let fault = Fault { mapping, page: PageNumber(number), page_size, first_window: 0 };
            let scan = self.read_ahead.follow(&fault, self.policy.passing_bytes() / 2);
            let end = self.policy.workload.bytes / LARGEST;
            while let Some(PageNumber(guess)) = scan.due().filter(|due| due.0 < end) {
                self.policy.guess(page(guess, LARGEST, false), scan.take());
            }
        }
        is_present
    }

    /// Uses these pages in order, with read-ahead. Gives the loads that took.
    fn visit(&mut self, numbers: impl IntoIterator<Item = u64>) -> u32 {
        let before: u32 = self.loads.values().sum();
        for number in numbers {
            if !self.touch(number) {
                self.tick_until("a load", |world| world.increment(page(number, LARGEST, false)));
            }
            self.tick();
        }
        self.loads.values().sum::<u32>() - before
    }

    fn flush(&mut self) {
        self.policy.forget_requests();
        self.tick_until("settling", |world| world.policy.is_settled());
        self.policy.expel(&(GpuAddress(0)..GpuAddress(u64::MAX)));
        self.tick_until("the flush", |world| world.policy.is_settled());
    }
}

fn page(number: u64, size: u64, precious: bool) -> Page {
    Page { address: GpuAddress(number * LARGEST), size, precious }
}

#[test]
fn every_thread_ends_and_no_change_is_lost() {
    for seed in 0..40 {
        let mut world = World::new(seed, 8 * LARGEST);
        let mut random = Rng::with_seed(seed);
        let pages: Vec<_> =
            (0..100).map(|number| page(number, 1 << random.u32(..5), number % 3 == 0)).collect();
        let mut any = || pages[random.usize(..pages.len())];
        let mut threads: Vec<Vec<_>> = (0..12).map(|_| (0..30).map(|_| any()).collect()).collect();
        let mut expected = HashMap::new();
        threads.iter().flatten().for_each(|&page| *expected.entry(page).or_default() += 1);

        world.tick_until("the end of all threads", |world| {
            match world.random.u32(..200) {
                0 => world.policy.resize(world.random.u64(8 * LARGEST..24 * LARGEST)),
                1..10 => world.policy.guess(any(), world.random.bool()),
                10 => {
                    // A merge sends those who wait back to ask again.
                    let page = any();
                    world.policy.dismiss(page);
                    world.requested.remove(&page);
                }
                _ => {}
            }
            let thread = world.random.usize(..threads.len());
            if threads[thread].last().is_some_and(|&page| world.increment(page)) {
                threads[thread].pop();
            }
            threads.iter().all(Vec::is_empty)
        });
        world.flush();
        assert_eq!(world.disk, expected, "seed {seed}");
        assert!(world.policy.fits() && world.policy.ranks.is_empty());
        assert_eq!((world.policy.kept_bytes, world.policy.arriving_bytes), (0, 0));
        assert_eq!(world.policy.free.free_bytes(), world.policy.capacity());
    }
}

#[test]
fn spinners_on_every_frame_do_not_starve_a_newcomer() {
    let mut world = World::new(1, 8 * LARGEST);
    let spin =
        |world: &mut World| (0..8).filter(|&n| world.increment(page(n, LARGEST, false))).count();
    world.tick_until("full frames", |world| spin(world) == 8);
    world.tick_until("the newcomer's page", |world| {
        spin(world);
        world.increment(page(8, LARGEST, false))
    });
}

#[test]
fn a_scan_leaves_precious_pages_alone() {
    let mut world = World::new(1, 32 * LARGEST);
    let precious = (0..8).map(|number| page(number, LARGEST, true));
    let scan = (8..500).map(|number| page(number, LARGEST, false));
    for page in precious.clone().chain(scan).chain(precious.clone()) {
        world.tick_until("a load", |world| world.increment(page));
    }
    assert!(precious.clone().all(|page| world.loads[&page] == 1));
}

#[test]
fn a_full_disk_stops_the_kernel_and_a_later_flush_saves_everything() {
    let mut world = World::new(1, 8 * LARGEST);
    world.disk_is_full = true;
    let mut changed = 0;
    world.tick_until("being stuck", |world| {
        let stuck = world.policy.next(world.now).map(|action| {
            world.begin(&action);
            world.under_way.push(action);
        });
        let stuck = stuck.is_none() && world.policy.is_stuck();
        changed += u64::from(world.increment(page(changed, LARGEST, false)));
        stuck
    });
    world.flush();
    assert_eq!((changed, world.frames.len(), world.disk.len()), (8, 8, 0));
    world.disk_is_full = false;
    world.flush();
    assert_eq!((world.frames.len(), world.disk.values().sum::<u32>()), (0, 8));
}

#[test]
fn a_guess_that_a_demand_overtook_loads_nothing() {
    let mut world = World::new(1, 8 * LARGEST);
    let pages = (0..14).map(|number| page(number, LARGEST, false));
    pages.clone().for_each(|page| world.policy.guess(page, false));
    pages.skip(1).for_each(|page| world.policy.demand(page));
    world.tick_until("rest", |world| world.policy.is_at_rest());
    assert_eq!(world.loads.values().sum::<u32>(), 14);
}

#[test]
fn a_kernel_that_asks_for_every_page_at_once_leaves_no_backlog_of_guesses() {
    const PAGES: u64 = 512;
    let mut world = World::new(1, 32 * LARGEST);
    world.policy.set_workload(Workload { bytes: PAGES * LARGEST, largest_page: LARGEST });
    let mut waiting = Vec::from_iter(0..PAGES);
    world.random.shuffle(&mut waiting);
    world.tick_until("the kernel's end", |world| {
        waiting.retain(|&number| !world.touch(number));
        waiting.is_empty()
    });
    world.tick_until("rest", |world| world.policy.is_at_rest());
    assert_eq!(world.loads.values().sum::<u32>(), PAGES as u32);
}

const FRAMES: u64 = 480;

#[test]
fn a_failed_load_matters_only_if_a_thread_waits() {
    for is_demanded in [false, true] {
        let (mut policy, page) = (World::new(1, 8 * LARGEST).policy, page(0, LARGEST, false));
        policy.guess(page, true);
        assert!(matches!(policy.next(Instant::now()), Some(Action::Load { hidden: true, .. })));
        if is_demanded {
            policy.demand(page);
        }
        // Another scan reaches it on its way in.
        policy.guess(page, false);
        assert!(policy.next(Instant::now()).is_none());
        assert_eq!(policy.load_failed(page), is_demanded);
    }
}

#[test]
fn a_hidden_page_that_is_guessed_on_its_way_in_is_shown() {
    let (mut policy, page) = (World::new(1, 8 * LARGEST).policy, page(0, LARGEST, false));
    for _ in 0..2 {
        policy.guess(page, true);
        policy.next(Instant::now());
    }
    policy.arrived(page, Instant::now());
    assert!(matches!(policy.next(Instant::now()), Some(Action::Restore(..))));
}

fn world_with_file(pages: u64) -> World {
    let mut world = World::new(1, FRAMES * LARGEST);
    world.policy.set_workload(Workload { bytes: pages * LARGEST, largest_page: LARGEST });
    world
}

#[test]
fn a_loop_that_nearly_fits_reads_little_of_its_file() {
    let mut world = world_with_file(640);
    assert_eq!(world.visit(0..640), 640);
    for pass in 1..12 {
        let loads = world.visit(0..640);
        assert!(loads <= 640 * 2 / 5, "{loads} in pass {pass}");
    }
}

#[test]
fn a_long_loop_keeps_frames_that_came_one_by_one() {
    let mut world = world_with_file(4000);
    for frames in 16..=FRAMES {
        world.policy.resize(frames * LARGEST);
        world.visit([3000 + 2 * frames, 3001 + 2 * frames]);
    }
    let loads = [(); 3].map(|()| world.visit(0..4000));
    assert!(loads[2] <= 4000 - FRAMES as u32 / 2, "{loads:?}");
}

#[test]
fn read_ahead_evicts_nothing_that_a_kernel_waits_for_a_time_slice_to_use() {
    const PAGES: u64 = 2000;
    let mut world = world_with_file(PAGES);
    // Its blocks cover more pages than read-ahead leaves of the passing frames.
    let (mut running, mut unstarted) = (Vec::from_iter(0..100), 100..PAGES);
    while !running.is_empty() {
        for _ in 0..10 {
            running.retain(|&number| !world.touch(number));
            running.extend(unstarted.by_ref().take(100 - running.len()));
            world.tick();
        }
        (0..3000).for_each(|_| world.tick());
    }
    assert_eq!(world.loads.values().sum::<u32>(), PAGES as u32);
}

#[test]
fn a_new_working_set_takes_over_the_kept_frames() {
    let mut world = world_with_file(4000);
    world.visit(0..2000);
    let loads = [(); 4].map(|()| world.visit(3600..4000));
    assert!(loads[2] < 40 && loads[3] == 0, "{loads:?}");
}

#[test]
fn a_working_set_that_moves_on_is_loaded_about_once() {
    let mut world = world_with_file(8000);
    let loads = world.visit((0..7700).flat_map(|first| [first + 200, first]));
    assert!(loads < 8000 * 5 / 4, "{loads}");
}

#[test]
fn hot_pages_survive_a_scan() {
    let mut world = world_with_file(8000);
    world.visit((0..6000).flat_map(|step| [step, 7000 + step * 7 % 40 * 20]));
    let hot = (0..40).map(|number| world.loads[&page(7000 + number * 20, LARGEST, false)]);
    assert!(hot.clone().all(|loads| loads <= 4), "{:?}", Vec::from_iter(hot));
}
