//! Messages and descriptors between two processes of the host.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use dragon_protocol::{Code, Error, Result};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, Shutdown, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Room for the longest message, which lists every mapping.
const MESSAGE_BYTES: usize = 64 << 10;
const DESCRIPTOR_BYTES: usize = rustix::cmsg_space!(ScmRights(2));

/// One end of a socket that keeps messages whole. Each may carry up to two descriptors.
pub struct Channel(OwnedFd);

impl Channel {
    /// Makes both ends.
    pub fn pair() -> Result<(Self, Self)> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
        let (one, other) =
            net::socketpair(family, kind, SocketFlags::CLOEXEC, None).map_err(io::Error::from)?;
        Ok((Self(one), Self(other)))
    }

    /// Sends a message.
    pub fn send(&self, message: &impl Serialize, descriptors: &[BorrowedFd<'_>]) -> Result<()> {
        // The leading byte keeps an empty message apart from the end of the channel.
        let bytes = postcard::to_stdvec(&(0u8, message)).map_err(broken)?;
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
            return Err(broken("too many descriptors"));
        }
        let data = [IoSlice::new(&bytes)];
        retry_on_intr(|| net::sendmsg(&self.0, &data, &mut control, SendFlags::NOSIGNAL))
            .map(drop)
            .map_err(failed)
    }

    /// Waits for a message.
    pub fn receive<M: DeserializeOwned>(&self) -> Result<(M, Vec<OwnedFd>)> {
        let mut bytes = vec![0; MESSAGE_BYTES];
        let mut space = [MaybeUninit::uninit(); DESCRIPTOR_BYTES];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let mut data = [IoSliceMut::new(&mut bytes)];
        let flags = RecvFlags::CMSG_CLOEXEC;
        let received = retry_on_intr(|| net::recvmsg(&self.0, &mut data, &mut control, flags));
        let len = received.map_err(failed)?.bytes;
        if len == 0 {
            return Err(broken("it has ended"));
        }
        let mut descriptors = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(rights) = message {
                descriptors.extend(rights);
            }
        }
        Ok((postcard::from_bytes(&bytes[1..len]).map_err(broken)?, descriptors))
    }

    /// Sends any number of descriptors. It also works over a byte stream that is otherwise silent.
    pub fn send_all(&self, descriptors: impl IntoIterator<Item = impl AsFd>) -> Result<()> {
        descriptors.into_iter().try_for_each(|one| self.send(&true, &[one.as_fd()]))?;
        self.send(&false, &[])
    }

    /// Takes what [`send_all`](Self::send_all) sent, unless that is more than `most`.
    pub fn receive_all(&self, most: usize) -> Result<Vec<OwnedFd>> {
        let mut all = Vec::new();
        while let (true, descriptors) = self.receive()? {
            if all.len() == most {
                return Err(broken("it sends too many descriptors"));
            }
            all.push(crate::client::only(descriptors)?);
        }
        Ok(all)
    }

    /// Waits for a message that has one descriptor.
    pub fn receive_one(&self) -> Result<OwnedFd> {
        crate::client::only(self.receive::<()>()?.1)
    }

    /// Whether a receive would not wait.
    pub fn is_readable(&self) -> bool {
        poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&Timespec::default())) == Ok(1)
    }

    /// Makes a send or a receive fail once it has waited this long.
    pub fn set_patience(&self, patience: Duration) -> Result<()> {
        [Timeout::Send, Timeout::Recv]
            .into_iter()
            .try_for_each(|which| set_socket_timeout(&self.0, which, Some(patience)))
            .map_err(broken)
    }

    /// Ends the channel for both sides, and wakes whoever waits on it.
    pub fn close(&self) {
        let _ = net::shutdown(&self.0, Shutdown::Both);
    }
}

/// One that is only slow must not pass for one that has ended.
fn failed(errno: Errno) -> Error {
    match errno {
        Errno::AGAIN => Code::System.because("a process of the host does not answer in time"),
        other => broken(other),
    }
}

fn broken(why: impl std::fmt::Display) -> Error {
    Code::Disconnected.because(format!("a process of the host does not answer: {why}"))
}

impl From<OwnedFd> for Channel {
    fn from(socket: OwnedFd) -> Self {
        Self(socket)
    }
}

impl From<Channel> for OwnedFd {
    fn from(channel: Channel) -> Self {
        channel.0
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_side_that_has_ended_counts_as_disconnected() {
        let (ours, theirs) = Channel::pair().unwrap();
        ours.set_patience(Duration::from_millis(1)).unwrap();
        assert_eq!(ours.receive::<()>().unwrap_err().code, Code::System);
        let full = std::iter::repeat_with(|| ours.send(&(), &[])).find_map(Result::err);
        assert_eq!(full.unwrap().code, Code::System);
        drop(theirs);
        assert_eq!(ours.receive::<()>().unwrap_err().code, Code::Disconnected);
    }
}
