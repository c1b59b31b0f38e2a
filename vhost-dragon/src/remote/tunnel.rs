//! A tunnel's process. It alone reads the network, and it can only ask its daemon for more.
//!
//! It gets a [`TunnelConfig`], and replies with a `Result<()>`. Then it gets a channel for each
//! connection, and on that a [`Job`]. It ends when its daemon does.

use std::fs::File;
use std::io;
use std::net::TcpStream;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use dragon_admin::{Address, GatewayDir, Name};
use dragon_pager::Channel;
use dragon_protocol::{Code, Error, Result, frame};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::call::{Call, VERSION, Wish, receive};
use super::line::{Line, widen};
use super::tls::{Credentials, Session, host_named};
use super::{PATIENCE, files, opening};
use crate::process::{Process, Role};
use crate::reception::{self, encode};
use crate::sandbox;

#[derive(Serialize, Deserialize)]
pub(crate) struct TunnelConfig {
    /// Where it opens files for a peer.
    pub(crate) dirs: Vec<GatewayDir>,
    pub(crate) sandbox: bool,
}

/// It comes after the [`Credentials`], and with a TCP connection.
#[derive(Serialize, Deserialize)]
pub(super) enum Job {
    /// Also comes with the socket to carry, which is a program's if it has a `number`. The tunnel
    /// sends [`News`]. For [`Wish::Adopt`], see [`opening::bring`].
    Dial { address: Address, call: Call, number: Option<u64>, patience: Duration },
    /// The tunnel sends a `Result<Wish>`, with the socket that it carries and an offer's file.
    Answer { vm: Name, peer: String },
}

#[derive(Serialize, Deserialize)]
pub(super) enum News {
    /// The program has this number on the other host.
    Introduced(u64),
    /// An error means that the other host was lost, or never reached.
    Ended(Result<()>),
}

/// The daemon's hold on a tunnel. One that has died is replaced for the next job.
pub(super) struct Tunnel {
    config: TunnelConfig,
    // In this order, dropping it closes the channel before it waits for the process.
    running: Mutex<(Channel, Process)>,
}

impl Tunnel {
    pub(super) fn start(config: TunnelConfig) -> Result<Self> {
        Ok(Self { running: Mutex::new(spawn(&config)?), config })
    }

