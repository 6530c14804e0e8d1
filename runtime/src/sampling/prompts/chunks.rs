//! Deals a prompt's tokens into chunks that each fit a row. Each syntax has its own tool's rule for where to cut.

use super::syntax::Piece;
use crate::format::PromptSyntax;
use crate::tokenizer::Encoder;

/// Ids with their weights.
pub(super) type Chunk = Vec<(u32, f64)>;

/// A1111 ends a full chunk after its last comma, if that is among this many last tokens.
const COMMA_REACH: usize = 20;
/// ComfyUI does not cut a piece that has fewer tokens.
const SHORT_PIECE: usize = 8;

/// The chunks of at most `room` tokens each. There is at least one.
pub(super) fn chunks(
    pieces: &[Piece],
    syntax: PromptSyntax,
    encoder: &Encoder<'_>,
    room: usize,
) -> Vec<Chunk> {
    let mut dealer = Dealer { full: Vec::new(), open: Vec::new(), comma: None, room };
    let comma = encoder.encode(",").first().copied();
    for piece in pieces {
        if syntax == PromptSyntax::A1111 && piece.is_break() {
            dealer.close();
            continue;
        }
        let ids = encoder.encode(&piece.text);
        let mut rest = &ids[..];
        while let Some(&first) = rest.first() {
            // The ids of a textual inversion go together.
            let length = match (syntax, encoder.vectors(first)) {
                (PromptSyntax::Plain, _) => rest.len(),
                (_, Some(vectors)) => vectors.clamp(1, rest.len()),
                (PromptSyntax::A1111, None) => 1,
                (PromptSyntax::Comfy, None) => {
                    rest.iter().take_while(|&&id| encoder.vectors(id).is_none()).count()
                }
            };
            if syntax == PromptSyntax::A1111 {
                dealer.mind_commas(Some(first) == comma);
            }
            let is_whole =
                syntax == PromptSyntax::A1111 || syntax == PromptSyntax::Comfy && length < SHORT_PIECE;
            if is_whole && dealer.open.len() + length > room {
                dealer.close();
            }
            rest[..length].iter().for_each(|&id| dealer.push(id, piece.weight));
            rest = &rest[length..];
        }
    }
    if !dealer.open.is_empty() || dealer.full.is_empty() {
        dealer.close();
    }
    dealer.full
}

struct Dealer {
    full: Vec<Chunk>,
    open: Chunk,
    /// The place of the open chunk's last comma.
    comma: Option<usize>,
    room: usize,
}

impl Dealer {
    fn close(&mut self) {
        self.full.push(std::mem::take(&mut self.open));
        self.comma = None;
    }

    fn push(&mut self, id: u32, weight: f64) {
        if self.open.len() == self.room {
            self.close();
        }
        self.open.push((id, weight));
    }

    /// Comes before each token. If the chunk is full, what follows a late comma moves on to the next.
    fn mind_commas(&mut self, is_comma: bool) {
        if is_comma {
            self.comma = Some(self.open.len());
        } else if self.open.len() == self.room
            && let Some(comma) = self.comma.filter(|comma| self.room - comma <= COMMA_REACH)
        {
            let moved = self.open.split_off(comma + 1);
            self.close();
            self.open = moved;
        }
    }
}
