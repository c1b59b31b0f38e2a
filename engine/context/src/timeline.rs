//! Puts a context's work on the GPU in the trace.
//!
//! While tracing, the queue's stream is a [`Timed`] one, which puts an event before and after each
//! item. So the times are the GPU's own, and nothing waits for them.

use std::collections::{HashMap, VecDeque};
use std::fmt;
use std::sync::mpsc::{self, Receiver, Sender};

use cpp_demangle::{DemangleOptions, Symbol};
use dragon_gpu::{Array, Event as Mark, Kernel, Stream, Word, layout, shape};
use dragon_pager::Client;
use dragon_protocol::{Corner, Extent, GpuAddress, KernelId, LaunchConfig, Pitched, Result};
use dragon_trace::{Event, Span, Transfer, now, shortened};

use crate::Context;

/// A short symbol can stand for a name of any length.
const DEMANGLED_BYTES: usize = 16 << 10;
const REMEMBERED_NAMES: usize = 4096;

/// Tells the stream what its next launch is. Those that it is not told of are our own chores.
pub(crate) struct Announcer {
    launches: Sender<Event>,
    names: HashMap<KernelId, String>,
}

/// Gives the stream as it is, unless this process traces.
pub(crate) fn time(inner: Box<dyn Stream>, pager: &Client) -> (Box<dyn Stream>, Option<Announcer>) {
    if !dragon_trace::is_on() {
        return (inner, None);
    }
    let (launches, announced) = mpsc::channel();
    let (program, pass) = (pager.program(), pager.arena().locate(layout::PASS));
    let timed = Timed { inner, program, pass, announced, items: VecDeque::new(), latest: None };
    (Box::new(timed), Some(Announcer { launches, names: HashMap::new() }))
}

impl Context {
    pub(crate) fn announce_kernel(&mut self, id: KernelId, config: &LaunchConfig, guarded: bool) {
        let Some(Announcer { launches, names }) = &mut self.announcer else { return };
        let Ok(kernel) = self.kernels.get(id) else { return };
        if names.len() == REMEMBERED_NAMES {
            names.clear();
        }
        let name = names.entry(id).or_insert_with(|| readable(&kernel.name)).clone();
        let (blocks, threads) = (config.blocks(), config.threads());
        let _ = launches.send(Event::Kernel { name, guarded, blocks, threads });
    }

    pub(crate) fn announce_move(&self, bytes: u64) {
        if let Some(Announcer { launches, .. }) = &self.announcer {
            let _ = launches.send(Event::Copy { kind: Transfer::Paged, bytes });
        }
    }
}

/// A kernel's name as its source has it, without the parameters.
pub(crate) fn readable(symbol: &str) -> String {
    struct Bounded(String);
    impl fmt::Write for Bounded {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.push_str(text);
            if self.0.len() > DEMANGLED_BYTES { Err(fmt::Error) } else { Ok(()) }
        }
    }
    let (mut name, options) = (Bounded(String::new()), DemangleOptions::new().no_params());
    // Any other name might pass for a type, as `f` does for `float`.
    let parsed = Symbol::new(symbol).ok().filter(|_| symbol.starts_with("_Z"));
    match parsed.map(|parsed| parsed.structured_demangle(&mut name, &options.no_return_type())) {
        Some(Ok(())) => shortened(&name.0),
        _ => shortened(symbol),
    }
}

struct Timed {
    inner: Box<dyn Stream>,
    program: u64,
    /// To fill it is a chore of our own.
    pass: GpuAddress,
    announced: Receiver<Event>,
    /// Queued, and not yet recorded.
    items: VecDeque<Item>,
    /// The end of the last that was, and its time on the host's clock.
    latest: Option<(Box<dyn Mark>, u64)>,
}

struct Item {
    event: Event,
    queued_at: u64,
    /// When it was last seen not to have ended.
    unfinished_at: u64,
    start: Box<dyn Mark>,
    end: Box<dyn Mark>,
}

