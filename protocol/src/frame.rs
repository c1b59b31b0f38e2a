//! How messages lie in a byte stream.
//!
//! A frame is two little-endian `u32` lengths, a `postcard` message, and a payload of raw bytes.

use std::io::{self, ErrorKind, Read};

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::limits;

const HEADER_BYTES: usize = 8;
/// A message of up to this size, as every command is, costs no allocation of its own.
const SHORT_MESSAGE: usize = 192;

/// Appends a frame to `out`. On an error, `out` is unchanged.
pub fn encode(message: &impl Serialize, payload: &[u8], out: &mut Vec<u8>) -> io::Result<()> {
    encode_head(message, payload.len(), out).map(|()| out.extend(payload))
}

/// The same without the payload, for a caller that sends it from where it lies.
pub fn encode_head(message: &impl Serialize, payload: usize, out: &mut Vec<u8>) -> io::Result<()> {
    let start = out.len();
    out.reserve(HEADER_BYTES + SHORT_MESSAGE);
    out.extend([0; HEADER_BYTES]);
    let encoded = postcard::to_io(message, &mut *out).map(drop).map_err(invalid);
    let len = out.len() - start - HEADER_BYTES;
    encoded.and(check_lengths(len, payload)).inspect_err(|_| out.truncate(start))?;
    let lengths = [len, payload].map(|len| (len as u32).to_le_bytes());
    out[start..][..HEADER_BYTES].copy_from_slice(lengths.as_flattened());
    Ok(())
}

/// Reads a frame, and leaves its payload in `payload`.
///
/// A malformed or oversized frame is [`ErrorKind::InvalidData`].
pub fn decode<M: DeserializeOwned>(from: &mut impl Read, payload: &mut Vec<u8>) -> io::Result<M> {
    let mut lengths = [[0; 4]; 2];
    from.read_exact(lengths.as_flattened_mut())?;
    let [message_len, payload_len] = lengths.map(|bytes| u32::from_le_bytes(bytes) as usize);
    check_lengths(message_len, payload_len)?;

    let (mut short, mut long) = ([0; SHORT_MESSAGE], Vec::new());
    let message = short.get_mut(..message_len).unwrap_or_else(|| {
        long.resize(message_len, 0);
        &mut long
    });
    from.read_exact(message)?;
    // Grows as bytes arrive, so that a claimed length alone allocates nothing.
    payload.clear();
    if payload_len > 0 && from.take(payload_len as u64).read_to_end(payload)? < payload_len {
        return Err(ErrorKind::UnexpectedEof.into());
    }
    postcard::from_bytes(message).map_err(|error| invalid(format!("malformed message: {error}")))
}

/// The whole length that a frame claims, if `bytes` has enough of its start to tell.
pub fn len_of(bytes: &[u8]) -> Option<usize> {
    let lengths = bytes.get(..HEADER_BYTES)?.as_chunks().0.iter();
    Some(HEADER_BYTES + lengths.map(|&bytes| u32::from_le_bytes(bytes) as usize).sum::<usize>())
}

fn check_lengths(message: usize, payload: usize) -> io::Result<()> {
    let parts =
        [("message", message, limits::MESSAGE_BYTES), ("payload", payload, limits::PAYLOAD_BYTES)];
    match parts.into_iter().find(|(_, len, limit)| len > limit) {
        Some((what, len, limit)) => {
            Err(invalid(format!("a {what} of {len} bytes is over the limit of {limit}")))
        }
        None => Ok(()),
    }
}

fn invalid(why: impl ToString) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, why.to_string())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Code, Command, GpuAddress, Query, Reply, Request, StreamId};

    #[test]
    fn released_messages_keep_their_bytes() {
        let fill = Command::Fill { stream: StreamId(1), to: GpuAddress(300), byte: 7, len: 9 };
        let mut bytes = Vec::new();
        encode(&Request::Command(fill), b"!", &mut bytes).unwrap();
        assert_eq!(bytes, [7, 0, 0, 0, 1, 0, 0, 0, 1, 3, 1, 0xac, 2, 7, 9, b'!']);

        // The last variant of an enum moves if one is added before it.
        let last_error: Reply = Err(Code::LaunchFailed.because("x"));
        assert_eq!(postcard::to_stdvec(&last_error).unwrap(), [1, 16, 1, b'x']);
        assert_eq!(postcard::to_stdvec(&Request::Query(Query::UnmapAll)).unwrap(), [0, 20]);
    }

    #[test]
    fn a_damaged_frame_is_an_error_or_another_message() {
        let request = Request::Query(Query::FindKernel { module: 5.into(), name: "scan".into() });
        let (mut bytes, mut payload) = (Vec::new(), Vec::new());
        encode(&request, b"payload", &mut bytes).unwrap();
        assert_eq!(decode::<Request>(&mut &bytes[..], &mut payload).unwrap(), request);
        for place in 0..bytes.len() {
            let cut = decode::<Request>(&mut &bytes[..place], &mut payload);
            assert_eq!(cut.unwrap_err().kind(), ErrorKind::UnexpectedEof);

            let mut damaged = bytes.clone();
            damaged[place] ^= 0xff;
            let read = decode::<Request>(&mut &damaged[..], &mut payload);
            assert!(!read.is_ok_and(|read| read == request && payload == b"payload"));
        }
    }
}
