//! The header of a GGUF file: its metadata, and where its tensors lie.
//!
//! Nothing is allocated on the word of a count. Values stay in the file until they are asked for.

use std::{collections::HashMap, ops::Range};

use serde_json::Value;

use super::encoding::Encoding;

/// Many times what a vocabulary of a quarter of a million tokens takes.
const MOST_BYTES: usize = 1 << 27;
pub(super) const MOST_ENTRIES: usize = 1 << 16;
const MOST_ITEMS: usize = 1 << 22;
const LONGEST_NAME: usize = 512;
const MOST_DIMENSIONS: usize = 4;
const DEFAULT_ALIGNMENT: u64 = 32;

const STRING: u32 = 8;
const ARRAY: u32 = 9;

type Result<T> = std::result::Result<T, String>;

pub(super) struct Header {
    metadata: HashMap<String, Entry>,
    pub tensors: Vec<(String, TensorInfo)>,
}

/// A metadata value whose bytes are known to be inside the file.
struct Entry {
    kind: u32,
    /// The number of items, if it is an array.
    items: Option<usize>,
    start: usize,
}

pub(super) struct TensorInfo {
    /// Outermost dimension first, the reverse of the file's order.
    pub shape: Vec<usize>,
    pub encoding: Encoding,
    /// Its place in the file.
    pub bytes: Range<usize>,
}

impl Header {
    /// Reads the header of `file`, and checks that every value and tensor lies inside it.
    pub(super) fn parse(file: &[u8]) -> Result<Self> {
        let reader = &mut Reader { file, position: 0 };
        reader.check_signature()?;
        let tensor_count = reader.count("tensors", MOST_ENTRIES)?;
        let mut header = Self { metadata: HashMap::new(), tensors: Vec::new() };
        for _ in 0..reader.count("metadata entries", MOST_ENTRIES)? {
            let key = reader.name()?;
            let entry = reader.entry().map_err(|problem| format!("`{key}`: {problem}"))?;
            if header.metadata.insert(key.clone(), entry).is_some() {
                return Err(format!("the key `{key}` appears twice"));
            }
        }
        for _ in 0..tensor_count {
            let name = reader.name()?;
            let info = reader.tensor().map_err(|problem| format!("tensor `{name}`: {problem}"))?;
            header.tensors.push((name, info));
        }

        let alignment = match header.value(file, "general.alignment") {
            Value::Null => Some(DEFAULT_ALIGNMENT),
            value => value.as_u64().filter(|&bytes| bytes.is_power_of_two() && bytes < 1 << 31),
        };
        let alignment = alignment.ok_or("`general.alignment` is not a 32-bit power of two")?;
        let data_start = reader.position.next_multiple_of(alignment as usize);
        for (name, TensorInfo { bytes, .. }) in &mut header.tensors {
            let [start, end] = [bytes.start, bytes.end].map(|at| at.saturating_add(data_start));
            if end > file.len() {
                return Err(past_the_end(&format!("tensor `{name}`"), file));
            }
            if !start.is_multiple_of(alignment as usize) {
                return Err(format!("tensor `{name}` is not aligned to {alignment} bytes"));
            }
            *bytes = start..end;
        }
        Ok(header)
    }

    /// The single value of `key`, or null. `file` is the one that was parsed.
    ///
    /// An array is only described: expanded, it could take many times its size in the file.
    pub(super) fn value(&self, file: &[u8], key: &str) -> Value {
        match self.metadata.get(key) {
            None => Value::Null,
            Some(Entry { items: Some(items), .. }) => format!("an array of {items}").into(),
            Some(&Entry { kind, start, .. }) => {
                Reader { file, position: start }.value(kind).unwrap_or_default()
            }
        }
    }

    /// Like [`value`](Self::value), with the items of an array.
    pub(super) fn array(&self, file: &[u8], key: &str) -> Value {
        let Some(&Entry { kind, items: Some(items), start }) = self.metadata.get(key) else {
            return self.value(file, key);
        };
        let mut reader = Reader { file, position: start };
        (0..items).map(|_| reader.value(kind).unwrap_or_default()).collect()
    }
}

fn past_the_end(what: &str, file: &[u8]) -> String {
    format!("truncated or damaged: {what} passes the end of its {} bytes", file.len())
}

struct Reader<'a> {
    file: &'a [u8],
    position: usize,
}

