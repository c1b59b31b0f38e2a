//! From a fault to the policy, from its actions to the crew, and back.

use std::time::Instant;

use dragon_gpu::layout::{FRAMES, SPAN, mailbox::RING_SLOTS};
use dragon_protocol::limits::MIN_PAGE;
use dragon_protocol::{Advice, Code, Error, GpuAddress, Result};

use super::{Event, Mapping, Space};
use crate::courier::Parcel;
use crate::crew::BUFFER_BYTES;
use crate::eviction::Victim;
use crate::geometry::PageNumber;
use crate::policy::{Action, Eviction, Frame, Page};
use crate::read_ahead::Fault;
use crate::transfer::{self, Load, Run};

/// The furthest that all scans together are read ahead.
const MOST_READ_AHEAD: u64 = 256 << 20;
/// Faults taken before any is served.
const MOST_AT_ONCE: usize = 2048;
/// Small pages are shared out among the crew, but no fewer than this to a thread.
const LEAST_SHARE: usize = 8;

/// How an action ended. A number is the bytes that were written to files.
pub(super) enum Outcome {
    Loaded(Vec<Page>, Vec<Result<()>>),
    Evicted(Eviction, Result<Vec<bool>>),
    Written(Page, Result<u64>),
    Parked(Page, Result<()>),
    /// Whether any parked page could be written.
    Retried(bool),
    Restored(Vec<Page>, Result<()>),
    Retired(Result<()>),
}

