//! Token records, byte for byte: pack, unpack, loopback, and one rank's FIFO channels.

use moeloom_parallel::{
    Exchange, Fifo, FifoOptions, Transport,
    records::{FieldLayout, RecordLayout, RecordRows, Workers, loopback, pack, unpack},
};
use proptest::{
    collection::vec,
    prelude::{Strategy, any},
    prop_oneof,
};

use crate::support::*;

on_each_device![
    every_stage_of_every_layout,
    random_layouts,
    a_bad_index_is_an_error,
    bad_descriptions_are_refused
];
// Without bulk copies, as on cards before Hopper.
instances!(
    #[ignore = "needs an NVIDIA GPU"]
    cuda_portable,
    cuda(GemmPath::Portable),
    every_stage_of_every_layout,
    random_layouts
);

const GUARD: usize = 48;

/// k, whether there are scales, and each field's element size and count.
pub type Spec<'a> = (usize, bool, &'a [(usize, usize)]);

pub const SPECS: [Spec<'static>; 8] = [
    (0, false, &[(1, 63), (2, 30), (4, 17), (8, 9)]),
    (1, true, &[(2, 7), (4, 15), (8, 31), (16, 255)]),
    (2, false, &[(1, 127)]),
    (3, true, &[(1, 128), (4, 256), (16, 512)]),
    (4, true, &[]),
    (8, true, &[(2, 7167), (1, 0), (16, 1)]),
    (3, false, &[]),
    (0, false, &[]),
];

/// One part's rows inside a buffer of random bytes, with the host's copy of that buffer.
struct Part {
    buffer: Tensor,
    bytes: Vec<u8>,
    first: usize,
    stride: usize,
}

/// Rows at random offsets and strides, and what every byte around them should be.
pub struct Side {
    pub rows: RecordRows,
    parts: Vec<Part>,
}

impl Side {
    pub fn new(
        (top_k, has_scales, fields): Spec<'_>,
        count: usize,
        rng: &mut Rng,
        device: &Device,
    ) -> Result<Self> {
        let words = [(top_k > 0, I32), (has_scales, F32)].into_iter().filter(|word| word.0);
        let shapes = words
            .map(|(_, dtype)| (4, top_k, dtype))
            .chain(fields.iter().map(|&(size, count)| (size, count, U8)));
        let (mut rows, mut parts) = (RecordRows::new(count, device)?, Vec::new());
        for (size, elements, dtype) in shapes {
            let (first, stride) = (GUARD + size * rng.below(16), size * (elements + rng.below(3)));
            let length = (first + count * stride + GUARD).next_multiple_of(8);
            let bytes: Vec<u8> = (0..length / 8).flat_map(|_| rng.bits().to_le_bytes()).collect();
            let buffer = Tensor::from_bytes(&bytes, &[length / dtype.size()], dtype, device)?;
            let [width, step, start] =
                [size * elements, stride, first].map(|bytes| bytes / dtype.size());
            let view = buffer.as_strided(&[count, width], &[step, 1], start)?;
            rows = match dtype {
                I32 => rows.with_slots(&view),
                F32 => rows.with_scales(&view),
                _ => rows.with_field(&view, size),
            }?;
            parts.push(Part { buffer, bytes, first, stride });
        }
        Ok(Self { rows, parts })
    }

    pub fn mapped(&self, map: &[u32]) -> Result<RecordRows> {
        self.rows.clone().with_map(&Tensor::from_slice(map, &[map.len()], self.rows.device())?)
    }

    pub fn record(&self, row: u32) -> Vec<u8> {
        let mut record = vec![0; self.rows.layout().packed_bytes()];
        for (part, place) in self.parts.iter().zip(self.rows.layout().parts()) {
            record[place.clone()].copy_from_slice(
                &part.bytes[part.first + row as usize * part.stride..][..place.len()],
            );
        }
        record
    }

    /// Notes that `row` should now hold `record`.
    pub fn expect(&mut self, row: u32, record: &[u8]) {
        for (part, place) in self.parts.iter_mut().zip(self.rows.layout().parts()) {
            part.bytes[part.first + row as usize * part.stride..][..place.len()]
                .copy_from_slice(&record[place.clone()]);
        }
    }

