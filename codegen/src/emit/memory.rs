//! The memory plan lets allocations share bytes if they are never alive together.
//!
//! WebGPU forbids a dispatch to read and write one buffer, even at different offsets, so a single arena will
//! not do. Two allocations are kept in different buffers if a dispatch binds both and writes either.
//! Allocations are placed largest first, each at the lowest free offset of the first buffer that can take it.
//! If none can, it gets a new buffer of exactly its size. So a chain of layers needs only two buffers:
//!
//! ```text
//! b = f(a)    c = g(b)    d = h(c)        buffer 0: a, then c        buffer 1: b, then d
//! ```

use diffc_runtime::internal::ALIGNMENT;

use crate::kernels::{Access, Binding, Memory};

pub(super) struct Allocation {
    pub(super) bytes: u64,
    /// If the host writes it, it is alive from before the first dispatch until after the last.
    pub(super) host_writes: bool,
    /// If the host reads it, it is alive until after the last dispatch.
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
    /// Whether a dispatch would write a buffer that it binds twice. wgpu does not catch every such case, but
    /// browsers do.
    pub(super) fn aliases(&self, bindings: &[Binding]) -> bool {
        for (index, access) in activations(bindings) {
            if access == Access::ReadWrite {
                let buffer = self.places[index].buffer;
                let in_buffer =
                    activations(bindings).filter(|&(other, _)| self.places[other].buffer == buffer);
                if in_buffer.count() > 1 {
                    return true;
                }
            }
        }
        false
    }
}

/// The bytes of a buffer that an allocation takes. Spans sort by their buffer, and then by their start.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Span {
    buffer: usize,
    start: u64,
    end: u64,
}

/// The first and the last dispatch during which an allocation must keep its contents.
#[derive(Clone, Copy)]
struct Lifetime {
    first: usize,
    last: usize,
}

/// Places every allocation. `dispatches` has the bindings of each dispatch, in order. The dispatches from
/// `first_step` on run repeatedly.
pub(super) fn place(allocations: &[Allocation], dispatches: &[&[Binding]], first_step: usize) -> Placement {
    let overlapping = overlapping(&lifetimes(allocations, dispatches, first_step));
    let apart = kept_apart(allocations.len(), dispatches);
    let mut by_size: Vec<usize> = (0..allocations.len()).collect();
    by_size.sort_by_key(|&index| std::cmp::Reverse(allocations[index].bytes));

    let mut buffers: Vec<u64> = Vec::new();
    let mut places: Vec<Option<Place>> = vec![None; allocations.len()];
    for index in by_size {
        let mut barred = Vec::new();
        for &other in &apart[index] {
            if let Some(place) = places[other] {
                barred.push(place.buffer);
            }
        }
        let mut taken = Vec::new();
        for &other in &overlapping[index] {
            if let Some(Place { buffer, offset }) = places[other] {
                taken.push(Span { buffer, start: offset, end: offset + allocations[other].bytes });
            }
        }
        taken.sort_unstable();

        let bytes = allocations[index].bytes;
        places[index] = first_fit(bytes, &buffers, &barred, &taken);
        if places[index].is_none() {
            places[index] = Some(Place { buffer: buffers.len(), offset: 0 });
            buffers.push(bytes);
        }
    }
    Placement { buffers, places: places.into_iter().flatten().collect() }
}

/// The first place with room for `bytes`, outside the `barred` buffers and the sorted `taken` spans.
fn first_fit(bytes: u64, buffers: &[u64], barred: &[usize], taken: &[Span]) -> Option<Place> {
    for (buffer, &buffer_bytes) in buffers.iter().enumerate() {
        if barred.contains(&buffer) {
            continue;
        }
        let first_span = taken.partition_point(|span| span.buffer < buffer);
        let mut offset = 0;
        for span in &taken[first_span..] {
            if span.buffer != buffer || offset + bytes <= span.start {
                break;
            }
            offset = offset.max(span.end.next_multiple_of(ALIGNMENT));
        }
        if offset + bytes <= buffer_bytes {
            return Some(Place { buffer, offset });
        }
    }
    None
}

/// The allocations that a dispatch binds, and how it uses each.
fn activations(bindings: &[Binding]) -> impl Iterator<Item = (usize, Access)> {
    bindings.iter().filter_map(|binding| match binding.memory {
        Memory::Activation(index) => Some((index, binding.access)),
        Memory::Weight(_) | Memory::Derived(_) => None,
    })
}

fn lifetimes(allocations: &[Allocation], dispatches: &[&[Binding]], first_step: usize) -> Vec<Lifetime> {
    let end = dispatches.len();
    let mut lifetimes = vec![Lifetime { first: end, last: 0 }; allocations.len()];
    for (time, bindings) in dispatches.iter().enumerate() {
        for (index, _) in activations(bindings) {
            let lifetime = &mut lifetimes[index];
            lifetime.first = lifetime.first.min(time);
            lifetime.last = time;
        }
    }
    for (allocation, lifetime) in allocations.iter().zip(&mut lifetimes) {
        // What the setup leaves for the step is read again by every later step.
        let is_reread = lifetime.first < first_step && lifetime.last >= first_step;
        if allocation.host_writes {
            lifetime.first = 0;
        }
        if allocation.host_writes || allocation.host_reads || is_reread {
            lifetime.last = end;
        }
    }
    lifetimes
}

/// For each allocation, the others that are alive at some time with it.
fn overlapping(lifetimes: &[Lifetime]) -> Vec<Vec<usize>> {
    let mut by_birth: Vec<usize> = (0..lifetimes.len()).collect();
    by_birth.sort_by_key(|&index| lifetimes[index].first);
    let mut overlapping = vec![Vec::new(); lifetimes.len()];
    let mut alive: Vec<usize> = Vec::new();
    for index in by_birth {
        alive.retain(|&other| lifetimes[other].last >= lifetimes[index].first);
        for &other in &alive {
            overlapping[other].push(index);
        }
        overlapping[index].extend(&alive);
        alive.push(index);
    }
    overlapping
}

/// For each allocation, those that may not share its buffer, because a dispatch binds both and writes either.
fn kept_apart(count: usize, dispatches: &[&[Binding]]) -> Vec<Vec<usize>> {
    let mut apart = vec![Vec::new(); count];
    for bindings in dispatches {
        for (index, access) in activations(bindings) {
            for (other, other_access) in activations(bindings) {
                if access == Access::ReadWrite || other_access == Access::ReadWrite {
                    apart[index].push(other);
                }
            }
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
