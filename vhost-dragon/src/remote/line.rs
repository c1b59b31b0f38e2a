//! A byte stream between two hosts, which knows within [`SILENCE`] that the other is gone.
//!
//! TCP cannot tell that: a worker reads nothing while it waits for a kernel, perhaps for hours, and
//! a side that has stopped reading hears no sign of life. So bytes go in *segments*, and no more
//! than a [`WINDOW`] of them may be unread. That lets each side always read its connection, and
//! find there at least a pulse.
//!
//! One thread encrypts and one decrypts. They do nothing else, as they set the rate of a copy.

use std::io::{self, BufRead, Cursor, ErrorKind, Read, Write};
use std::mem;
use std::net::Shutdown;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Select, Sender, TrySendError, bounded};
use dragon_protocol::frame;
use rustix::event::PollFlags;
use rustix::net::sockopt::set_socket_send_buffer_size;
use serde::{Deserialize, Serialize};

use super::is_now;
use super::tls::{Reader, Session, Writer};

/// A side that has sent nothing for this long sends a pulse.
const PULSE: Duration = Duration::from_secs(1);
/// A side from which nothing has come for this long is gone.
const SILENCE: Duration = Duration::from_secs(10);
const SEGMENT_BYTES: usize = 128 << 10;
/// What a segment's frame has beside them.
const HEADER_BYTES: usize = 9;
/// Together they hold a part of a copy, which can so travel while the worker takes the last.
const WINDOW: usize = 32;
/// The segments that one [`Signal::Room`] stands for.
const ROOM: usize = 8;

/// The message of a frame.
#[derive(Serialize, Deserialize)]
enum Signal {
    /// The payload is a segment.
    Bytes,
    /// Some segments have been read.
    Room,
    Pulse,
    /// The sender has hung up. A side that gets this sends its own, and only then does either
    /// close the connection, or a reset could overtake the last bytes.
    End,
}

/// A signal that is ready to be sent.
struct Parcel {
    frame: Vec<u8>,
    is_last: bool,
}

impl Parcel {
    fn new(signal: Signal, payload: &[u8]) -> io::Result<Self> {
        let (mut frame, is_last) = (Vec::new(), matches!(signal, Signal::End));
        frame::encode(&signal, payload, &mut frame).map(|()| Self { frame, is_last })
    }
}

pub(super) struct Line {
    pub(super) outgoing: Outgoing,
    pub(super) incoming: Incoming,
    sending: JoinHandle<()>,
    hearing: JoinHandle<io::Result<()>>,
}

impl Line {
    pub(super) fn new(Session { mut reader, mut writer }: Session) -> io::Result<Self> {
        reader.deadline = None;
        let tcp = writer.tcp.try_clone()?;
        tcp.set_read_timeout(Some(SILENCE)).and(tcp.set_write_timeout(Some(SILENCE)))?;
        let (parcels, to_send) = bounded(2 * WINDOW);
        let (arrivals, segments) = bounded(WINDOW);
        let (grants, room) = bounded(WINDOW);
        let (emptied, spares) = bounded(WINDOW);
        (0..WINDOW).for_each(|_| _ = grants.try_send(()));

        // A half that fails wakes the other.
        let sending = thread::Builder::new().name("line-send".into()).spawn(move || {
            if send(&mut writer, &to_send).is_err() {
                let _ = writer.tcp.shutdown(Shutdown::Both);
            }
        })?;
        let hearing = thread::Builder::new().name("line-hear".into()).spawn(move || {
            hear(&mut reader, &arrivals, &grants, &spares)
                .inspect_err(|_| _ = tcp.shutdown(Shutdown::Both))
        })?;
        let outgoing = Outgoing { parcels: parcels.clone(), room };
        let incoming =
            Incoming { segments, emptied, parcels, segment: Cursor::default(), taken: 0 };
        Ok(Self { outgoing, incoming, sending, hearing })
    }

    /// Carries a socket's bytes both ways, until it or the other side hangs up. From then on, bytes
    /// that nobody takes within a pulse are dropped. It fails if the other side was lost.
    ///
    /// Whoever is at the socket's other end sees no end before the caller closes it.
    pub(super) fn splice(mut self, socket: &UnixStream) -> io::Result<()> {
        widen(socket);
        socket.set_write_timeout(Some(PULSE))?;
        thread::scope(|scope| {
            let forward = || self.outgoing.forward(socket);
            thread::Builder::new().name("line-forward".into()).spawn_scoped(scope, forward)?;
            let _ = self.incoming.deliver(socket, || self.hearing.is_finished());
            socket.shutdown(Shutdown::Read)
        })?;
        self.hang_up()
    }

    /// Waits until the other side has hung up too. It fails if that one was lost.
    pub(super) fn hang_up(self) -> io::Result<()> {
        let Self { outgoing, incoming, sending, hearing } = self;
        drop((outgoing, incoming));
        let _ = sending.join();
        hearing.join().unwrap_or_else(|_| Err(io::Error::other("a thread has panicked")))
    }
}

