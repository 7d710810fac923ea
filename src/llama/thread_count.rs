//! Selects the default thread count of a heterogeneous CPU. A barrier follows every operation, so a thread on a slow
//! core delays all others.

use std::sync::LazyLock;

use super::cpu_topology::{Core, read_cores, read_process_affinity};

/// This many performance cores use most of a consumer CPU's memory bandwidth, which limits decoding.
const SUFFICIENT_CORE_COUNT: usize = 4;
/// An efficiency core has at most this fraction of the fastest core's capacity.
const MAX_EFFICIENCY_FRACTION: f32 = 2.0 / 3.0;
/// Capacities within this ratio belong to one tier, since cores of one type may differ in maximum frequency.
const MAX_TIER_RATIO: f32 = 1.15;

/// `None` if the available cores are about equally fast, or the topology is unknown.
pub(super) fn get_heterogeneous_thread_count() -> Option<usize> {
    static CORES: LazyLock<Vec<Core>> = LazyLock::new(|| read_cores().unwrap_or_default());
    select_thread_count(&CORES, read_process_affinity().as_deref())
}

/// The thread count for the cores that have a CPU in `affinity`. `None` if they are about equally fast.
pub fn select_thread_count(cores: &[Core], affinity: Option<&[usize]>) -> Option<usize> {
    let is_allowed = |core: &&Core| affinity.is_none_or(|cpus| core.cpus.iter().any(|cpu| cpus.contains(cpu)));
    let mut capacities: Vec<_> = cores.iter().filter(is_allowed).map(|core| core.capacity).collect();
    capacities.sort_unstable();
    let (min_capacity, max_capacity) = (*capacities.first()? as f32, *capacities.last()? as f32);
    if min_capacity >= MAX_EFFICIENCY_FRACTION * max_capacity {
        return None;
    }
    // Only the slowest tier is excluded: the middle tier of a phone's CPU has most of its throughput.
    let efficiency_count = capacities.partition_point(|&capacity| capacity as f32 <= MAX_TIER_RATIO * min_capacity);
    let performance_capacities = &capacities[efficiency_count..];
    // Work stealing can only improve on this bound, in which every thread runs at the slowest core's speed.
    let get_min_throughput = |capacities: &[u32]| capacities[0] as usize * capacities.len();
    let uses_all_cores = performance_capacities.len() < SUFFICIENT_CORE_COUNT
        && get_min_throughput(&capacities) > get_min_throughput(performance_capacities);
    Some(if uses_all_cores { capacities.len() } else { performance_capacities.len() })
}
