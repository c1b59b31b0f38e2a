//! One context's mappings, frames and page table, and the thread that owns them.
//!
//! That thread waits on one queue of [`Event`]s, and polls the fault ring between them while the
//! GPU has work. Whatever is slow runs on the crew and comes back as an event.

mod access;
mod blocks;
mod bulk;
mod calls;
mod hints;
mod mapping;
mod packing;
mod paging;
mod parking;
mod pins;
mod placement;
mod saved;
mod slivers;
mod survey;
mod tracing;
mod windows;

use std::collections::{BTreeMap, VecDeque};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, select};
use dragon_gpu::layout::{FRAMES, MAPPINGS};
use dragon_gpu::{Buddy, GRANULE};
use dragon_protocol::{Advice, Error, GpuAddress, Result, Ticket};
use foldhash::HashMap;

pub use self::blocks::FREE_ROUNDING;
use self::mapping::Mapping;
use self::paging::Outcome;
use self::parking::Parking;
pub(crate) use self::saved::Transit;
use self::slivers::{Merge, Span};
use self::tracing::Waits;
use crate::budget::Account;
use crate::crew::Lane;
use crate::eviction::Sections;
use crate::exporter::Exporter;
use crate::geometry::Geometry;
use crate::message::{Answer, Call, Terms};
use crate::pinned::PinnedPart;
use crate::policy::Policy;
use crate::read_ahead::ReadAhead;
use crate::region::Region;
use crate::roster::Inquiry;
use crate::table::Table;
use crate::turns::Turn;
use crate::view::Access;
use crate::{Channel, Mailbox, Pager, Tray, client};

/// The ring is polled more slowly the longer nothing happens, between these intervals.
const FASTEST_POLL: Duration = Duration::from_micros(10);
const SLOWEST_POLL: Duration = Duration::from_millis(1);
/// With nothing on the GPU, polling ends after this. A program that launches again sooner saves a
/// system call. It is longer than the lull after which gates open, as they do only while we poll.
const DROWSE: Duration = Duration::from_millis(30);
/// Frames come and go in pieces of at most this.
const LARGEST_PIECE: u64 = 256 << 20;

enum Event {
    Call(Call),
    Access(Access),
    Inquiry(Inquiry),
    Finished(Outcome),
    /// None of the context's kernels can run again.
    Died,
}

struct Space<'a> {
    pager: &'a Pager,
    /// Its number in reports.
    program: u64,
    events: (Sender<Event>, Receiver<Event>),
    /// Rung when work goes to the GPU, or the budget changes.
    bell: (Sender<()>, Receiver<()>),
    call: Option<Call>,
    accesses: VecDeque<Access>,
    transits: VecDeque<Transit>,
    view_ticket: Option<Ticket>,
    last_event: Instant,

    /// By the address of the first mapped byte, which is how the context names them.
    mappings: BTreeMap<GpuAddress, Mapping>,
    /// Addresses that are set aside, and are no mapping yet.
    reserved: BTreeMap<GpuAddress, Geometry>,
    /// Those that mappings come from.
    addresses: Range<GpuAddress>,
    free_addresses: Buddy,
    /// The settings that a new mapping starts with.
    first_advice: Advice,
    free_host_bytes: u64,
    eviction_bytes: Option<u64>,

    /// By their first address, those that a fault or a guess has touched.
    spans: HashMap<GpuAddress, Span>,
    merges: Vec<Merge>,
    sliver_faults: u64,
    waits: Waits,
    read_ahead: ReadAhead,
    policy: Policy,
    parking: Parking,
    frames: Region,
    table: Table<'a>,
    sections: Arc<Sections>,
    mailbox: Mailbox,
    tray: Tray,
    turn: Turn<'a>,
    exporter: Rc<Exporter>,

    pinned: PinnedPart<'a>,
    pinned_tray: PinnedPart<'a>,
    /// The bytes of the context's own allocations.
    allocated: u64,
    /// Their memory, where it is ours to create.
    blocks: HashMap<GpuAddress, Region>,
    /// The bytes taken from the account for allocations and resident mappings, and for frames.
    taken_fixed: u64,
    taken_for_frames: u64,
    /// Whether the context has asked for its paged mappings to be served.
    paging: bool,
    /// Whether the page table grows at a placement, and not at a fault.
    imports_early: bool,
    /// Why there are fewer frames than the budget allows.
    frame_shortage: Option<Error>,

    /// The context has no work on the GPU, as it waits for a change.
    idle: bool,
    /// Its kernels will never run again.
    stopped: bool,
    dead: bool,
    /// Its program is suspended, and no page has changed since it was saved.
    is_saved: bool,
    /// Why its kernels were told to exit.
    abort: Option<Error>,
    /// A failed write-back that the context has not heard of.
    trouble: Option<Error>,
    /// Why the last load failed that no kernel waited for.
    failed_load: Option<Error>,

    /// Declared last, so that the memory is free before others are told that it is.
    account: Account<'a>,
}