    #[track_caller]
    pub fn assert_as_expected(&self, what: &str) {
        for (index, Part { buffer, bytes, first, stride }) in self.parts.iter().enumerate() {
            let wrong = buffer
                .to_bytes()
                .unwrap()
                .iter()
                .zip(bytes)
                .position(|(actual, expected)| actual != expected);
            assert_eq!(
                wrong, None,
                "{what}: part {index}, with rows {stride} apart from byte {first}"
            );
        }
    }
}

/// The identity, the reversal or a shuffle of `0..count`, by `kind`.
pub fn permutation(count: usize, kind: usize, rng: &mut Rng) -> Vec<u32> {
    let mut order: Vec<u32> = (0..count as u32).collect();
    match kind % 3 {
        0 => {}
        1 => order.reverse(),
        _ => (1..count).for_each(|index| order.swap(index, rng.below(index + 1))),
    }
    order
}

fn one_rank(device: &Device, workers: Option<Workers>) -> Result<Fifo> {
    Ok(Fifo::group(
        std::slice::from_ref(device),
        FifoOptions { workers, ..FifoOptions::default() },
    )?
    .remove(0))
}

fn send_to_self(fifo: &mut Fifo, send: &RecordRows, receive: &RecordRows) -> Result<Tensor> {
    let send_offsets = &Tensor::from_slice(&[0, send.entries() as u32], &[2], fifo.device())?;
    let receive_offsets = Tensor::empty(&[2], U32, fifo.device())?;
    fifo.exchange(Exchange {
        send,
        send_offsets,
        receive,
        receive_offsets: &receive_offsets,
        tag: 0,
    })
    .map(|()| receive_offsets)
}

fn check_stages(
    spec: Spec<'_>,
    tokens: usize,
    turn: usize,
    workers: Option<Workers>,
    fifo: &mut Fifo,
) -> Result<()> {
    let (device, rng) = (&fifo.device().clone(), &mut Rng(turn as u64));
    let what = format!("{spec:?}, {tokens} tokens, turn {turn}, {workers:?}");
    let (send, mut receive) =
        (Side::new(spec, tokens, rng, device)?, Side::new(spec, tokens + 1, rng, device)?);
    let bytes = send.rows.layout().packed_bytes();
    let staged = Tensor::empty(&[tokens + 2, bytes], U8, device)?;
    let records = &staged.narrow(0, 1, tokens)?;
    pack(&send.rows, records, workers)?;
    let packed = (0..tokens as u32).flat_map(|row| send.record(row));
    let expected: Vec<u8> =
        vec![0xFF; bytes].into_iter().chain(packed).chain(vec![0xFF; bytes]).collect();
    assert_same_bits(
        &format!("pack, {what}"),
        &staged,
        &Tensor::from_slice(&expected, staged.shape(), device)?,
    );

    for (index, stage) in ["unpack", "loopback", "fifo"].into_iter().enumerate() {
        let from = permutation(tokens, if stage == "fifo" { turn } else { 0 }, rng);
        let to = &permutation(tokens + 1, turn + index, rng)[..tokens];
        match stage {
            "unpack" => unpack(records, &receive.mapped(to)?, workers)?,
            "loopback" => loopback(&send.rows, &receive.mapped(to)?, workers)?,
            _ => assert_eq!(
                u32s(&send_to_self(fifo, &send.mapped(&from)?, &receive.mapped(to)?)?),
                [0, tokens as u32]
            ),
        }
        from.iter().zip(to).for_each(|(&from, &to)| receive.expect(to, &send.record(from)));
        receive.assert_as_expected(&format!("{stage}, {what}"));
    }
    send.assert_as_expected(&format!("the source, {what}"));
    Ok(())
}

