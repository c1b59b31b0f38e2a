//! A worker's end of its program's connection.

use std::collections::VecDeque;
use std::io::{self, BufReader, ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use dragon_protocol::{Answer, Code, Reply, Request, Result, frame, limits};
use dragon_shared::{Pipe, Rings};

/// A payload of up to this size is copied, so that its frame takes one write and a guest one read.
const SHORT_PAYLOAD: usize = 64 << 10;

pub(super) struct Wire {
    reader: BufReader<Inlet>,
    /// For the next worker, if the program is suspended.
    rings: Option<OwnedFd>,
    /// Of the last request.
    pub(super) payload: Vec<u8>,
}

struct Inlet {
    /// What the program's last worker had read and not carried out.
    inherited: VecDeque<u8>,
    pipe: Pipe<UnixStream>,
}

impl Read for Inlet {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.inherited.is_empty() { self.pipe.read(into) } else { self.inherited.read(into) }
    }
}

impl Wire {
    pub(super) fn new(connection: UnixStream) -> Self {
        let pipe = Pipe::new(connection).refusing_descriptors();
        let reader = BufReader::with_capacity(64 << 10, Inlet { inherited: VecDeque::new(), pipe });
        Self { reader, rings: None, payload: Vec::new() }
    }

    pub(super) fn has_rings(&self) -> bool {
        self.rings.is_some()
    }

    /// The socket, and then the rings if there are any.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        [self.reader.get_ref().pipe.socket().as_fd()]
            .into_iter()
            .chain(self.rings.as_ref().map(AsFd::as_fd))
    }

    /// What has been taken from the connection, and is part of no request so far.
    pub(super) fn unread(&self) -> Vec<u8> {
        self.reader.buffer().iter().chain(&self.reader.get_ref().inherited).copied().collect()
    }

    /// Takes what was [`unread`](Self::unread) in the program's last worker.
    pub(super) fn put_back(&mut self, unread: &[u8]) {
        self.reader.get_mut().inherited.extend(unread);
    }

    pub(super) fn inherit_rings(&mut self, descriptor: OwnedFd) -> io::Result<()> {
        self.pipe().move_to(Rings::inherit(descriptor.as_fd())?);
        self.rings = Some(descriptor);
        Ok(())
    }

    fn pipe(&mut self) -> &mut Pipe<UnixStream> {
        &mut self.reader.get_mut().pipe
    }

    fn has_unread(&self) -> bool {
        !self.reader.buffer().is_empty() || !self.reader.get_ref().inherited.is_empty()
    }

    /// Answers the query that moves the connection to shared memory.
    pub(super) fn open_rings(&mut self) {
        if self.has_rings() {
            return self.send(&Err(Code::Protocol.because("the rings are open already")), &[]);
        }
        match Rings::create() {
            Ok((rings, descriptor)) => {
                self.send_with(Answer::Done, descriptor.as_fd());
                self.pipe().move_to(rings);
                self.rings = Some(descriptor);
            }
            Err(error) => self.send(&Err(error.into()), &[]),
        }
    }

    pub(super) fn receive(&mut self) -> Result<Request> {
        self.payload.clear();
        self.payload.shrink_to(2 * limits::COPY_BYTES);
        frame::decode(&mut self.reader, &mut self.payload).map_err(|error| match error.kind() {
            ErrorKind::InvalidData => Code::Protocol.because(error.to_string()),
            _ => Code::Disconnected.because(error.to_string()),
        })
    }

    /// Whether a request starts to arrive in that time.
    pub(super) fn is_ready_within(&mut self, patience: Duration) -> bool {
        self.has_unread() || self.pipe().is_readable_within(patience)
    }

    /// Whether one does before `other` is readable. It may also give false for no reason.
    pub(super) fn is_ready_before(&mut self, other: BorrowedFd<'_>) -> bool {
        self.has_unread() || self.pipe().is_readable_before(other)
    }

    pub(super) fn send_with(&mut self, answer: Answer, descriptor: BorrowedFd<'_>) {
        let mut bytes = Vec::new();
        let _ = frame::encode(&Reply::Ok(answer), &[], &mut bytes)
            .and_then(|()| self.pipe().write_with(&bytes, descriptor));
    }

    /// If the program is gone, the next `receive` says so.
    pub(super) fn send(&mut self, reply: &Reply, payload: &[u8]) {
        let mut bytes = Vec::new();
        if let Err(too_long) = frame::encode_head(reply, payload.len(), &mut bytes) {
            // The program waits for a reply, and may have supplied the name that made it too long.
            let shorter = match reply {
                Ok(_) => Code::InvalidValue.because(too_long.to_string()),
                Err(error) => {
                    error.code.because(error.message.chars().take(1024).collect::<String>())
                }
            };
            return self.send(&Err(shorter), &[]);
        }
        let (first, rest) = payload.split_at(payload.len().min(SHORT_PAYLOAD));
        bytes.extend(first);
        let _ = self.pipe().write_all(&bytes).and_then(|()| self.pipe().write_all(rest));
    }
}
