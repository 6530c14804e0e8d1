//! Fetches the rows of a table that some ids name. The rest of the table is never read, and the host only copies
//! bytes, which the stage's first kernel turns into floats.

use std::collections::BTreeMap;

use crate::Error;
use crate::artifact::Artifact;
use crate::format::{Stage, Table};

/// Each id's row, end to end. `room` is the bytes that the plan has for them.
pub(crate) fn rows(
    artifact: &Artifact,
    stage: &Stage,
    table: &Table,
    ids: &[f32],
    room: u64,
) -> Result<Vec<u8>, Error> {
    let misfit = || Error::damaged(&stage.pack, "has a table that does not fit its stage");
    if table.row_bytes.checked_mul(ids.len() as u64) != Some(room) || table.shard_rows == 0 {
        return Err(misfit());
    }
    let mut places_by_shard: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
    for (place, &id) in ids.iter().enumerate() {
        places_by_shard.entry(id as u64 / table.shard_rows).or_default().push(place);
    }

    let row_bytes = table.row_bytes as usize;
    let mut rows = vec![0; room as usize];
    for (number, places) in places_by_shard {
        let shard = table.shards.get(number as usize).ok_or_else(misfit)?;
        let bytes = artifact.shard(stage, shard)?;
        for place in places {
            let row = (ids[place] as u64 % table.shard_rows) as usize;
            let row = bytes.chunks_exact(row_bytes.max(1)).nth(row).ok_or_else(misfit)?;
            rows[place * row_bytes..][..row_bytes].copy_from_slice(&row[..row_bytes]);
        }
    }
    Ok(rows)
}
