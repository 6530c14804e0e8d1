//! Finds the faults in a JPEG that libjpeg stops at, and that the decoder would paint over.
//!
//! The decoder's strict mode is no substitute: it also refuses harmless things, such as stray bytes.

use super::CUT;

const PROGRESSIVE_FRAME: u8 = 0xc2;
const HUFFMAN_TABLES: u8 = 0xc4;
const START: u8 = 0xd8;
const END: u8 = 0xd9;
const SCAN: u8 = 0xda;

/// Why the markers do not lead to the end of the file's first picture, if they do not.
pub(super) fn fault(bytes: &[u8]) -> Option<&'static str> {
    let mut progressive_frame = None;
    // The format was told by the start marker, so that is there.
    let mut position = 2;
    while let Some(&[first, marker]) = bytes.get(position..position + 2) {
        match (first, marker) {
            (0xff, END) => return None,
            (0xff, 0x02..=0xbf | START) => return Some("it has a marker that does not belong in it"),
            (0xff, 0xc0..=0xcf | 0xda..=0xfe) => {}
            // This is coded data, padding, a restart marker or a stray byte.
            _ => {
                position += 1;
                continue;
            }
        }

        // A segment is passed whole, because a thumbnail in it has an end marker of its own.
        let Some(&[high, low]) = bytes.get(position + 2..position + 4) else { break };
        let length = usize::from(u16::from_be_bytes([high, low])).max(2);
        let Some(segment) = bytes.get(position + 4..position + 2 + length) else { break };
        position += 2 + length;

        // After a progressive picture's first scan, the decoder takes any fault for the end.
        match (marker, progressive_frame) {
            (PROGRESSIVE_FRAME, None) => progressive_frame = Some(segment),
            (HUFFMAN_TABLES, Some(_)) if !are_huffman_tables(segment) => {
                return Some("a Huffman table is malformed");
            }
            (SCAN, Some(frame)) if !is_progressive_scan(segment, frame) => {
                return Some("a scan's header is malformed");
            }
            _ => {}
        }
    }
    Some(CUT)
}

/// Each table is its class and number, how many codes it has of 1 to 16 bits, and a byte for each code.
fn are_huffman_tables(mut segment: &[u8]) -> bool {
    while let Some(([class_and_number, counts @ ..], rest)) = segment.split_first_chunk::<17>() {
        let mut codes = 0;
        let mut free_codes = 1;
        for &count in counts {
            codes += usize::from(count);
            free_codes = 2 * free_codes - i32::from(count);
        }
        if class_and_number & !0x13 != 0 || free_codes < 0 || codes > rest.len().min(256) {
            return false;
        }
        segment = &rest[codes..];
    }
    segment.is_empty()
}

/// A scan names components of the frame, a band of their coefficients, and the bits of those that it adds.
fn is_progressive_scan(segment: &[u8], frame: &[u8]) -> bool {
    let &[count, ref components @ .., first, last, bits] = segment else { return false };
    if count == 0 || components.len() != 2 * usize::from(count) {
        return false;
    }
    for &[id, tables] in components.as_chunks().0 {
        let is_in_frame = frame.iter().skip(6).step_by(3).any(|&own| own == id);
        let table = if first == 0 { tables >> 4 } else { tables & 0xf };
        if !is_in_frame || table > 3 {
            return false;
        }
    }
    let is_band = if first == 0 { last == 0 } else { count == 1 && (first..64).contains(&last) };
    let earlier_bit = bits >> 4;
    let bit = bits & 0xf;
    is_band && bit <= 13 && (earlier_bit == 0 || earlier_bit == bit + 1)
}