    /// Gives a channel that ends when the job does.
    pub(super) fn take_on(
        &self,
        ours: &Credentials,
        job: &Job,
        with: &[BorrowedFd<'_>],
    ) -> Result<Channel> {
        let (channel, theirs) = Channel::pair()?;
        channel.send(&(ours, job), with)?;
        let mut running = self.running.lock();
        if running.0.send(&(), &[theirs.as_fd()]).is_err() {
            log::error!("a tunnel has died, and its connections with it");
            let _ = running.1.child.kill();
            *running = spawn(&self.config)?;
            running.0.send(&(), &[theirs.as_fd()])?;
        }
        Ok(channel)
    }
}

fn spawn(config: &TunnelConfig) -> Result<(Channel, Process)> {
    let (process, jobs) = Process::spawn(Role::Tunnel.command())?;
    let running = (jobs, process);
    running.0.send(config, &[])?;
    running.0.receive::<Result<()>>()?.0.map(|()| running)
}

pub(crate) fn run(daemon: &Channel) -> anyhow::Result<()> {
    let (config, _) = daemon.receive::<TunnelConfig>()?;
    let confined = sandbox::confine_tunnel(&config);
    daemon.send(&confined, &[])?;
    let dirs: &[_] = config.dirs.leak();
    while confined.is_ok()
        && let Ok(((), channels)) = daemon.receive()
    {
        for channel in channels.into_iter().map(Channel::from) {
            // If there can be no thread, the daemon sees its channel close.
            let _ = thread::Builder::new().name("job".into()).spawn(move || work(&channel, dirs));
        }
    }
    Ok(())
}

fn work(daemon: &Channel, dirs: &[GatewayDir]) -> Result<()> {
    let ((ours, job), descriptors) = daemon.receive::<(Credentials, Job)>()?;
    let mut descriptors = descriptors.into_iter();
    let mut next = || descriptors.next().ok_or_else(|| io::Error::other("too many files are open"));
    let tcp = TcpStream::from(next()?);
    match job {
        Job::Dial { address, call, number, patience } => {
            let socket = UnixStream::from(next()?);
            let carried = match dial(tcp, &ours, &address, &call, Instant::now() + patience) {
                Ok(line) if matches!(call.wish, Wish::Adopt(_)) => {
                    bring(line, socket, daemon, &address)
                }
                Ok(line) => carry(line, &socket, number, daemon, &address),
                Err(cause) => Err(refuse(&socket, unreachable(&address, cause))),
            };
            daemon.send(&News::Ended(carried), &[])
        }
        Job::Answer { vm, peer } => {
            let (call, line) = match answer(tcp, &ours, &peer) {
                Ok(both) => both,
                Err(cause) => return daemon.send(&Err::<Wish, Error>(cause.into()), &[]),
            };
            let (socket, served) = UnixStream::pair()?;
            widen(&served);
            let granted = grant(&call, &vm, dirs).map_err(|refusal| refuse(&served, refusal));
            let file = granted.iter().flatten().map(AsFd::as_fd);
            let with = Vec::from_iter([served.as_fd()].into_iter().chain(file));
            daemon.send(&granted.as_ref().map(|_| &call.wish), &with)?;
            drop((granted, OwnedFd::from(served)));
            Ok(line.splice(&socket).inspect_err(|cause| log::warn!("lost {peer}: {cause}"))?)
        }
    }
}

pub(super) fn unreachable(address: &Address, cause: impl ToString) -> Error {
    Code::NoDevice.because(format!("cannot reach {address}: {}", cause.to_string()))
}

/// Only for a socket that is between two frames.
pub(super) fn refuse(socket: &UnixStream, refusal: Error) -> Error {
    reception::send(socket, &encode::<()>(&Err(refusal.clone())));
    refusal
}

fn dial(
    tcp: TcpStream,
    ours: &Credentials,
    address: &Address,
    call: &Call,
    by: Instant,
) -> io::Result<Line> {
    let mut session = Session::dial(tcp, ours, &address.host, by)?;
    let version = receive::<Result<u32>>(&mut session.reader)?.map_err(io::Error::other)?;
    let mut bytes = Vec::new();
    frame::encode(&(version.min(VERSION), call), &[], &mut bytes)?;
    session.writer.send(&bytes)?;
    Line::new(session)
}

fn carry(
    mut line: Line,
    socket: &UnixStream,
    number: Option<u64>,
    daemon: &Channel,
    address: &Address,
) -> Result<()> {
    let lost = |cause| lost(address, cause);
    let introduced = |theirs| _ = daemon.send(&News::Introduced(theirs), &[]);
    match number.map(|number| opening::pass_on(socket, &mut line, number, introduced)) {
        Some(Err(_)) => line.hang_up().map_err(|cause| refuse(socket, lost(cause))),
        _ => line.splice(socket).map_err(lost),
    }
}

fn bring(mut line: Line, state: UnixStream, daemon: &Channel, address: &Address) -> Result<()> {
    let introduced = |theirs| _ = daemon.send(&News::Introduced(theirs), &[]);
    match opening::bring(state, &mut line, daemon, introduced) {
        Ok(connection) => line.splice(&connection).map_err(|cause| lost(address, cause)),
        // The other host then lets go of the files.
        Err(refusal) => line.hang_up().map_err(|cause| lost(address, cause)).and(Err(refusal)),
    }
}

fn lost(address: &Address, cause: io::Error) -> Error {
    Code::Disconnected.because(format!("the connection to {address} was lost: {cause}"))
}

fn answer(tcp: TcpStream, ours: &Credentials, peer: &str) -> io::Result<(Call, Line)> {
    let mut session = Session::answer(tcp, ours, Instant::now() + PATIENCE)?;
    if !session.is_with(&host_named(peer)?) {
        let refusal =
            Code::NoDevice.because("this host's certificate is not that of the VM's peer");
        session.writer.send(&encode::<u32>(&Err(refusal)))?;
        return Err(io::Error::other(format!("its certificate is not for {peer}")));
    }
    session.writer.send(&encode(&Ok(VERSION)))?;
    match receive(&mut session.reader)? {
        (VERSION, call) => Ok((call, Line::new(session)?)),
        (other, _) => Err(io::Error::other(format!("it speaks version {other}, not {VERSION}"))),
    }
}

/// Gives an offer's file.
fn grant(call: &Call, vm: &Name, dirs: &[GatewayDir]) -> Result<Option<File>> {
    if call.vm != *vm {
        let why = format!("the gateway at that port is for the VM {vm}, not {}", call.vm);
        return Err(Code::NoDevice.because(why));
    }
    let Wish::Offer { path, writable, .. } = &call.wish else { return Ok(None) };
    files::open(dirs, path, *writable).map(Some).map_err(|why| Code::File.because(why.to_string()))
}
