//! A worker's process: it decodes one program's requests, and calls its context.

mod printed;
mod summons;
mod suspension;
mod wire;

use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::{mem, thread};

use anyhow::anyhow;
use dragon_context::{Context, requests};
use dragon_gpu::layout;
use dragon_pager::Channel;
use dragon_protocol::{
    Answer, Code, Error, Query, Reply, Request, Result, VERSION, Welcome, limits,
};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Signal, getpid, kill_process};
use serde::{Deserialize, Serialize};

use self::printed::Printed;
use self::summons::Summons;
use self::wire::Wire;
use super::EngineConfig;
use super::gpu_choice::{self, Part};
use crate::process::await_hang_up;
use crate::sandbox::{self, Sandbox};

/// A daemon that served one program ends right after it, and should not have to wait for a worker
/// that is deep in the driver.
const SPARE_AFTER: Timespec = Timespec { tv_sec: 0, tv_nsec: 100_000_000 };

/// Comes with a program's connection, and a line to the daemon.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(super) enum Assignment {
    /// It will say hello.
    New,
    /// It was suspended, and its state will come over the line.
    Resumed,
    /// The same, for a program of another VM, which must not change this one's twins.
    Adopted,
}

pub(crate) fn run(pager: Channel) -> anyhow::Result<()> {
    // The daemon may end before a program comes.
    let Ok((setup, mut keeper)) = pager.receive() else { return Ok(()) };
    let (part, config): (Part, EngineConfig) = setup;
    let sandbox = Sandbox::for_worker(&config, &part.gpu).and_then(|sandbox| {
        if part.no_vmm {
            dragon_gpu::corral_addresses()?;
        }
        Ok(sandbox)
    });
    let open = || {
        let gpu = gpu_choice::open(&part)?;
        if config.sandbox { sandbox::warm_up(&*gpu).map(|()| gpu) } else { Ok(gpu) }
    };
    let opened = sandbox.as_ref().ok().and_then(|_| open_while_spare(open, &pager));
    let Ok((assignment, descriptors)) = pager.receive() else { return Ok(()) };
    let [connection, line] =
        <[_; 2]>::try_from(descriptors).map_err(|_| anyhow!("no connection was passed"))?;
    let (connection, line) = (UnixStream::from(connection), Channel::from(line));
    keeper.retain(|_| Assignment::Adopted != assignment);
    connection.set_nonblocking(false)?;
    let watched = connection.try_clone()?;
    thread::spawn(move || {
        await_hang_up(watched);
        die();
    });

    let mut wire = Wire::new(connection);
    let context = sandbox.and_then(|sandbox| {
        let gpu = opened.map_or_else(open, Ok);
        let context = gpu.and_then(|gpu| Context::new(gpu, pager, keeper.pop().map(Into::into)));
        sandbox.seal().and(context)
    });
    if assignment != Assignment::New {
        match Worker::resume(context, wire, &line) {
            Ok(worker) => worker.serve(&Summons::listen(line)?),
            // The program must hear nothing, as it may be resumed elsewhere.
            Err(error) => drop(line.send(&Err::<(), _>(error), &[])),
        }
        return Ok(());
    }
    match wire.receive().and_then(agree_on_version).and_then(|version| Ok((version, context?))) {
        Ok((version, context)) => {
            Worker::new(context, wire)?.welcome(version).serve(&Summons::listen(line)?)
        }
        Err(error) => wire.send(&Err(error), &[]),
    }
    Ok(())
}

/// Opens the GPU if no program has come yet. What fails now may work by the time that one does.
fn open_while_spare<T>(open: impl FnOnce() -> Result<T>, daemon: &Channel) -> Option<T> {
    let is_spare = poll(&mut [PollFd::new(daemon, PollFlags::IN)], Some(&SPARE_AFTER)) == Ok(0);
    is_spare.then(open)?.ok()
}

/// Only the death of this process stops its kernels, and an orderly exit would wait for them.
fn die() {
    let _ = kill_process(getpid(), Signal::KILL);
}

fn agree_on_version(request: Request) -> Result<u32> {
    match request {
        Request::Query(Query::Hello { version: version @ 1.. }) => Ok(version.min(VERSION)),
        _ => Err(Code::Protocol.because("a connection starts with a hello, of version 1 or later")),
    }
}

