//! What a supervisor says to a VM's daemon.
//!
//! A daemon listens in the runtime directory, so that a new supervisor can find it. That one may be
//! of a later release, so this is JSON, and may only grow. Each connection carries one [`Order`].

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::time::Duration;

use dragon_admin::Limits;
use dragon_pager::Channel;
use dragon_protocol::{Code, Result, Ticket};
use rustix::net::SendFlags;
use serde::de::{self, DeserializeOwned};
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value, json};

use crate::engine::{Arrival, Destination, Move};

/// How long a daemon or a pager may take over what needs no disk.
pub(crate) const PATIENCE: Duration = Duration::from_secs(10);
/// Room for every mapping of a program, each with the longest of names.
const MAX_MESSAGE_BYTES: u64 = 128 << 20;

/// The reply to each is a `Result`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Gives a `VmStatus`.
    Status,
    /// Gives a program's `MappingStatus`es.
    Mappings(u64),
    /// Kills a program's worker.
    Kill(u64),
    /// Is answered when a killed program's changes are written back, or lost.
    WriteBack(u64),
    /// Applies all of these, or none.
    Limit(#[serde(deserialize_with = "known_limits")] Limits),
    /// After the reply, the connection leads to the pager of this one of the VM's GPUs.
    Line(usize, Topic),
    /// Ends the daemon, and is answered when all is written back.
    Stop,
    /// Gives for each remote GPU an `Option<Error>`: why it was missing from the last status.
    RemoteTroubles,
    /// Gives the `SuspendedProgram`s.
    Suspended,
    /// Gives a `SuspendedProgram`. It waits that long for the program's kernels.
    Suspend { program: u64, patience: Duration, force: bool },
    /// Gives the program's number and which of the VM's GPUs it is on, here or after the `Move`.
    Resume { program: u64, gpu: Option<usize>, away: Option<Move> },
    /// Puts another GPU in the place of one of the VM's. It is not ready while programs run there.
    Relocate(usize, Destination),
    /// From another daemon, with a channel: resumes one of its programs.
    Adopt(Arrival),
    /// The same: the channel carries whether a pager has this ticket, and its file.
    Surrender(Ticket),
    /// The same: the channel carries a view's connection, and back whether its program is known.
    AdoptView(Ticket),
    /// Moves a running program to this one of the VM's GPUs, which is on another host.
    SendAbroad { program: u64, gpu: usize, patience: Duration },
}

impl Order {
    /// Whether it may wait for a disk or for kernels.
    fn is_slow(&self) -> bool {
        use Order::*;
        matches!(
            self,
            Stop | WriteBack(_) | Suspend { .. } | Resume { .. } | Relocate(..) | SendAbroad { .. }
        )
    }
}

/// From an operator, an unknown limit is a mistake. From a supervisor, it is a later release's.
fn known_limits<'a, D: Deserializer<'a>>(from: D) -> Result<Limits, D::Error> {
    let known = json!(Limits::default());
    let (limits, later): (Map<_, _>, Map<_, _>) =
        Map::deserialize(from)?.into_iter().partition(|(name, _)| known.get(name).is_some());
    for (name, _) in later.iter().filter(|(_, value)| !value.is_null()) {
        log::warn!("the limit {name} is newer than this VM's daemon: detach and attach the VM");
    }
    Limits::deserialize(Value::Object(limits)).map_err(de::Error::custom)
}

/// What a supervisor and a pager settle over a line of their own.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) enum Topic {
    Memory,
    Time,
}

/// The supervisor's way to one daemon.
pub(crate) struct Link(pub(crate) PathBuf);

impl Link {
    pub(crate) fn ask<T: DeserializeOwned>(&self, order: &Order) -> Result<T> {
        self.exchange(order)?
    }

