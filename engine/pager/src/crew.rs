//! The threads that wait for files and copies, so that a space's own thread never does.

use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Sender, select_biased};
use dragon_gpu::{Gpu, PinnedBuffer, Stream};
use dragon_protocol::limits::MAX_PAGE;
use dragon_protocol::{Result, Stats};
use parking_lot::Mutex;

use crate::courier::Depot;
use crate::throttle::Throttle;

/// The size of each staging buffer.
pub(crate) const BUFFER_BYTES: usize = MAX_PAGE as usize;
/// Reading, waiting for a courier and being carried can then still overlap.
const LEAST_DEPTH: usize = 4;

type Job = Box<dyn FnOnce(Lane<'_>) + Send>;

/// What a job works with. The buffers are pinned, and aligned for `O_DIRECT`.
pub(crate) struct Lane<'a> {
    pub(crate) stream: &'a mut dyn Stream,
    pub(crate) buffer: &'a mut [u8],
    pub(crate) spare: &'a mut [u8],
    pub(crate) zeros: &'a [u8],
    pub(crate) depot: &'a Depot,
    pub(crate) stats: &'a Mutex<Stats>,
    pub(crate) throttle: &'a Throttle,
}

impl Lane<'_> {
    pub(crate) fn reborrow(&mut self) -> Lane<'_> {
        let Lane { stream, buffer, spare, zeros, depot, stats, throttle } = self;
        Lane { stream: &mut **stream, buffer, spare, zeros, depot, stats, throttle }
    }
}

pub(crate) struct Crew {
    jobs: Sender<Job>,
    urgent_jobs: Sender<Job>,
    depot: Depot,
    size: usize,
    zeros: Arc<PinnedBuffer>,
    /// Declared last, as the threads end when the rest is gone.
    _threads: Threads,
}

impl Crew {
    pub(crate) fn start(
        gpu: &dyn Gpu,
        stats: &Arc<Mutex<Stats>>,
        throttle: &Arc<Throttle>,
    ) -> Result<Self> {
        // One thread copies a few GB/s out of the page cache, so the link needs about a dozen.
        // One core is left for those that take the faults and carry the pages.
        let size = thread::available_parallelism()?.get().saturating_sub(1).clamp(4, 16);
        let zeros = Arc::new(gpu.pinned_buffer(BUFFER_BYTES)?);
        let (depot, mut threads) = Depot::open(gpu, Depot::buffers_for(size), &zeros)?;
        let (jobs, queue) = crossbeam_channel::unbounded::<Job>();
        let (urgent_jobs, urgent_queue) = crossbeam_channel::unbounded::<Job>();
        for _ in 0..size {
            let (queue, urgent_queue) = (queue.clone(), urgent_queue.clone());
            let (zeros, depot, stats) = (zeros.clone(), depot.clone(), stats.clone());
            let (throttle, mut stream) = (throttle.clone(), gpu.create_stream()?);
            let (mut buffer, mut spare) =
                (gpu.pinned_buffer(BUFFER_BYTES)?, gpu.pinned_buffer(BUFFER_BYTES)?);
            let work = move || {
                while let Ok(job) =
                    select_biased! { recv(urgent_queue) -> job => job, recv(queue) -> job => job }
                {
                    let (stream, buffer, spare) = (&mut *stream, &mut **buffer, &mut **spare);
                    job(Lane {
                        stream,
                        buffer,
                        spare,
                        zeros: &zeros,
                        depot: &depot,
                        stats: &stats,
                        throttle: &throttle,
                    });
                }
            };
            threads.push(thread::Builder::new().name("crew".into()).spawn(work)?);
        }
        Ok(Self { jobs, urgent_jobs, depot, size, zeros, _threads: Threads(threads) })
    }

    pub(crate) fn size(&self) -> usize {
        self.size
    }

    /// How many buffers' worth of jobs keep every thread and the link busy, without making a
    /// newcomer wait long. Those beyond the buffers last until the space's thread queues more.
    pub(crate) fn depth(&self) -> usize {
        Depot::buffers_for(self.size) + 3 * self.size / 2
    }

    /// The bytes of one VM's pages that may be on their way at once. Its `rivals` share the depth:
    /// with more full buffers, which likely outgrow the processor's cache, each read takes longer.
    pub(crate) fn most_arriving_bytes(&self, rivals: usize) -> u64 {
        ((self.depth() / rivals.saturating_add(1)).max(LEAST_DEPTH) * BUFFER_BYTES) as u64
    }

    pub(crate) fn pinned_bytes(&self) -> u64 {
        ((1 + 2 * self.size + Depot::buffers_for(self.size)) * BUFFER_BYTES) as u64
    }

    /// [`BUFFER_BYTES`] of pinned zeros. The pager must not ask the GPU to fill memory: that would
    /// wait for the very kernel that waits for the pager.
    pub(crate) fn zeros(&self) -> &[u8] {
        &self.zeros
    }

    pub(crate) fn depot(&self) -> &Depot {
        &self.depot
    }

    pub(crate) fn run(&self, job: impl FnOnce(Lane<'_>) + Send + 'static) {
        self.jobs.send(Box::new(job)).expect("the threads live as long as the crew");
    }

    /// Runs a job before those that [`run`](Self::run) has queued.
    pub(crate) fn run_first(&self, job: impl FnOnce(Lane<'_>) + Send + 'static) {
        self.urgent_jobs.send(Box::new(job)).expect("the threads live as long as the crew");
    }
}

/// Dropping it waits for them, or their last calls could meet the driver's own exit.
struct Threads(Vec<JoinHandle<()>>);

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.drain(..).for_each(|thread| drop(thread.join()));
    }
}