/// See [`Pager::serve`].
pub(crate) fn serve(
    pager: &Pager,
    program: u64,
    channel: &Channel,
    await_death: impl FnOnce() + Send,
) -> Result<()> {
    let Some(mut space) = greet(pager, program, channel) else { return Ok(()) };
    let inquiries = space.events.0.clone();
    let door = move |inquiry| drop(inquiries.send(Event::Inquiry(inquiry)));
    let _listed = pager.roster.list(program, door);
    // The default lets a sleep run 50 µs over, which is longer than a fault takes.
    let _ = rustix::thread::set_current_timer_slack(NonZeroU64::new(1000));

    let (replies, replied) = crossbeam_channel::bounded::<Result<Answer>>(1);
    let (calls, deaths) = (space.events.0.clone(), space.events.0.clone());
    let bell = space.bell.0.clone();
    thread::scope(|scope| {
        scope.spawn(move || {
            await_death();
            let _ = deaths.send(Event::Died);
        });
        // A context that stops reading holds up only this thread.
        scope.spawn(move || {
            while let Ok((call, _)) = channel.receive() {
                if let Call::Wake = call {
                    let _ = bell.try_send(());
                    continue;
                }
                let reply = calls.send(Event::Call(call)).ok().and_then(|()| replied.recv().ok());
                if reply.is_none_or(|reply| channel.send(&reply, &[]).is_err()) {
                    break;
                }
            }
            channel.close();
        });
        while !space.dead {
            if space.call.is_none() && space.accesses.is_empty() && space.transits.is_empty() {
                space.step();
            } else {
                space.keep_up(None);
            }
            if let Some(call) = space.call.take() {
                let _ = replies.send(space.answer_traced(call));
            }
            if let Some(Access { request, payload, reply }) = space.accesses.pop_front() {
                let _ = reply.send(space.access_traced(request, payload));
            }
            if let Some(step) = space.transits.pop_front() {
                space.take_step(step);
            }
        }
        drop(replies);
        channel.close();
        space.unmap_all()
    })
}

/// Sets a context up, or tells it why not.
fn greet<'a>(pager: &'a Pager, program: u64, channel: &Channel) -> Option<Space<'a>> {
    let set_up = || {
        let ((), orders) = channel.receive()?;
        let exporter = Exporter::new(pager.gpu.clone(), client::only(orders)?.into())?;
        let (mailbox, descriptor) = Mailbox::create()?;
        let (turn, time_sheet) = pager.turns.join()?;
        let (tray, shared_tray) = Tray::create()?;
        let space = Space::new(pager, program, exporter, turn, mailbox, tray)?;
        let (arena, tape) = (space.table.arena().packed(), dragon_trace::descriptor());
        let (budget, spill) = (pager.budget(), pager.scratch.spill);
        let terms = Terms { budget, spill, program, is_traced: tape.is_some(), arena };
        channel.send(&Ok::<_, Error>(terms), &[descriptor.as_fd(), time_sheet.as_fd()])?;
        channel.send(&(), &[shared_tray.as_fd()])?;
        tape.map_or(Ok(()), |tape| channel.send(&(), &[tape])).map(|()| space)
    };
    set_up().map_err(|error: Error| channel.send(&Err::<Terms, _>(error), &[])).ok()
}