/// Each group of channels serves many layouts without a reset.
fn every_stage_of_every_layout(device: &Device) -> Result<()> {
    let sized =
        [(1, 1), (2, 3), (3, 4), (4, 2)].map(|(blocks, warps)| Some(Workers { blocks, warps }));
    for (round, workers) in sized.into_iter().chain([None]).enumerate() {
        let mut fifo = one_rank(device, workers)?;
        for (index, spec) in SPECS.into_iter().enumerate() {
            let tokens =
                if (round, index) == (2, 0) { 4096 } else { [4, 37, 0, 101][(round + index) % 4] };
            check_stages(spec, tokens, round + index, workers, &mut fifo)?;
        }
    }
    Ok(())
}

fn random_layouts(device: &Device) -> Result<()> {
    let fields = vec(
        (0..5usize, prop_oneof![0..40usize, 0..700usize])
            .prop_map(|(log, count)| (1 << log, count)),
        0..=8,
    );
    let fifo = std::cell::RefCell::new(one_rank(device, Some(Workers { blocks: 2, warps: 2 }))?);
    for_all(
        32,
        (0..10usize, any::<bool>(), fields, 1..20usize, 0..1000usize),
        |(top_k, scales, fields, tokens, turn)| {
            check_stages(
                (top_k, scales && top_k > 0, &fields),
                tokens,
                turn,
                None,
                &mut fifo.borrow_mut(),
            )
        },
    );
    Ok(())
}

fn a_bad_index_is_an_error(device: &Device) -> Result<()> {
    let rng = &mut Rng(1);
    let (send, receive) =
        (Side::new(SPECS[2], 1, rng, device)?, Side::new(SPECS[2], 1, rng, device)?);
    let finished = |outcome: Result<()>| outcome.and_then(|()| device.synchronize());
    for (from, to) in [(0, 1), (u32::MAX, 0)] {
        let (from, to) = (send.mapped(&[from])?, receive.mapped(&[to])?);
        assert_refused(finished(loopback(&from, &to, None)), "out of range");
        let mut fifo = one_rank(device, Some(Workers { blocks: 1, warps: 1 }))?;
        assert_refused(finished(send_to_self(&mut fifo, &from, &to).map(drop)), "out of range");
        receive.assert_as_expected("after a bad map");
    }
    Ok(())
}

fn bad_descriptions_are_refused(device: &Device) -> Result<()> {
    let field = |element_size, elements| FieldLayout { element_size, elements };
    assert_eq!(
        RecordLayout::new(1, true, &[field(1, 17), field(8, 1)])?.parts(),
        [0..4, 4..8, 16..33, 48..56]
    );
    assert_refused(RecordLayout::new(0, true, &[]), "`scales`");
    assert_refused(RecordLayout::new(1, true, &[field(3, 1)]), "`element_size` is 3");
    assert_refused(RecordLayout::new(1, true, &[field(1, 1); 9]), "the number of fields is 9");
    assert_refused(RecordLayout::new(1, true, &[field(16, usize::MAX)]), "a record's size");

    let (matrix, empty) = (Tensor::zeros(&[4, 4], F32, device)?, || RecordRows::new(4, device));
    assert_refused(empty()?.with_slots(&matrix), "`slots` has dtype f32");
    assert_refused(empty()?.with_field(&matrix.narrow(1, 1, 2)?, 8), "aligned elements of 8 bytes");
    assert_refused(empty()?.with_field(&matrix.transpose(0, 1)?, 4), "dense rows");
    assert_refused(empty()?.with_field(&matrix.narrow(0, 0, 3)?, 4), "`field` has shape [3, 4]");
    let rows = empty()?.with_field(&matrix, 16)?;
    assert_refused(pack(&rows, &Tensor::zeros(&[4, 32], U8, device)?, None), "`records` has shape");
    assert_refused(loopback(&rows, &empty()?, None), "`receive` is RecordLayout");
    assert_refused(loopback(&rows, &rows.first(3)?, None), "room for 4 records");
    assert_refused(loopback(&rows, &rows, None), "overlaps");
    assert_refused(loopback(&rows, &rows, Some(Workers { blocks: 0, warps: 1 })), "`workers`");
    assert_refused(Fifo::group(&[], FifoOptions::default()), "`devices` is empty");
    Ok(())
}
