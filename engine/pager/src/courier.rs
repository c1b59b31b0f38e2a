//! The threads that carry loaded pages over the link.
//!
//! A reader hands its buffer over and reads on, so the link and the files are busy at once. A
//! courier takes all that is waiting, so the cost of a trip is shared out as the load grows.

use std::ops::Range;
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crossbeam_channel::{Receiver, Sender};
use dragon_gpu::{Gpu, PinnedBuffer, Stream, Word};
use dragon_protocol::{GpuAddress, Result};
use dragon_trace::{Event, Span};

use crate::crew::BUFFER_BYTES;
use crate::shelf::{Loan, Shelf};

/// One's copies keep the link busy while the other is between trips.
const COURIERS: usize = 2;
/// A trip sets out with about this many bytes at most. Longer ones are no faster, and hold more
/// buffers.
const TRIP_BYTES: usize = 4 * BUFFER_BYTES;
const TRIP_PARCELS: usize = 256;

/// Copies to make, and words to write after them.
#[derive(Default)]
pub(crate) struct Parcel {
    pub(crate) buffer: Option<Loan>,
    /// Parts of `buffer`.
    pub(crate) data: Vec<(GpuAddress, Range<usize>)>,
    /// Runs of zeros, each of at most [`BUFFER_BYTES`].
    pub(crate) zeros: Vec<(GpuAddress, usize)>,
    pub(crate) words: Vec<Word>,
}

struct Delivery {
    parcel: Parcel,
    report: Box<dyn FnOnce(Result<()>) + Send>,
}

/// Takes parcels, and lends the buffers for them.
#[derive(Clone)]
pub(crate) struct Depot {
    deliveries: Sender<Delivery>,
    pub(crate) shelf: Arc<Shelf>,
}

impl Depot {
    /// How many buffers let `readers` read while each courier has a trip under way and one ready.
    pub(crate) fn buffers_for(readers: usize) -> usize {
        readers + 2 * COURIERS * (TRIP_BYTES / BUFFER_BYTES)
    }

    /// The threads end once every clone of the depot is gone.
    pub(crate) fn open(
        gpu: &dyn Gpu,
        buffers: usize,
        zeros: &Arc<PinnedBuffer>,
    ) -> Result<(Self, Vec<JoinHandle<()>>)> {
        let (deliveries, queue) = crossbeam_channel::unbounded();
        let depot = Self { deliveries, shelf: Shelf::new(gpu, buffers)? };
        let start = |_| {
            let (mut stream, queue, zeros) = (gpu.create_stream()?, queue.clone(), zeros.clone());
            let work = move || carry(&mut *stream, &queue, &zeros);
            Ok(thread::Builder::new().name("courier".into()).spawn(work)?)
        };
        (0..COURIERS).map(start).collect::<Result<_>>().map(|threads| (depot, threads))
    }

    pub(crate) fn send(&self, parcel: Parcel, report: impl FnOnce(Result<()>) + Send + 'static) {
        let delivery = Delivery { parcel, report: Box::new(report) };
        self.deliveries.send(delivery).expect("the couriers live as long as the depot");
    }
}

fn carry(stream: &mut dyn Stream, queue: &Receiver<Delivery>, zeros: &[u8]) {
    while let Ok(first) = queue.recv() {
        let (mut bytes, mut trip) = (first.parcel.bytes(), vec![first]);
        while bytes < TRIP_BYTES
            && trip.len() < TRIP_PARCELS
            && let Ok(next) = queue.try_recv()
        {
            bytes += next.parcel.bytes();
            trip.push(next);
        }
        let parcels = || trip.iter().map(|delivery| &delivery.parcel);
        let parts: Vec<_> = parcels().flat_map(|parcel| parcel.parts(zeros)).collect();
        let words: Vec<_> = parcels().flat_map(|parcel| &parcel.words).copied().collect();
        let span = Span::begin();
        let carried = stream.upload_parts(&parts, &words);
        span.end(|| Event::Upload { bytes: bytes as u64 });
        for Delivery { parcel, report } in trip {
            drop(parcel);
            report(carried.clone());
        }
    }
}

impl Parcel {
    fn bytes(&self) -> usize {
        let data = self.data.iter().map(|(_, part)| part.len());
        data.chain(self.zeros.iter().map(|&(_, len)| len)).sum()
    }

    fn parts<'a>(&'a self, zeros: &'a [u8]) -> impl Iterator<Item = (GpuAddress, &'a [u8])> {
        let buffer = self.buffer.as_deref().unwrap_or_default();
        let data = self.data.iter().map(|(to, part)| (*to, &buffer[part.clone()]));
        data.chain(self.zeros.iter().map(|&(to, len)| (to, &zeros[..len])))
    }
}
