//! Version 1 opens for ever, and nothing that is damaged or newer does.
#![allow(clippy::unwrap_used, reason = "a failure here is a failed test")]

use std::fmt::Debug;

use dragon_protocol::{
    Advice, ArrayId, ArrayShape, Code, Extent, GpuAddress, MapFlags, Output, Resource, Result,
    Sampling, Texel, Ticket, Tuning,
};
use dragon_saved::{
    ConnectionRecord, ContextRecord, ControlRecord, Layout, MappingKind, PagerRecord, Part, Reader,
    RecordReader, RecordWriter, VERSION, Writer,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Never write this file again. A later version gets a file of its own.
const VERSION_1: &[u8] = include_bytes!("version_1.saved");

type List<R> = Vec<(R, Vec<u8>)>;

#[derive(Debug, PartialEq)]
struct State(List<PagerRecord>, List<ConnectionRecord>, List<ContextRecord>);

/// Each record's payload is as long as its place in its list.
fn list<R>(records: impl IntoIterator<Item = R>) -> List<R> {
    records.into_iter().zip(0..).map(|(record, len)| (record, vec![len; len.into()])).collect()
}

/// Every record of version 1, with a value in each field that no neighbour has.
#[rustfmt::skip]
fn version_1() -> State {
    let at = |offset: u64| GpuAddress((1 << 45) + offset);
    let layout = Layout { start: at(7), file_range: 4103..9000, page_size: 8192 };
    let mapping = |flags, [has_file, starts_as_zeros, may_split]: [bool; 3], advice| PagerRecord::Mapping {
        layout: layout.clone(), name: "dätä".into(), flags, has_file, starts_as_zeros, may_split, advice,
    };
    let pager = [
        PagerRecord::Program { name: "heat".into(), pid: 300, view: Ticket(*b"0123456789abcdef"), addresses: at(0)..at(1 << 40) },
        PagerRecord::Tuning(Tuning::ReadAhead(Advice::Sequential)),
        PagerRecord::Tuning(Tuning::EvictionBytes(1)),
        PagerRecord::Tuning(Tuning::FreeHostBytes(2)),
        PagerRecord::Reserved(layout.clone()),
        mapping(MapFlags::READ | MapFlags::WRITE | MapFlags::DIRECT, [true, false, false], Advice::Normal),
        mapping(MapFlags::READ | MapFlags::VOLATILE, [false, true, false], Advice::Random),
        PagerRecord::Pinned(3..4),
        PagerRecord::Page(5),
    ];
    let connection = [
        ConnectionRecord::Rings,
        ConnectionRecord::Unread,
        ConnectionRecord::Deferred(Code::InvalidHandle.because("no such kernel")),
        ConnectionRecord::Printed(Output::Error),
    ];
    let (texel, array) = (Texel { format: 0x20, channels: 2 }, ArrayId(5 << 48 | 1));
    let sampling = Sampling { address_modes: [0, 1, 2], filter: 3, flags: 4, border: [0.5, 1.5, 2.5, 3.5] };
    let mapping = |kind| ContextRecord::Mapping { bytes: at(1)..at(2), name: "m".into(), kind };
    let texture = |resource| ContextRecord::Texture { handle: 9, resource, sampling };
    let context = [
        ContextRecord::Gpu { architecture: 90, multiprocessors: 132 },
        ContextRecord::Confined(at(3)..at(4)),
        ContextRecord::Limit { number: 2, value: 1 << 33 },
        mapping(MappingKind::File),
        mapping(MappingKind::ReadOnlyFile),
        mapping(MappingKind::Scratch),
        mapping(MappingKind::Spill),
        ContextRecord::HasPinned,
        ContextRecord::SpillChunk(at(5)..at(6)),
        ContextRecord::Spilled(at(7)..at(8)),
        ContextRecord::Allocation(at(9)..at(10)),
        ContextRecord::Bytes(at(11)),
        ContextRecord::Exposed(at(12)..at(13)),
        ContextRecord::Module { id: 14.into(), managed: Some(at(15)) },
        ContextRecord::Kernel { id: 16.into(), name: "k".into(), settings: vec![(8, -1)] },
        ContextRecord::Variable { name: "v".into(), len: 17, held_at: Some(at(18)), stand_in: Some(at(19)) },
        ContextRecord::VariableBytes(20),
        ContextRecord::FunctionTable("t".into()),
        ContextRecord::Stream(21.into()),
        ContextRecord::Clock(22),
        ContextRecord::Event { id: 23.into(), at: Some(-0.25) },
        ContextRecord::Array { id: array, shape: ArrayShape { texel, size: [24, 25, 26], flags: 27 }, is_destroyed: true },
        ContextRecord::Rows { corner: [28, 29, 30], extent: Extent { width: 31, rows: 32, slices: 33 } },
        texture(Resource::Array(array)),
        texture(Resource::Linear { address: at(34), texel, bytes: 35 }),
        texture(Resource::Pitched { address: at(36), texel, size: [37, 38], row_pitch: 39 }),
        ContextRecord::Surface { handle: 40, array },
        ContextRecord::LastHandles { module: 41, kernel: 42, stream: 43, event: 44, array: 45 },
    ];
    State(list(pager), list(connection), list(context))
}

fn write(State(pager, connection, context): &State) -> Vec<u8> {
    fn encode(list: &List<impl Serialize>) -> Vec<u8> {
        let mut bytes = Vec::new();
        let mut records = RecordWriter::new(&mut bytes);
        list.iter().for_each(|(record, payload)| records.put_with(record, payload).unwrap());
        records.end().map(|()| bytes).unwrap()
    }
    let mut bytes = Vec::new();
    let mut writer = Writer::new(&mut bytes).unwrap();
    writer.add(Part::Pager, &encode(pager)[..], u64::MAX).unwrap();
    writer
        .add(Part::Worker, &[encode(connection), encode(context)].concat()[..], u64::MAX)
        .unwrap();
    bytes
}

fn read(bytes: &[u8]) -> Result<State> {
    fn decode<R: DeserializeOwned + Debug>(records: &mut RecordReader<'_>) -> List<R> {
        let mut list = List::new();
        let keep = |record, payload: &[u8]| {
            list.push((record, payload.into()));
            Ok(())
        };
        records.each(keep).map(|()| list).unwrap()
    }
    let (mut reader, mut parts) = (Reader::new(bytes)?, Vec::new());
    for part in [Part::Pager, Part::Worker] {
        reader.take(part, |chunk| {
            parts.extend(chunk);
            Ok(())
        })?;
    }
    let mut parts = &parts[..];
    let records = &mut RecordReader::new(&mut parts);
    Ok(State(decode(records), decode(records), decode(records)))
}

#[test]
fn version_1_opens() {
    assert_eq!(read(VERSION_1), Ok(version_1()));
}

/// No stored state of a test has this record.
#[test]
fn passing_keeps_its_bytes() {
    let mut bytes = Vec::new();
    let mut records = RecordWriter::new(&mut bytes);
    records.put_with(ControlRecord::Passing, b"!").and(records.end()).unwrap();
    assert_eq!(bytes[..11], [2, 0, 0, 0, 1, 0, 0, 0, 1, 4, b'!']);
}

#[test]
fn what_is_written_is_read_across_chunks() {
    let mut state = version_1();
    state.0[1].1 = (0..=250).collect::<Vec<_>>().repeat(9000);
    assert!(read(&write(&state)) == Ok(state));
}

#[test]
fn any_damage_is_named() {
    let version = 8..12;
    for place in 0..VERSION_1.len() {
        let mut changed = VERSION_1.to_vec();
        changed[place] ^= 1;
        let changed = Some(&changed[..]).filter(|_| !version.contains(&place));
        for bytes in changed.into_iter().chain([&VERSION_1[..place]]) {
            let error = read(bytes).unwrap_err();
            assert!(error.message.starts_with("the saved state is damaged"), "{place}: {error}");
        }
    }
}

#[test]
fn a_newer_version_is_named() {
    let newer = [&VERSION_1[..8], &(VERSION + 1).to_le_bytes(), &VERSION_1[12..]].concat();
    let words = format!("is of version {}, and this release reads up to {VERSION}", VERSION + 1);
    assert!(read(&newer).unwrap_err().message.ends_with(&words));
}

#[test]
fn a_part_that_never_ends_is_cut_off() {
    let mut bytes = Vec::new();
    let added = Writer::new(&mut bytes).unwrap().add(Part::Worker, std::io::repeat(1), 3 << 19);
    assert_eq!(added.unwrap_err().code, Code::OutOfMemory);
    assert!(bytes.len() < 3 << 19);
}