/// Lets whoever writes to a socket run ahead of its reader, as far as the kernel allows.
pub(super) fn widen(socket: &UnixStream) {
    let _ = set_socket_send_buffer_size(socket, 8 * SEGMENT_BYTES);
}

fn send(writer: &mut Writer, parcels: &Receiver<Parcel>) -> io::Result<()> {
    loop {
        let parcel = match parcels.recv_timeout(PULSE) {
            Ok(parcel) => parcel,
            Err(RecvTimeoutError::Timeout) => Parcel::new(Signal::Pulse, &[])?,
            Err(RecvTimeoutError::Disconnected) => Parcel::new(Signal::End, &[])?,
        };
        writer.send(&parcel.frame)?;
        if parcel.is_last {
            return Ok(());
        }
    }
}

/// It never waits for anything but the connection.
fn hear(
    reader: &mut Reader,
    arrivals: &Sender<Vec<u8>>,
    grants: &Sender<()>,
    spares: &Receiver<Vec<u8>>,
) -> io::Result<()> {
    let name_silence = |error: io::Error| match error.kind() {
        ErrorKind::WouldBlock => io::Error::other(format!("nothing came for {SILENCE:?}")),
        _ => error,
    };
    let mut payload = Vec::new();
    loop {
        let mut bounded = reader.take((HEADER_BYTES + SEGMENT_BYTES) as u64);
        match frame::decode(&mut bounded, &mut payload).map_err(name_silence)? {
            Signal::Bytes => {
                let segment = mem::replace(&mut payload, spares.try_recv().unwrap_or_default());
                if let Err(TrySendError::Full(_)) = arrivals.try_send(segment) {
                    return Err(io::Error::other("it sent more than there was room for"));
                }
            }
            Signal::Room => (0..ROOM).for_each(|_| _ = grants.try_send(())),
            Signal::Pulse => {}
            Signal::End => return Ok(()),
        }
    }
}

fn ended() -> io::Error {
    ErrorKind::BrokenPipe.into()
}

pub(super) struct Outgoing {
    parcels: Sender<Parcel>,
    /// Holds one for each segment that may be sent.
    room: Receiver<()>,
}

impl Outgoing {
    /// Sends at most a segment, unless whoever it is `from` hangs up while there is no room.
    pub(super) fn send(&self, bytes: &[u8], from: impl AsFd) -> io::Result<()> {
        while let Err(why) = self.room.recv_timeout(PULSE) {
            // A program that is killed must end its kernel, behind which its bytes may be waiting.
            if why.is_disconnected() || is_now(&from, PollFlags::RDHUP) {
                return Err(ended());
            }
        }
        self.parcels.send(Parcel::new(Signal::Bytes, bytes)?).map_err(|_| ended())
    }

    /// Sends what a socket gives until it ends. Gives whether all of that could be sent.
    pub(super) fn pour(&self, mut socket: &UnixStream, from: impl AsFd) -> bool {
        let mut bytes = vec![0; SEGMENT_BYTES];
        while let Ok(len @ 1..) = socket.read(&mut bytes) {
            if self.send(&bytes[..len], &from).is_err() {
                return false;
            }
        }
        true
    }

    fn forward(&self, socket: &UnixStream) {
        self.pour(socket, socket);
        let _ = Parcel::new(Signal::End, &[]).map(|end| self.parcels.send(end));
    }
}

pub(super) struct Incoming {
    segments: Receiver<Vec<u8>>,
    /// Their memory is used again, as the faults of fresh memory would slow the decrypting thread.
    emptied: Sender<Vec<u8>>,
    parcels: Sender<Parcel>,
    segment: Cursor<Vec<u8>>,
    taken: usize,
}

impl Incoming {
    /// Waits until a segment or the end has come, unless whoever it is `wanted_by` hangs up.
    pub(super) fn await_segment(&self, wanted_by: impl AsFd) -> io::Result<()> {
        let mut select = Select::new();
        select.recv(&self.segments);
        while select.ready_timeout(PULSE).is_err() {
            if is_now(&wanted_by, PollFlags::RDHUP) {
                return Err(ended());
            }
        }
        Ok(())
    }

    /// What is left of a segment. It is empty only at the end.
    fn unread(&mut self) -> io::Result<&[u8]> {
        while self.segment.fill_buf()?.is_empty()
            && let Ok(next) = self.segments.recv()
        {
            let read = mem::replace(&mut self.segment, Cursor::new(next));
            let _ = self.emptied.try_send(read.into_inner());
            self.taken += 1;
            if self.taken.is_multiple_of(ROOM) {
                let _ = self.parcels.send(Parcel::new(Signal::Room, &[])?);
            }
        }
        self.segment.fill_buf()
    }

    fn deliver(&mut self, mut socket: &UnixStream, has_ended: impl Fn() -> bool) -> io::Result<()> {
        while let bytes @ [_, ..] = self.unread()? {
            match socket.write(bytes) {
                Ok(len) => self.segment.consume(len),
                Err(error) if error.kind() == ErrorKind::WouldBlock && !has_ended() => {}
                Err(error) if error.kind() == ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

impl Read for Incoming {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.unread()?;
        self.segment.read(into)
    }
}
