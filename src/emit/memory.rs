//! The memory plan: allocations that are never alive together share bytes.
//!
//! WebGPU forbids a dispatch to read and write one buffer, even at different offsets, so a single
//! arena will not do. Allocations are placed largest first, each at the lowest free offset of the
//! first buffer that holds nothing which a dispatch uses beside it. A buffer is as large as its
//! first tenant.

use diffc_runtime::internal::ALIGNMENT;

use crate::kernels::{Access, Binding, Memory};

pub(super) struct Allocation {
    pub(super) bytes: u64,
    /// Alive from before the first dispatch until after the last.
    pub(super) host_writes: bool,
    /// Alive until after the last dispatch.
    pub(super) host_reads: bool,
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Place {
    pub(super) buffer: usize,
    pub(super) offset: u64,
}

pub(super) struct Placement {
    /// Each buffer's size.
    pub(super) buffers: Vec<u64>,
    /// Each allocation's place.
    pub(super) places: Vec<Place>,
}

/// `dispatches` gives each one's bindings, in order. Those from `first_step` on run repeatedly.
pub(super) fn place(allocations: &[Allocation], dispatches: &[&[Binding]], first_step: usize) -> Placement {
    let overlapping = overlapping(&lifetimes(allocations, dispatches, first_step));
    let apart = kept_apart(allocations.len(), dispatches);
    let mut by_size: Vec<usize> = (0..allocations.len()).collect();
    by_size.sort_by_key(|&index| std::cmp::Reverse(allocations[index].bytes));

    let mut buffers: Vec<u64> = Vec::new();
    let mut places: Vec<Option<Place>> = vec![None; allocations.len()];
    for index in by_size {
        let bytes = allocations[index].bytes;
        let barred: Vec<usize> =
            apart[index].iter().filter_map(|&other| Some(places[other]?.buffer)).collect();
        let mut taken: Vec<(usize, u64, u64)> = overlapping[index]
            .iter()
            .filter_map(|&other| {
                places[other]
                    .map(|place| (place.buffer, place.offset, place.offset + allocations[other].bytes))
            })
            .collect();
        taken.sort_unstable();

        let fit = |buffer: usize| {
            let mut offset = 0;
            let tenants = taken[taken.partition_point(|range| range.0 < buffer)..]
                .iter()
                .take_while(|range| range.0 == buffer);
            for &(_, start, end) in tenants {
                if offset + bytes <= start {
                    break;
                }
                offset = offset.max(end.next_multiple_of(ALIGNMENT));
            }
            (offset + bytes <= buffers[buffer]).then_some(Place { buffer, offset })
        };
        let found = (0..buffers.len()).filter(|buffer| !barred.contains(buffer)).find_map(fit);
        places[index] = found.or_else(|| {
            buffers.push(bytes);
            Some(Place { buffer: buffers.len() - 1, offset: 0 })
        });
    }
    Placement { buffers, places: places.into_iter().flatten().collect() }
}

fn activations(bindings: &[Binding]) -> impl Iterator<Item = (usize, Access)> {
    bindings.iter().filter_map(|binding| match binding.memory {
        Memory::Activation(index) => Some((index, binding.access)),
        Memory::Weight(_) => None,
    })
}

/// The first and last dispatch during which each allocation must keep its contents.
fn lifetimes(
    allocations: &[Allocation],
    dispatches: &[&[Binding]],
    first_step: usize,
) -> Vec<(usize, usize)> {
    let end = dispatches.len();
    let mut lifetimes = vec![(end, 0); allocations.len()];
    for (time, bindings) in dispatches.iter().enumerate() {
        for (index, _) in activations(bindings) {
            lifetimes[index] = (lifetimes[index].0.min(time), time);
        }
    }
    for (allocation, (first, last)) in allocations.iter().zip(&mut lifetimes) {
        // What the setup leaves for the step is read again by every later step.
        let is_reread = *first < first_step && *last >= first_step;
        if allocation.host_writes {
            *first = 0;
        }
        if allocation.host_writes || allocation.host_reads || is_reread {
            *last = end;
        }
    }
    lifetimes
}

/// For each allocation, the others that are alive at some time with it.
fn overlapping(lifetimes: &[(usize, usize)]) -> Vec<Vec<usize>> {
    let mut by_birth: Vec<usize> = (0..lifetimes.len()).collect();
    by_birth.sort_by_key(|&index| lifetimes[index].0);
    let mut overlapping = vec![Vec::new(); lifetimes.len()];
    let mut alive: Vec<usize> = Vec::new();
    for index in by_birth {
        alive.retain(|&other| lifetimes[other].1 >= lifetimes[index].0);
        for &other in &alive {
            overlapping[other].push(index);
        }
        overlapping[index].extend(&alive);
        alive.push(index);
    }
    overlapping
}

/// For each allocation, those that a dispatch binds beside it while writing one of the two.
fn kept_apart(count: usize, dispatches: &[&[Binding]]) -> Vec<Vec<usize>> {
    let mut apart = vec![Vec::new(); count];
    for bindings in dispatches {
        for (index, access) in activations(bindings) {
            let others =
                activations(bindings).filter(|&(_, other)| [access, other].contains(&Access::ReadWrite));
            apart[index].extend(others.map(|(other, _)| other));
        }
    }
    apart
}
