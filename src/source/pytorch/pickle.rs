//! Python's pickle format, read as data. A call is recorded with its arguments, and never made.
//!
//! Objects refer to each other by number, so cycles and deep nesting cost nothing to build or drop.

use std::collections::HashMap;

/// A checkpoint takes about a dozen for each tensor.
const MAX_OBJECTS: usize = 4_000_000;

pub(super) type Id = usize;

pub(super) enum Object<'a> {
    /// A float, bytes, `None` or the like, which no tensor is described by.
    Other,
    Int(i64),
    Text(&'a str),
    /// A class or a function, by its name without its module.
    Global(&'a str),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// A dictionary or a call's result, with the keys and values that it was given, in turn.
    Mapping {
        call: Option<[Id; 2]>,
        items: Vec<Id>,
    },
    /// Something that is stored outside the pickle.
    Persistent(Id),
}

pub(super) struct Pickle<'a> {
    pub(super) objects: Vec<Object<'a>>,
    pub(super) root: Id,
}

struct Machine<'a, 'b> {
    rest: &'b mut &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<u64, Id>,
}

pub(super) const CUT: &str = "its pickle ends early";
const MALFORMED: &str = "its pickle is malformed";

/// Reads one pickle of protocol 2 to 5, and leaves `rest` after it.
pub(super) fn read<'a>(rest: &mut &'a [u8]) -> Result<Pickle<'a>, String> {
    let mut machine =
        Machine { rest, objects: Vec::new(), stack: Vec::new(), marks: Vec::new(), memo: HashMap::new() };
    loop {
        match machine.take(1)?[0] {
            b'.' => return Ok(Pickle { root: machine.pop()?, objects: machine.objects }),
            code => machine.step(code)?,
        }
        if [machine.objects.len(), machine.stack.len(), machine.marks.len(), machine.memo.len()]
            .iter()
            .any(|&count| count > MAX_OBJECTS)
        {
            return Err(format!("its pickle has more than the limit of {MAX_OBJECTS} objects"));
        }
    }
}

impl<'a> Machine<'a, '_> {
    fn take(&mut self, count: u64) -> Result<&'a [u8], String> {
        usize::try_from(count).ok().and_then(|count| self.rest.split_off(..count)).ok_or_else(|| CUT.into())
    }

    fn number(&mut self, bytes: u64) -> Result<u64, String> {
        Ok(self.take(bytes)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    /// Bytes that follow their length, which itself takes `width` bytes.
    fn counted(&mut self, width: u64) -> Result<&'a [u8], String> {
        let count = self.number(width)?;
        self.take(count)
    }

    fn line(&mut self) -> Result<&'a [u8], String> {
        let length = self.rest.iter().position(|&byte| byte == b'\n').ok_or(CUT)?;
        Ok(&self.take(length as u64 + 1)?[..length])
    }

    fn pop(&mut self) -> Result<Id, String> {
        self.stack.pop().ok_or_else(|| MALFORMED.into())
    }

    fn top(&self) -> Result<Id, String> {
        self.stack.last().copied().ok_or_else(|| MALFORMED.into())
    }

    /// The last `count` of the stack or, without one, those since the last mark.
    fn several(&mut self, count: Option<usize>) -> Result<Vec<Id>, String> {
        let start = count.map_or_else(|| self.marks.pop(), |count| self.stack.len().checked_sub(count));
        Ok(self.stack.split_off(start.filter(|&start| start <= self.stack.len()).ok_or(MALFORMED)?))
    }

    /// The codes are those of Python's `pickletools`.
    fn step(&mut self, code: u8) -> Result<(), String> {
        let text = |bytes| str::from_utf8(bytes).map_or(Object::Other, Object::Text);
        let object = match code {
            b'N' => Object::Other,
            0x88 | 0x89 => Object::Int((code == 0x88).into()),
            b'K' => Object::Int(self.number(1)? as i64),
            b'M' => Object::Int(self.number(2)? as i64),
            b'J' => Object::Int((self.number(4)? as u32 as i32).into()),
            0x8a | 0x8b => match self.counted(if code == 0x8a { 1 } else { 4 })? {
                bytes @ ([] | [.., ..0x80]) if bytes.len() <= 8 => {
                    Object::Int(bytes.iter().rfold(0, |number, &byte| number << 8 | i64::from(byte)))
                }
                _ => Object::Other,
            },
            b'G' => self.take(8).map(|_| Object::Other)?,
            b'I' | b'L' | b'F' => self.line().map(|_| Object::Other)?,
            b'U' | 0x8c => text(self.counted(1)?),
            b'T' | b'X' => text(self.counted(4)?),
            0x8d => text(self.counted(8)?),
            b'C' => self.counted(1).map(|_| Object::Other)?,
            b'B' => self.counted(4).map(|_| Object::Other)?,
            0x8e | 0x96 => self.counted(8).map(|_| Object::Other)?,
            b')' | b']' | 0x8f => Object::Sequence(Vec::new()),
            b't' | b'l' | 0x91 => Object::Sequence(self.several(None)?),
            0x85..=0x87 => Object::Sequence(self.several(Some(usize::from(code - 0x84)))?),
            b'}' => Object::Mapping { call: None, items: Vec::new() },
            b'd' => Object::Mapping { call: None, items: self.several(None)? },
            b'c' => self
                .line()
                .and_then(|_| self.line())
                .map(|name| str::from_utf8(name).map_or(Object::Other, Object::Global))?,
            0x93 => {
                let name = self.several(Some(2))?[1];
                if let Object::Text(name) = self.objects[name] { Object::Global(name) } else { Object::Other }
            }
            b'R' | 0x81 | 0x92 => {
                let call = self.several(Some(if code == 0x92 { 3 } else { 2 }))?;
                Object::Mapping { call: Some([call[0], call[1]]), items: Vec::new() }
            }
            b'o' => self.several(None).map(|_| Object::Other)?,
            b'Q' => Object::Persistent(self.pop()?),
            _ => return self.rearrange(code),
        };
        self.stack.push(self.objects.len());
        self.objects.push(object);
        Ok(())
    }

    /// The codes that make no object.
    fn rearrange(&mut self, code: u8) -> Result<(), String> {
        match code {
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            b'(' => self.marks.push(self.stack.len()),
            b'0' | b'b' => _ = self.pop()?,
            b'1' => drop(self.several(None)?),
            b'2' => self.stack.push(self.top()?),
            b'q' | b'r' | 0x94 => {
                let key = if code == 0x94 {
                    self.memo.len() as u64
                } else {
                    self.number(if code == b'q' { 1 } else { 4 })?
                };
                self.memo.insert(key, self.top()?);
            }
            b'h' | b'j' => {
                let key = self.number(if code == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key).ok_or(MALFORMED)?);
            }
            b'a' | b'e' | 0x90 | b's' | b'u' => {
                let added = self.several(
                    [(b'a', 1), (b's', 2)].into_iter().find(|&(own, _)| own == code).map(|(_, count)| count),
                )?;
                let target = self.top()?;
                if let (Object::Sequence(items), b'a' | b'e' | 0x90)
                | (Object::Mapping { items, .. }, b's' | b'u') = (&mut self.objects[target], code)
                {
                    items.extend(added);
                }
            }
            _ => return Err(format!("its pickle has the unknown code {code:#04x}")),
        }
        Ok(())
    }
}