    /// The outer error says that the daemon did not answer.
    pub(crate) fn exchange<T: DeserializeOwned>(&self, order: &Order) -> Result<Result<T>> {
        let patience = (!order.is_slow()).then_some(PATIENCE);
        receive(&self.send(order, patience)?)
    }

    /// A line to one of the VM's pagers. It ends when that pager does, and its memory is free.
    pub(crate) fn open_line(&self, gpu: usize, topic: Topic) -> Result<UnixStream> {
        self.open(&Order::Line(gpu, topic))
    }

    /// For an order that goes on over a channel. The daemon calls [`accept_channel`].
    pub(crate) fn open_channel(&self, order: &Order) -> Result<Channel> {
        let (ours, theirs) = Channel::pair()?;
        Channel::from(OwnedFd::from(self.open(order)?)).send(&(), &[theirs.as_fd()]).map(|()| ours)
    }

    fn open(&self, order: &Order) -> Result<UnixStream> {
        let line = self.send(order, Some(PATIENCE))?;
        // A byte at a time, as what follows the reply is the pager's.
        read_message::<Result<()>>(&mut BufReader::with_capacity(1, &line))??;
        line.set_read_timeout(None)?;
        Ok(line)
    }

    fn send(&self, order: &Order, patience: Option<Duration>) -> Result<UnixStream> {
        let connection = UnixStream::connect(&self.0).map_err(silent)?;
        connection.set_read_timeout(patience)?;
        send(&connection, order).map(|()| connection)
    }
}

/// Answers [`Link::open_channel`].
pub(crate) fn accept_channel(connection: &UnixStream) -> Result<Channel> {
    send(connection, &Result::<()>::Ok(()))?;
    Channel::from(OwnedFd::from(connection.try_clone()?)).receive_one().map(Channel::from)
}

/// Writes a message as one line.
pub(crate) fn send(mut to: &UnixStream, message: &impl Serialize) -> Result<()> {
    let line = serde_json::to_string(message).map_err(io::Error::from)? + "\n";
    to.write_all(line.as_bytes()).map_err(silent)
}

/// Sends a short message unless that would wait, for a peer that may be stopped.
pub(crate) fn try_send(to: &UnixStream, message: &impl Serialize) -> bool {
    // Linux queues so few bytes whole or not at all.
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    serde_json::to_string(message)
        .is_ok_and(|line| rustix::net::send(to, (line + "\n").as_bytes(), flags).is_ok())
}

/// Reads the only message that the other side sends before it has an answer.
pub(crate) fn receive<T: DeserializeOwned>(from: &UnixStream) -> Result<T> {
    read_message(&mut BufReader::new(from))
}

pub(crate) fn read_message<T: DeserializeOwned>(from: &mut impl BufRead) -> Result<T> {
    let mut line = Vec::new();
    if from.take(MAX_MESSAGE_BYTES).read_until(b'\n', &mut line).map_err(silent)? == 0 {
        return Err(silent(io::ErrorKind::UnexpectedEof.into()));
    }
    serde_json::from_slice(&line).map_err(|error| Code::Protocol.because(error.to_string()))
}

fn silent(error: io::Error) -> dragon_protocol::Error {
    let why = match error.kind() {
        io::ErrorKind::WouldBlock => format!("it took over {PATIENCE:?}"),
        _ => error.to_string(),
    };
    Code::Disconnected.because(format!("a process of the VM does not answer: {why}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_supervisor_may_name_a_later_limit() {
        let order = |limits: &Value| serde_json::from_value(json!({ "Limit": limits }));
        let limits = Limits { weight: 7, kernel_time: Some(PATIENCE), ..Limits::default() };
        let mut later = json!(limits);
        later["later"] = json!({ "of": "any shape" });
        assert!(matches!(order(&later), Ok(Order::Limit(known)) if known == limits));
        assert!(Limits::deserialize(&later).is_err());

        let mut malformed = later.clone();
        malformed["weight"] = json!("heavy");
        assert!(order(&malformed).is_err());
    }
}