impl Timed {
    fn queue(
        &mut self,
        event: Event,
        work: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Result<()> {
        self.settle();
        let (queued_at, start) = (now(), self.inner.record()?);
        work(&mut *self.inner)?;
        let end = self.inner.record()?;
        self.items.push_back(Item { event, queued_at, unfinished_at: queued_at, start, end });
        Ok(())
    }

    /// For a copy that the stream waits for.
    fn await_copy(
        &mut self,
        kind: Transfer,
        bytes: usize,
        work: impl FnOnce(&mut dyn Stream) -> Result<()>,
    ) -> Result<()> {
        let span = Span::begin();
        work(&mut *self.inner)?;
        if bytes > 0 {
            span.end_for(self.program, || Event::Copy { kind, bytes: bytes as u64 });
        }
        Ok(())
    }

    /// Records the items that have ended.
    fn settle(&mut self) {
        while let Some(item) = self.items.pop_front() {
            let asked_at = now();
            if item.end.is_done() == Ok(false) {
                return self.items.push_front(Item { unfinished_at: asked_at, ..item });
            }
            let earliest = match &self.latest {
                Some((end, at)) if *at > item.queued_at => {
                    at + gap(&**end, &*item.start).unwrap_or(0)
                }
                _ => item.queued_at,
            };
            let took = gap(&*item.start, &*item.end);
            // On a GPU that others use, it may first have waited for their time slices.
            let start =
                took.map_or(earliest, |took| earliest.max(item.unfinished_at.saturating_sub(took)));
            let end = took.map_or(u64::MAX, |took| start + took).min(now());
            dragon_trace::record(self.program, start.min(end), end, item.event);
            self.latest = Some((item.end, end));
            if took.is_none() {
                // It has failed, and so the rest never ran.
                self.items.clear();
            }
        }
    }
}

/// In nanoseconds.
fn gap(earlier: &dyn Mark, later: &dyn Mark) -> Option<u64> {
    later.milliseconds_since(earlier).ok().map(|milliseconds| (milliseconds * 1e6) as u64)
}

fn copy(kind: Transfer, bytes: u64) -> Event {
    Event::Copy { kind, bytes }
}

impl Stream for Timed {
    fn upload_parts(&mut self, parts: &[(GpuAddress, &[u8])], words: &[Word]) -> Result<()> {
        let bytes = parts.iter().map(|(_, part)| part.len()).sum();
        self.await_copy(Transfer::ToGpu, bytes, |inner| inner.upload_parts(parts, words))
    }

    fn download(&mut self, from: GpuAddress, into: &mut [u8]) -> Result<()> {
        self.await_copy(Transfer::FromGpu, into.len(), |inner| inner.download(from, into))
    }

    fn copy(&mut self, to: GpuAddress, from: GpuAddress, len: u64) -> Result<()> {
        self.queue(copy(Transfer::Within, len), |inner| inner.copy(to, from, len))
    }

    fn copy_across(&mut self, to: GpuAddress, from: GpuAddress, len: u64) -> Result<()> {
        self.queue(copy(Transfer::Pinned, len), |inner| inner.copy_across(to, from, len))
    }

    fn fill(&mut self, to: GpuAddress, byte: u8, len: u64) -> Result<()> {
        self.queue(copy(Transfer::Fill, len), |inner| inner.fill(to, byte, len))
    }

    fn upload_box(&mut self, to: Corner<&dyn Array>, extent: Extent, rows: &[u8]) -> Result<()> {
        self.await_copy(Transfer::ToGpu, rows.len(), |inner| inner.upload_box(to, extent, rows))
    }

    fn download_box(
        &mut self,
        from: Corner<&dyn Array>,
        extent: Extent,
        rows: &mut [u8],
    ) -> Result<()> {
        self.await_copy(Transfer::FromGpu, rows.len(), |inner| {
            inner.download_box(from, extent, rows)
        })
    }