impl Space<'_> {
    pub(super) fn take_faults(&mut self) {
        if self.turn.stalls(|| self.serves_faults() && self.mailbox.has_fault()) {
            return;
        }
        // A full queue leaves the rest in the ring, where a flood costs us nothing.
        let room = (RING_SLOTS as usize).saturating_sub(self.policy.waiting_demands());
        let most = if self.serves_faults() { room.min(MOST_AT_ONCE) } else { RING_SLOTS as usize };
        let mut faults = 0;
        while faults < most
            && let Some(address) = self.mailbox.take_fault()
        {
            faults += 1;
            if self.serves_faults() {
                self.fault(address, 0);
                self.trace_fault(address);
            }
        }
        if faults > 0 {
            self.last_event = Instant::now();
            self.pager.stats.lock().faults += faults as u64;
        }
    }

    /// With no kernel running, a request is one that read-ahead answered first.
    pub(super) fn serves_faults(&self) -> bool {
        !self.idle && !self.stopped && self.abort.is_none()
    }

    /// If it continues no scan, `first_window` pages are read ahead all the same.
    pub(super) fn fault(&mut self, address: GpuAddress, first_window: u64) {
        let Some((name, number)) = self.locate(address) else {
            return self.abort(self.stray(address));
        };
        let mapping = &self.mappings[&name];
        let (page, advice) = (mapping.page(number), mapping.advice);
        if mapping.resident.is_some() || self.serve_sliver(name, page, address) {
            return;
        }
        self.policy.demand(page);
        let first_window = match advice {
            Advice::Random => return,
            Advice::Sequential => u64::MAX,
            _ => first_window,
        };
        self.guess_after(&Fault {
            mapping: name,
            page: number,
            page_size: page.size,
            first_window,
        });
    }

    fn guess_after(&mut self, fault: &Fault) {
        // Among rivals, a window must also keep the link busy through their time slices.
        let tenths = if self.turn.rivals() == 0 { 5 } else { 7 };
        let room = (self.policy.passing_bytes() * tenths / 10).min(MOST_READ_AHEAD);
        let mut read_ahead = std::mem::take(&mut self.read_ahead);
        let scan = read_ahead.follow(fault, room);
        // One dense span says little of the next, but a scan that has crossed several does.
        let insist = scan.length() * fault.page_size > SPAN;
        let end = self.mappings[&fault.mapping].geometry.grid.pages();
        while let Some(number) = scan.due().filter(|number| number.0 < end) {
            let page = self.mappings[&fault.mapping].page(number);
            if !self.claim_whole(page, insist) {
                break;
            }
            self.policy.guess(page, scan.take());
        }
        self.read_ahead = read_ahead;
    }

    /// Starts everything that the policy has decided on.
    pub(super) fn act(&mut self) {
        // A leaf that is retired must have been entered first.
        self.commit_leaves();
        self.advance_merges();
        self.policy.set_most_arriving(self.pager.crew.most_arriving_bytes(self.turn.rivals()));
        let (now, mut loads, mut restores) = (Instant::now(), Vec::new(), Vec::new());
        while let Some(action) = self.policy.next(now) {
            match action {
                Action::Load { page, frame, hidden } => match self.plan_load(page, frame, hidden) {
                    Ok(load) => loads.push((page, load)),
                    Err(error) => self.finish(Outcome::Loaded(vec![page], vec![Err(error)])),
                },
                Action::Evict(eviction) => self.evict(eviction),
                Action::WriteBack(page, frame) => {
                    let run = self.run(page, frame);
                    self.delegate(move |lane| Outcome::Written(page, run.write_back(lane)));
                }
                Action::Restore(page, frame) => restores.push((page, frame)),
            }
        }
        self.commit_leaves();
        self.restore(&restores);
        self.load(loads);

        if self.policy.is_stuck() {
            let cause = self.trouble.as_ref().map_or("a write failed", |error| &error.message);
            let why = format!("every frame holds changes that cannot be written: {cause}");
            self.abort(Code::LaunchFailed.because(why));
        }
    }

    fn commit_leaves(&mut self) {
        if let Err(error) = self.table.commit() {
            self.abort(page_failure(&error));
        }
    }

    pub(super) fn add_whole_leaf(&mut self, address: GpuAddress) {
        let (mapping, number) = self.owner(address);
        let (page, read_only) = (mapping.page(number), mapping.backing.is_read_only());
        if let Err(error) = self.table.add_leaf(page, read_only) {
            self.abort(page_failure(&error));
        }
    }

    fn plan_load(&mut self, page: Page, frame: Frame, hidden: bool) -> Result<Load> {
        let run = self.run(page, frame);
        let read_only = run.backing.is_read_only();
        self.table.add_leaf(page, read_only)?;
        let dirty_flags = (!read_only).then(|| self.table.dirty_flags(page, frame));
        Ok(Load {
            run,
            dirty_flags,
            entry: (!hidden).then(|| self.table.publish(page, frame, &self.frames)),
        })
    }

    /// Shares loads out among the crew, a buffer's worth at most to each job.
    fn load(&self, loads: Vec<(Page, Load)>) {
        // Each job may cost a wake-up, so they grow with the work that is under way.
        let share = self.policy.arriving().div_ceil(self.pager.crew.size()).max(LEAST_SHARE);
        let mut loads = loads.into_iter().peekable();
        while loads.peek().is_some() {
            let mut room = BUFFER_BYTES as u64;
            let mut fits = |(page, _): &(Page, _)| {
                room.checked_sub(page.size).map(|rest| room = rest).is_some()
            };
            let (pages, job): (Vec<_>, Vec<_>) =
                std::iter::from_fn(|| loads.next_if(&mut fits)).take(share).unzip();
            self.turn.count_load(BUFFER_BYTES as u64 - room);
            let report = self.reporter();
            self.pager.crew.run(move |lane| {
                transfer::load(job, &lane, move |reads| report(Outcome::Loaded(pages, reads)));
            });
        }
    }

    fn restore(&self, restores: &[(Page, Frame)]) {
        if !restores.is_empty() {
            let entry = |&(page, frame): &(Page, Frame)| {
                (page, self.table.publish(page, frame, &self.frames))
            };
            let (pages, words) = restores.iter().map(entry).unzip();
            let (parcel, report) = (Parcel { words, ..Parcel::default() }, self.reporter());
            self.pager
                .crew
                .depot()
                .send(parcel, move |done| report(Outcome::Restored(pages, done)));
        }
    }

    fn evict(&mut self, eviction: Eviction) {
        let victim = |&(page, frame): &(Page, Frame)| {
            let (mapping, _) = self.owner(page.address);
            let changes_matter = !mapping.backing.is_read_only() && !mapping.discarding;
            let dirty_flag = changes_matter.then(|| self.table.dirty_flag(page, frame));
            Victim { entry: self.table.entry(page), dirty_flag }
        };
        let hidden = |&page: &Page| Victim { entry: self.table.entry(page), dirty_flag: None };
        let victims = eviction.victims.iter().map(victim).chain(eviction.hidden.iter().map(hidden));
        let (victims, sections) = (Vec::from_iter(victims), self.sections.clone());
        self.delegate_first(move |lane| {
            let span = dragon_trace::Span::begin();
            let dirty = sections.evict(&victims, lane);
            span.end(|| dragon_trace::Event::Evict { pages: eviction.victims.len() as u64 });
            Outcome::Evicted(eviction, dirty)
        });
    }

    pub(super) fn finish(&mut self, outcome: Outcome) {
        self.trace_outcome(&outcome);
        match outcome {
            Outcome::Loaded(pages, reads) => self.finish_loads(pages, reads),
            Outcome::Evicted(eviction, dirty) => self.finish_eviction(eviction, dirty),
            Outcome::Written(page, Ok(bytes)) => {
                self.pager.stats.lock().bytes_written += bytes;
                self.policy.written(page);
            }
            Outcome::Written(page, Err(error)) => self.write_failed(page, error),
            Outcome::Parked(page, parked) => self.finish_parking(page, parked),
            Outcome::Retried(has_worked) => self.finish_retry(has_worked),
            Outcome::Restored(pages, published) => {
                let now = Instant::now();
                pages.into_iter().for_each(|page| self.policy.arrived(page, now));
                if let Err(error) = published {
                    self.abort(page_failure(&error));
                }
            }
            Outcome::Retired(retired) => self.finish_merges(retired),
        }
    }

    fn finish_loads(&mut self, pages: Vec<Page>, reads: Vec<Result<()>>) {
        let now = Instant::now();
        for (page, read) in pages.into_iter().zip(reads) {
            let Err(error) = read else {
                self.policy.arrived(page, now);
                continue;
            };
            if self.policy.load_failed(page) {
                self.abort(page_failure(&error));
            }
            self.failed_load = Some(error);
        }
    }

    fn finish_eviction(&mut self, eviction: Eviction, dirty: Result<Vec<bool>>) {
        let pages = eviction.victims.iter().map(|&(page, _)| page);
        let dirty = dirty.unwrap_or_else(|error| {
            // The frames may still be in use. After an abort, no page is loaded into them.
            self.abort(page_failure(&error));
            self.stop();
            pages.clone().map(|page| !self.owner(page.address).0.backing.is_read_only()).collect()
        });
        let gone =
            pages.zip(dirty).filter(|&(page, dirty)| self.policy.evicted(page, dirty)).count();
        eviction.hidden.into_iter().for_each(|page| self.policy.hid(page));
        if !self.idle {
            self.pager.stats.lock().evictions += gone as u64;
        }
    }

    /// Ends the context's kernels, as a page that one waits for will never come.
    pub(super) fn abort(&mut self, why: Error) {
        self.policy.forget_requests();
        if self.abort.is_none() {
            self.abort = Some(why);
            self.mailbox.report_failed_page();
            if let Err(error) = self.sections.abort(self.table.stream()) {
                log::error!("cannot end a kernel: {error}");
            }
        }
    }

    /// What another thread calls when it has finished.
    pub(super) fn reporter(&self) -> impl FnOnce(Outcome) + Send + 'static {
        let events = self.events.0.clone();
        move |outcome| drop(events.send(Event::Finished(outcome)))
    }

    pub(super) fn run(&self, page: Page, frame: Frame) -> Run {
        let (mapping, first) = self.owner(page.address);
        let start = (page.address - mapping.geometry.address_of(first)) as usize;
        let at = self.frames.local(FRAMES.start + frame.0);
        Run { backing: mapping.backing.clone(), first, start, at, len: page.size as usize }
    }

    fn owner(&self, address: GpuAddress) -> (&Mapping, PageNumber) {
        let (name, number) = self.locate(address).expect("a mapping outlives its pages");
        (&self.mappings[&name], number)
    }

    pub(super) fn locate(&self, address: GpuAddress) -> Option<(GpuAddress, PageNumber)> {
        // A mapping's name may lie up to 4 KiB into its first page.
        let (&name, mapping) =
            self.mappings.range(..=GpuAddress(address.0 | (MIN_PAGE - 1))).next_back()?;
        Some((name, mapping.geometry.page_at(address)?))
    }

    fn stray(&self, address: GpuAddress) -> Error {
        let overrun = self.mappings.range(..=address).next_back().filter(|(_, mapping)| {
            address - mapping.geometry.base < mapping.geometry.grid.footprint()
        });
        let place = match overrun {
            Some((&start, Mapping { geometry, backing, .. })) => {
                let (offset, len, name) = (address - start, geometry.grid.len(), &backing.name);
                format!("byte {offset} of the mapping of {name}, which has {len} bytes")
            }
            None if self.reserved.values().any(|geometry| geometry.bytes().contains(&address)) => {
                format!("{address}, in pinned host memory that lacks the flag cudaHostAllocMapped")
            }
            None => format!("{address}, which is in no mapping"),
        };
        Code::IllegalAddress.because(format!("a kernel reached for {place}"))
    }
}

pub(super) fn page_failure(cause: &Error) -> Error {
    Code::LaunchFailed.because(format!("a kernel was ended, as a page cannot be served: {cause}"))
}