impl<'a> Reader<'a> {
    fn take(&mut self, count: usize) -> Result<&'a [u8]> {
        let bytes = self.file[self.position..].get(..count);
        let bytes = bytes.ok_or_else(|| past_the_end("the header", self.file))?;
        self.position += count;
        if self.position > MOST_BYTES {
            return Err(format!("the header is over the limit of {MOST_BYTES} bytes"));
        }
        Ok(bytes)
    }

    fn bytes<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| std::array::from_fn(|index| bytes[index]))
    }

    fn word(&mut self) -> Result<u32> {
        self.bytes().map(u32::from_le_bytes)
    }

    fn size(&mut self) -> Result<usize> {
        self.bytes().map(|bytes| u64::from_le_bytes(bytes).try_into().unwrap_or(usize::MAX))
    }

    /// How many things follow, each of which takes at least a byte.
    fn count(&mut self, things: &str, limit: usize) -> Result<usize> {
        match self.size()? {
            count if count > self.file.len() - self.position => {
                Err(past_the_end(&format!("a count of {count} {things}"), self.file))
            }
            count if count > limit => {
                Err(format!("{count} {things} are over the limit of {limit}"))
            }
            count => Ok(count),
        }
    }

    fn check_signature(&mut self) -> Result<()> {
        if self.file.starts_with(b"version https://git-lfs") {
            return Err("a Git LFS pointer: run `git lfs pull` to get the data".into());
        }
        if &self.bytes()? != b"GGUF" {
            return Err("not a GGUF file, and not a folder that holds config.json".into());
        }
        match self.word()? {
            2 | 3 => Ok(()),
            version if version.swap_bytes() == 3 => Err("big-endian GGUF is not supported".into()),
            version => Err(format!("the GGUF version is {version}, expected 2 or 3")),
        }
    }

    fn string(&mut self, limit: usize) -> Result<&'a [u8]> {
        let length = self.count("bytes in a string", limit)?;
        self.take(length)
    }

    /// A name goes into messages, so it must hold nothing that a terminal would act on.
    fn name(&mut self) -> Result<String> {
        Ok(String::from_utf8_lossy(self.string(LONGEST_NAME)?)
            .replace(char::is_control, "\u{FFFD}"))
    }

    /// Steps over a value.
    fn entry(&mut self) -> Result<Entry> {
        let (kind, items) = match self.word()? {
            ARRAY => (self.word()?, Some(self.count("items", MOST_ITEMS)?)),
            kind => (kind, None),
        };
        let start = self.position;
        for _ in 0..items.unwrap_or(1) {
            if kind == STRING {
                self.string(MOST_BYTES).map(drop)?
            } else {
                self.value(kind).map(drop)?
            }
        }
        Ok(Entry { kind, items, start })
    }

    fn value(&mut self, kind: u32) -> Result<Value> {
        // JSON would turn these into null, which reads as an absent setting.
        let real = |real: f64| if real.is_finite() { real.into() } else { real.to_string().into() };
        Ok(match kind {
            0 => u8::from_le_bytes(self.bytes()?).into(),
            1 => i8::from_le_bytes(self.bytes()?).into(),
            2 => u16::from_le_bytes(self.bytes()?).into(),
            3 => i16::from_le_bytes(self.bytes()?).into(),
            4 => self.word()?.into(),
            5 => i32::from_le_bytes(self.bytes()?).into(),
            6 => real(f32::from_le_bytes(self.bytes()?).into()),
            7 => (self.bytes()? != [0]).into(),
            STRING => String::from_utf8_lossy(self.string(MOST_BYTES)?).into(),
            ARRAY => return Err("arrays of arrays are not supported".into()),
            10 => u64::from_le_bytes(self.bytes()?).into(),
            11 => i64::from_le_bytes(self.bytes()?).into(),
            12 => real(f64::from_le_bytes(self.bytes()?)),
            _ => return Err(format!("{kind} is not a type of value")),
        })
    }

    /// A tensor's description, with its place counted from the start of the data.
    fn tensor(&mut self) -> Result<TensorInfo> {
        let rank = self.word()? as usize;
        if rank > MOST_DIMENSIONS {
            return Err(format!("{rank} dimensions are over the limit of {MOST_DIMENSIONS}"));
        }
        let mut shape = (0..rank).map(|_| self.size()).collect::<Result<Vec<_>>>()?;
        shape.reverse();
        let (encoding, start) = (Encoding::from_id(self.word()?)?, self.size()?);
        let (&width, outer) = shape.split_last().unwrap_or((&1, &[]));
        let row = encoding.row_bytes(width).map_err(|error| error.to_string())?;
        let length = outer.iter().fold(row, |bytes, &extent| bytes.saturating_mul(extent));
        Ok(TensorInfo { shape, encoding, bytes: start..start.saturating_add(length) })
    }
}
