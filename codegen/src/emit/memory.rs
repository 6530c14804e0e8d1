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

impl Placement {
    /// Whether a dispatch would bind a buffer that it writes a second time. wgpu does not catch
    /// every such case, but browsers do.
    pub(super) fn aliases(&self, bindings: &[Binding]) -> bool {
        let buffers = || activations(bindings).map(|(index, access)| (self.places[index].buffer, access));
        let mut written = buffers().filter(|&(_, access)| access == Access::ReadWrite);
        written.any(|(buffer, _)| buffers().filter(|&(other, _)| other == buffer).count() > 1)
    }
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
        Memory::Weight(_) | Memory::Derived(_) => None,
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn binding(index: usize, access: Access) -> Binding {
        Binding { memory: Memory::Activation(index), offset: 0, bytes: 4, access, is_packed: false }
    }

    fn allocation(bytes: u64) -> Allocation {
        Allocation { bytes, host_writes: false, host_reads: false }
    }

    fn placed(allocations: &[Allocation], dispatches: &[Vec<Binding>], first_step: usize) -> Placement {
        place(allocations, &dispatches.iter().map(Vec::as_slice).collect::<Vec<_>>(), first_step)
    }

    #[test]
    fn a_chain_of_any_length_needs_two_buffers() {
        let allocations: Vec<_> = (0..100).map(|_| allocation(1024)).collect();
        let dispatches: Vec<_> =
            (1..100).map(|i| vec![binding(i - 1, Access::Read), binding(i, Access::ReadWrite)]).collect();
        assert_eq!(placed(&allocations, &dispatches, 0).buffers, [1024, 1024]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        /// Plays the setup and two steps on words that remember who wrote them last.
        #[test]
        fn every_read_finds_what_was_written(
            nodes in prop::collection::vec((1..400u64, prop::collection::vec(any::<usize>(), 0..4)), 1..40),
            first_step in any::<usize>(),
        ) {
            let mut allocations = vec![Allocation { host_writes: true, ..allocation(64) }];
            let mut dispatches = Vec::new();
            for (words, reads) in &nodes {
                let own = allocations.len();
                allocations.push(Allocation { host_reads: own == nodes.len() || words % 7 == 0, ..allocation(words * 4) });
                let reads = reads.iter().map(|read| binding(read % own, Access::Read));
                dispatches.push(reads.chain([binding(own, Access::ReadWrite)]).collect::<Vec<_>>());
            }
            let first_step = first_step % nodes.len();
            let placement = placed(&allocations, &dispatches, first_step);

            let mut memory: Vec<Vec<usize>> = placement.buffers.iter().map(|&bytes| vec![usize::MAX; bytes as usize / 4]).collect();
            let range = |index: usize| {
                let Place { buffer, offset } = placement.places[index];
                assert_eq!(offset % ALIGNMENT, 0);
                (buffer, offset as usize / 4..(offset + allocations[index].bytes) as usize / 4)
            };
            let (buffer, words) = range(0);
            memory[buffer][words].fill(0);
            for bindings in dispatches.iter().chain(&dispatches[first_step..]) {
                prop_assert!(!placement.aliases(bindings));
                for (index, access) in activations(bindings) {
                    let (buffer, words) = range(index);
                    match access {
                        Access::Read => prop_assert!(memory[buffer][words].iter().all(|&writer| writer == index)),
                        Access::ReadWrite => memory[buffer][words].fill(index),
                    }
                }
            }
            for index in (0..allocations.len()).filter(|&index| allocations[index].host_reads) {
                let (buffer, words) = range(index);
                prop_assert!(memory[buffer][words].iter().all(|&writer| writer == index));
            }
        }
    }
}