struct Worker {
    context: Context,
    wire: Wire,
    printed: Printed,
    /// The first command that failed since the program last waited.
    deferred: Option<Error>,
    /// For replies' payloads. Fresh memory for each would take longer than the copy does.
    outgoing: Vec<u8>,
}

impl Worker {
    fn new(context: Context, wire: Wire) -> Result<Self> {
        let printed = Printed::capture()?;
        Ok(Self { context, wire, printed, deferred: None, outgoing: Vec::new() })
    }

    fn welcome(mut self, version: u32) -> Self {
        let address_ranges = vec![layout::ARENA, layout::MAPPINGS];
        let welcome = Welcome { version, gpu: self.context.properties(), address_ranges };
        self.wire.send(&Ok(Answer::Welcome(welcome)), &[]);
        self
    }

    fn serve(mut self, summons: &Summons) {
        while self.await_request(summons) {
            if let Some((daemon, force)) = summons.take() {
                // It returns only if the daemon has given up, and has the reason.
                let _ = self.be_saved(&daemon, force);
                continue;
            }
            match self.wire.receive() {
                Ok(Request::Command(command)) => {
                    let done = requests::carry_out(&mut self.context, command, &self.wire.payload);
                    self.deferred = self.deferred.take().or(done.err());
                }
                Ok(Request::Query(Query::OpenRings)) => self.wire.open_rings(),
                Ok(Request::Query(Query::Expose { len })) => self.expose(len),
                Ok(Request::Query(query)) => self.reply_to(query),
                Err(error) => {
                    self.wire.send(&Err(error), &[]);
                    break;
                }
            }
        }
        die();
    }

    /// Watches running work until the program or the daemon speaks. Gives false if a kernel hangs.
    fn await_request(&mut self, summons: &Summons) -> bool {
        if self.context.needs_watching() {
            let _ = self.context.is_idle();
        }
        let mut is_ready = self.wire.is_ready_within(self.context.check_interval());
        while !is_ready && self.context.is_idle() == Ok(false) {
            is_ready = self.wire.is_ready_within(self.context.check_interval());
        }
        if self.context.is_hung()
            && let Err(error) = self.context.is_idle()
        {
            log::warn!("ending a worker whose kernel does not exit: {:?}", error.message);
            // The program finds this in place of its next reply.
            self.reply(Err(error), &[], false);
            return false;
        }
        while !is_ready && !summons.is_waiting() {
            is_ready = self.wire.is_ready_before(summons.as_fd());
        }
        true
    }

    fn expose(&mut self, len: u64) {
        if !self.wire.has_rings() {
            let why = "only a connection that has rings can share memory";
            return self.wire.send(&Err(Code::NotSupported.because(why)), &[]);
        }
        match self.context.expose(len) {
            Ok((start, memory)) => self.wire.send_with(Answer::Address(start), memory.as_fd()),
            Err(error) => self.reply(Err(error), &[], false),
        }
    }

    fn reply_to(&mut self, query: Query) {
        let mut payload = mem::take(&mut self.outgoing);
        let waits = query.waits();
        let mut reply =
            requests::answer(&mut self.context, query, &self.wire.payload, &mut payload);
        if waits
            && reply.is_ok()
            && let Some(mut error) = self.deferred.take()
        {
            // Only a query's own `File` error means that a mapping is still there.
            if error.code == Code::File {
                error.code = Code::System;
            }
            reply = Err(error);
        }
        self.reply(reply, &payload, waits);
        payload.clear();
        self.outgoing = payload;
    }

    fn reply(&mut self, reply: Reply, payload: &[u8], waits: bool) {
        if waits || reply.as_ref().is_err_and(|error| error.code.is_sticky()) {
            self.send_printed();
        }
        if self.context.is_hung() {
            // This reply is the last, and the program may read its files as soon as it has it.
            let _ = self.context.unmap_all();
        }
        self.wire.send(&reply, if reply.is_ok() { payload } else { &[] });
    }

    fn send_printed(&mut self) {
        for (output, text) in self.printed.take() {
            for part in text.chunks(limits::COPY_BYTES) {
                self.wire.send(&Ok(Answer::Printed(output)), part);
            }
        }
    }
}