    fn copy_box(
        &mut self,
        to: Corner<&dyn Array>,
        from: Corner<&dyn Array>,
        extent: Extent,
    ) -> Result<()> {
        let event = copy(Transfer::Within, shape::box_bytes(extent)?);
        self.queue(event, |inner| inner.copy_box(to, from, extent))
    }

    fn fill_box(
        &mut self,
        to: Pitched,
        value: u32,
        element_bytes: u8,
        extent: Extent,
    ) -> Result<()> {
        let fill = |inner: &mut dyn Stream| inner.fill_box(to, value, element_bytes, extent);
        if to.address == self.pass {
            return fill(&mut *self.inner);
        }
        self.queue(copy(Transfer::Fill, shape::box_bytes(extent)?), fill)
    }

    fn launch(
        &mut self,
        kernel: &dyn Kernel,
        config: &LaunchConfig,
        arguments: &[u8],
    ) -> Result<()> {
        match self.announced.try_iter().last() {
            Some(event) => self.queue(event, |inner| inner.launch(kernel, config, arguments)),
            None => self.inner.launch(kernel, config, arguments),
        }
    }

    fn is_idle(&mut self) -> Result<bool> {
        let is_idle = self.inner.is_idle();
        // Second, as the process may be killed as soon as its program knows that all has ended.
        self.settle();
        is_idle
    }

    fn record(&mut self) -> Result<Box<dyn Mark>> {
        self.inner.record()
    }
}

#[cfg(test)]
mod tests {
    use dragon_emulator::{Emulator, Schedule};
    use dragon_gpu::Gpu;
    use dragon_trace::Tape;

    use super::*;

    #[test]
    fn work_that_waits_for_the_gpu_is_placed_where_it_ran() {
        let (before, tape, after) = (now(), Tape::create(1 << 20).unwrap(), now());
        dragon_trace::join(tape.descriptor().try_clone_to_owned().unwrap()).unwrap();
        let (gpu, start, len) = (Emulator::new(Schedule::Fast), layout::ARENA.start, 16 << 20);
        gpu.reserve(layout::ARENA).unwrap();
        let _memory = gpu.create(start, len).unwrap();
        let (mut inner, announced) = (gpu.create_stream().unwrap(), mpsc::channel().1);
        // These stand for other contexts' time slices.
        (0..64).for_each(|byte| inner.fill(start, byte, len).unwrap());
        let (pass, items) = (layout::PASS, VecDeque::new());
        let mut timed = Timed { inner, program: 1, pass, announced, items, latest: None };
        timed.fill(start, 0, 1).unwrap();

        let mut waited_until = after;
        while let asked_at = now()
            && timed.is_idle().is_ok()
            && !timed.items.is_empty()
        {
            waited_until = asked_at;
        }
        let ends = Vec::from_iter(tape.records().map(|record| record.end()));
        let since_tape_began = waited_until - after..=now() - before;
        assert!(ends.len() == 1 && since_tape_began.contains(&ends[0]), "{ends:?}");
    }

    #[test]
    fn names_are_as_in_the_source_and_short() {
        assert_eq!(readable("_ZN2ns5scaleIfEEvPT_m"), "ns::scale<float>");
        for plain in ["f", "add_scaled$_omp_fn$0", "_Z"] {
            assert_eq!(readable(plain), plain);
        }
        // Each type is a pair of the one before, so the name doubles 30 times.
        let digit = |level| char::from_digit(level, 36).unwrap().to_ascii_uppercase();
        let pairs: String = (1..31).map(|level| format!("S0_IS{0}_S{0}_E", digit(level))).collect();
        let bomb = format!("_Z1fI1pIiiE{pairs}Evv");
        assert!(cpp_demangle::Symbol::new(&bomb).is_ok());
        assert!(readable(&bomb).starts_with("_Z1f") && readable(&bomb).chars().count() == 200);
    }
}