impl<'a> Space<'a> {
    fn new(
        pager: &'a Pager,
        program: u64,
        exporter: Rc<Exporter>,
        turn: Turn<'a>,
        mailbox: Mailbox,
        tray: Tray,
    ) -> Result<Self> {
        let table = Table::new(pager, &exporter)?;
        let piece = |budget: u64| (1 << (budget / 16).ilog2()).clamp(GRANULE, LARGEST_PIECE);
        let bell = crossbeam_channel::bounded(1);
        Ok(Self {
            pager,
            program,
            account: pager.budget.open_account(program, bell.0.clone()),
            bell,
            events: crossbeam_channel::unbounded(),
            call: None,
            accesses: VecDeque::new(),
            transits: VecDeque::new(),
            view_ticket: None,
            last_event: Instant::now(),
            mappings: BTreeMap::new(),
            reserved: BTreeMap::new(),
            first_advice: Advice::Normal,
            free_host_bytes: 0,
            eviction_bytes: None,
            addresses: MAPPINGS,
            free_addresses: Buddy::new(MAPPINGS.end - MAPPINGS.start),
            spans: HashMap::default(),
            merges: Vec::new(),
            sliver_faults: 0,
            waits: Waits::new(program),
            read_ahead: ReadAhead::default(),
            policy: Policy::new(pager.gpu.reaction_time()),
            parking: Parking::default(),
            frames: Region::new(&exporter, FRAMES.start, piece(pager.budget()), true)
                .with_pieces_up_to(piece(pager.budget.ceiling()))
                .within(table.arena().frames()),
            sections: Arc::new(table.sections()),
            table,
            mailbox,
            tray,
            turn,
            exporter,
            pinned: pager.pinned.part(),
            pinned_tray: pager.pinned.part(),
            allocated: 0,
            blocks: HashMap::default(),
            taken_fixed: 0,
            taken_for_frames: 0,
            paging: false,
            imports_early: false,
            frame_shortage: None,
            idle: false,
            stopped: false,
            dead: false,
            is_saved: false,
            abort: None,
            trouble: None,
            failed_load: None,
        })
    }

    /// Waits for an event, or until it is time to poll, and then does whatever is due.
    fn step(&mut self) {
        let (events, bell, calm) = (&self.events.1, &self.bell.1, self.last_event.elapsed());
        let is_needed =
            self.idle || calm < DROWSE || !self.policy.is_at_rest() || self.frames.is_shrinking();
        let first = if is_needed || (self.paging && !self.mailbox.doze()) {
            events.recv_timeout((calm / 16).clamp(FASTEST_POLL, SLOWEST_POLL)).ok()
        } else {
            let first = select! { recv(events) -> event => event.ok(), recv(bell) -> _ => None };
            self.last_event = Instant::now();
            first
        };
        self.keep_up(first);
    }

    /// Does whatever is due, after `first` and the events that are waiting.
    fn keep_up(&mut self, first: Option<Event>) {
        let events = self.events.1.clone();
        for event in first.into_iter().chain(events.try_iter()) {
            self.last_event = Instant::now();
            match event {
                Event::Call(call) => self.call = Some(call),
                Event::Access(access) => self.accesses.push_back(access),
                Event::Inquiry(inquiry) => self.satisfy(inquiry),
                Event::Finished(outcome) => self.finish(outcome),
                Event::Died => {
                    self.dead = true;
                    self.stop();
                }
            }
        }
        self.mailbox.beat();
        self.take_faults();
        self.fit_frames();
        self.act();
        self.offer_pass();
    }

    fn offer_pass(&mut self) {
        if self.paging {
            self.mailbox.set_pass(self.sections.pass(self.table.stream()));
        }
    }

    /// Runs until no page is on its way in or out.
    fn settle(&mut self) {
        self.act();
        while !self.policy.is_settled() || !self.merges.is_empty() || self.parking.is_retrying {
            self.step();
        }
    }

    fn set_idle(&mut self, idle: bool) {
        self.idle = idle;
        self.sections.set_quiet(self.idle || self.stopped);
    }

    fn stop(&mut self) {
        self.stopped = true;
        self.turn.end();
        self.sections.set_quiet(true);
        self.policy.forget_requests();
    }

    fn delegate(&self, job: impl FnOnce(Lane<'_>) -> Outcome + Send + 'static) {
        let report = self.reporter();
        self.pager.crew.run(move |lane| report(job(lane)));
    }

    /// For a job that loads wait for.
    fn delegate_first(&self, job: impl FnOnce(Lane<'_>) -> Outcome + Send + 'static) {
        let report = self.reporter();
        self.pager.crew.run_first(move |lane| report(job(lane)));
    }
}
